"""The output projection and its loss in one op, which never holds all the logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# Logits held at once. A CPU wants them in its cache; a GPU wants few, large launches.
_CHUNK_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 27}
# With fewer rows, reading the matrix and adding to its gradient outweigh the arithmetic.
_FEWEST_ROWS = 256


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    token_weights: Tensor | None = None,
    smoothing: float = 0.0,
    suppressed: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Cross-entropy of `softmax(hidden @ weight.T + bias)`, with the softmax in fp32.

    `hidden` is `[rows, width]` and `weight` is `[vocabulary, width]`. `targets` is `[rows]`, or
    `[rows, k]` to score each distribution against `k` targets. Every row counts: select first.
    `token_weights` (`[rows]`, no gradient) scales each row's loss. `smoothing` moves that share
    of each target to the uniform distribution over the ids that are not `suppressed`; that id's
    logit is minus infinity.

    Returns the summed loss, and the plain negative log-likelihood of each target (shaped like
    `targets`, without gradient).
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    columns = targets if targets.dim() == 2 else targets.unsqueeze(1)
    with torch.autocast(device, enabled=False):
        loss, nll = _LinearCrossEntropy.apply(
            hidden, weight, bias, columns, token_weights, smoothing, suppressed, dtype,
            torch.is_grad_enabled(),
        )  # fmt: skip
    return loss, nll.view(targets.shape)


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        token_weights: Tensor | None,
        smoothing: float,
        suppressed: int | None,
        dtype: torch.dtype,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(dtype, torch.float32)
        (rows, k), vocabulary = targets.shape, len(weight)
        uniform = smoothing / (vocabulary - (suppressed is not None))
        inputs, matrix = hidden.to(dtype), weight.to(dtype)
        scales = inputs.new_ones(rows, dtype=wide) if token_weights is None else token_weights
        nll = inputs.new_empty(rows, k, dtype=wide)
        losses = inputs.new_zeros(rows, dtype=wide)
        wanted = [training and needed for needed in ctx.needs_input_grad[:3]]
        grad_hidden = torch.empty_like(hidden) if wanted[0] else None
        grad_weight = torch.zeros_like(weight, dtype=wide) if wanted[1] else None
        grad_bias = inputs.new_zeros(vocabulary, dtype=wide) if wanted[2] else None

        limit = _CHUNK_ELEMENTS.get(hidden.device.type, _CHUNK_ELEMENTS["cuda"])
        step = max(_FEWEST_ROWS, limit // vocabulary)
        for part in (slice(start, start + step) for start in range(0, rows, step)):
            logits = inputs[part] @ matrix.T
            if bias is not None:
                logits += bias
            if suppressed is not None:
                logits[:, suppressed] = -torch.inf
            log_p = logits.log_softmax(-1, dtype=wide)
            nll[part] = -log_p.gather(1, targets[part])
            if suppressed is not None:
                log_p[:, suppressed] = 0
            if smoothing:
                losses[part] = -k * uniform * log_p.sum(-1)
            if not any(wanted):
                continue
            # The gradient of a row's mean loss; its scale goes onto the narrow tensors instead.
            error = log_p.exp_()
            if smoothing:
                error -= uniform
            if suppressed is not None:
                error[:, suppressed] = 0
            error.scatter_add_(1, targets[part], torch.full_like(nll[part], (smoothing - 1) / k))
            scale = (k * scales[part]).to(wide).unsqueeze(1)
            if grad_bias is not None:
                grad_bias.addmv_(error.T, scale.squeeze(1))
            error = error.to(dtype)
            if grad_hidden is not None:
                grad_hidden[part] = (error @ matrix) * scale
            if grad_weight is not None and dtype == wide:
                grad_weight.addmm_(error.T, inputs[part] * scale)
            elif grad_weight is not None:
                grad_weight += error.T @ (inputs[part] * scale).to(dtype)

        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        ctx.mark_non_differentiable(nll)
        return ((losses + (1 - smoothing) * nll.sum(1)) * scales).sum(), nll

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if grad is None else grad * grad_loss for grad in ctx.saved_tensors]
        return (*grads, None, None, None, None, None, None)
