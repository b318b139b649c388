"""The output projection and its loss, a chunk of rows at a time.

A kernel turns each chunk's logits into their gradient in place, so one chunk is all that is ever
held, and nothing is computed twice.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rcp_perf.backend import launchers
from rcp_perf.ops.inputs import PLAIN, blank, product_dtype, suits
from rcp_perf.ops.registered import Registered

# Logits held at once. A CPU wants them in its cache; a GPU wants few, large launches.
CHUNK_ELEMENTS = {"cpp": 1 << 22, "triton": 1 << 28}
# With fewer rows, reading the matrix and adding to its gradient outweigh the arithmetic.
FEWEST_ROWS = 256


def linear_cross_entropy(
    backend: str,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    token_weights: Tensor | None = None,
    smoothing: float = 0.0,
    suppressed: int | None = None,
) -> tuple[Tensor, Tensor]:
    dtype = product_dtype(hidden)
    fits = (
        suits(backend, weight, hidden, bias)
        and (backend != "cpp" or dtype != torch.float16)
        and hidden.dim() == 2
        and targets.dim() in (1, 2)
        and targets.shape[0] == hidden.shape[0]
        and targets.numel() > 0
        and (targets.dtype, targets.device) == (torch.int64, hidden.device)
        and (bias is None or bias.shape == weight.shape[:1])
        and (suppressed is None or 0 <= suppressed < weight.shape[0])
    )
    if not fits:
        return PLAIN.linear_cross_entropy(
            hidden, weight, targets, bias, token_weights, smoothing, suppressed
        )
    training = torch.is_grad_enabled()
    loss, nll, *_ = _linear_cross_entropy(
        backend,
        hidden,
        weight,
        bias,
        targets.reshape(hidden.shape[0], -1),
        None if token_weights is None else token_weights.detach().float(),
        float(smoothing),
        -1 if suppressed is None else suppressed,
        dtype,
        [training and t is not None and t.requires_grad for t in (hidden, weight, bias)],
    )
    return loss, nll.view(targets.shape)


def _outputs(hidden: Tensor, weight: Tensor, targets: Tensor, wanted: list[bool]) -> list[Tensor]:
    """The loss, each target's likelihood, and the gradients; one that is not wanted is empty."""
    fp32 = torch.float32
    return [
        hidden.new_empty((), dtype=fp32),
        blank(targets, fp32),
        hidden.new_empty(hidden.shape if wanted[0] else 0),
        hidden.new_empty(weight.shape if wanted[1] else 0, dtype=fp32),
        hidden.new_empty(weight.shape[0] if wanted[2] else 0, dtype=fp32),
    ]


@Registered
def _linear_cross_entropy(
    backend: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    token_weights: Tensor | None,
    smoothing: float,
    suppressed: int,
    dtype: torch.dtype,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    loss, nll, grad_hidden, grad_weight, grad_bias = _outputs(hidden, weight, targets, wanted)
    inputs, matrix, targets = hidden.to(dtype), weight.to(dtype), targets.contiguous()
    bias = None if bias is None else bias.contiguous()
    losses = nll.new_empty(len(inputs))
    step = _chunk_rows(len(inputs), CHUNK_ELEMENTS[backend] // len(matrix))
    # Rows that start on a cache line suit the vector units, and tensor cores need them aligned.
    chunk = inputs.new_empty(step, -(-len(matrix) // 32) * 32)[:, : len(matrix)]
    kernels = launchers(backend)
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(inputs), step):
            part = slice(start, start + step)
            x = inputs[part]
            logits = chunk[: len(x)]
            kernels.product(x, matrix.T, logits, False)
            kernels.cross_entropy(
                logits, bias, targets[part], smoothing, suppressed, any(wanted), nll[part],
                losses[part],
            )  # fmt: skip
            # A row's weight goes onto the narrow tensors: on the wide one, fp16 could underflow.
            scale = None if token_weights is None else token_weights[part].unsqueeze(1)
            if wanted[0]:
                kernels.product(logits, matrix, grad_hidden[part], False)
                if scale is not None:
                    grad_hidden[part] *= scale
            if wanted[1]:
                kernels.product(logits.T, _scaled(x, scale).to(dtype), grad_weight, start > 0)
            if wanted[2]:
                row_weights = _scaled(x.new_ones(len(x), 1), scale).to(dtype)
                kernels.product(row_weights.T, logits, grad_bias.unsqueeze(0), start > 0)
    torch.sum(_scaled(losses, token_weights), 0, out=loss)
    return loss, nll, grad_hidden, grad_weight, grad_bias


def _chunk_rows(rows: int, limit: int) -> int:
    """Chunks of about equal size, so that the last is not a sliver."""
    chunks = -(-rows // max(limit, FEWEST_ROWS))
    return min(rows, -(-rows // (8 * chunks)) * 8)


def _scaled(x: Tensor, scale: Tensor | None) -> Tensor:
    return x if scale is None else x * scale


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.wanted = inputs[-1]
    ctx.save_for_backward(*output[2:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_loss: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.wanted, strict=True)
    grads = [grad * grad_loss if wanted else None for grad, wanted in pairs]
    return None, *grads, None, None, None, None, None, None


_linear_cross_entropy.set_outputs(
    lambda backend, hidden, weight, bias, targets, *rest: tuple(
        _outputs(hidden, weight, targets, rest[-1])
    )
)
_linear_cross_entropy.set_gradients(_save, _gradients)
