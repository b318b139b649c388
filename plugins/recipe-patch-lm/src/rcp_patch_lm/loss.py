"""The `next_patch` loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import rcp

if TYPE_CHECKING:
    from rcp_patch_lm.batch import Batch


@dataclass(frozen=True)
class NextPatch:
    """Scores each position's one distribution against every token of the next patch.

    With patches of one token, this is the ordinary next-token loss.
    """

    @rcp.hookimpl
    def loss(self, model: Any, batch: Batch) -> rcp.Loss:
        from rcp_patch_lm import model as patched

        targets = batch.patches[:, 1:].flatten(0, 1)
        if not model.has_plain_head:
            logits = patched.logits(model, batch)[:, :-1].flatten(0, 1)
            return rcp.Loss(-logits.float().log_softmax(-1).gather(1, targets).sum())
        hidden = patched.hidden_states(model, batch)[:, :-1].flatten(0, 1)
        head = model.get_output_embeddings()
        total, _ = model.ops.linear_cross_entropy(hidden, head.weight, targets, head.bias)
        return rcp.Loss(total)

    @rcp.hookimpl
    def loss_count(self, batch: Batch) -> int:
        return batch.patches[:, 1:].numel()
