"""A stock `transformers` causal model that reads the mean embedding of each patch.

Patches add no parameter, so the model and its checkpoints are the same at every patch size.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

import rcp
from rcp_patch_lm import fused
from rcp_patch_lm.batch import Batch
from rcp_torch.linear import route_linears
from rcp_torch.ops import Ops


def hidden_states(model: Any, batch: Batch) -> Tensor:
    """`[rows, positions, width]`: the head's input. Only for a model that `has_plain_head`."""
    if model.is_fused:
        return fused.decode(model.base_model, _embed(model, batch.patches), batch.packing)
    return model.base_model(**_inputs(model, batch.patches), use_cache=False)[0]


def logits(model: Any, batch: Batch) -> Tensor:
    """`[rows, positions, vocabulary]`"""
    if model.has_plain_head:
        return model.get_output_embeddings()(hidden_states(model, batch))
    return model(**_inputs(model, batch.patches), use_cache=False).logits


def _embed(model: Any, patches: Tensor) -> Tensor:
    embedded = model.get_input_embeddings()(patches)
    return embedded.squeeze(2) if patches.shape[2] == 1 else embedded.mean(2)


def _inputs(model: Any, patches: Tensor) -> dict[str, Tensor]:
    if patches.shape[2] == 1:
        return {"input_ids": patches.squeeze(2)}
    return {"inputs_embeds": _embed(model, patches)}


def adapt(model: Any, ops: Ops, patch_size: int) -> nn.Module:
    """Give the model `ops`, and find out which short cuts compute the same function for it."""
    model.ops = ops
    model.has_plain_head = model.is_fused = fused.fits(model.config)
    if model.is_fused:
        fused.fuse(model.base_model, ops)
    elif model.device.type != "meta":
        with torch.no_grad():
            model.eval()
            _require_causal(model, patch_size)
            model.has_plain_head = _has_plain_head(model)
    return route_linears(model, ops).train()


def _probe(model: Any, last: int = 3) -> Tensor:
    return torch.tensor([[4, 5, 6, last]], device=model.device)


def _require_causal(model: Any, patch_size: int) -> None:
    kind, ids = model.config.model_type, _probe(model)
    plain, other = (model(row, use_cache=False).logits for row in (ids, _probe(model, last=7)))
    change = (plain - other).abs()
    if change[:, :-1].max() > 1e-4 * change[:, -1].max():
        raise rcp.InputError(
            f"this {kind} model sees later tokens, so it would read its targets",
            "Choose a causal model; an encoder may become one with model.config.is_decoder=true.",
        )
    if patch_size == 1:
        return
    try:
        embedded = model(inputs_embeds=model.get_input_embeddings()(ids), use_cache=False).logits
    except (TypeError, ValueError, AttributeError):
        embedded = None
    if embedded is None or not torch.allclose(embedded, plain, atol=1e-4):
        raise rcp.InputError(
            f"a {kind} model needs token ids, and cannot read the mean of their embeddings",
            "Set data.patch_size to 1, or choose another architecture.",
        )


def _has_plain_head(model: Any) -> bool:
    """Whether the logits are a linear map of the decoder's output: not scaled, capped or cut."""
    head, seen = model.get_output_embeddings(), []
    if type(head) is not nn.Linear or model.base_model is model:
        return False

    def amplify(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        # A soft cap would leave small logits as they are.
        seen.extend([inputs[0], output * 1e3])
        return output * 1e3

    with head.register_forward_hook(amplify):
        found = model(_probe(model), use_cache=False).logits
    hidden = model.base_model(input_ids=_probe(model), use_cache=False)[0]
    return len(seen) == 2 and seen[0].equal(hidden) and seen[1].equal(found)
