"""The `perplexity` evaluator."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import rcp
from rcp_patch_lm.packed_text import PackedText


@dataclass(frozen=True)
class Perplexity:
    """The exponential of the loss. On patches that is no perplexity, so it gives `patch_loss`."""

    prompts: tuple[str, ...] = ()
    """Continued at each evaluation with a patch size of 1, and shown as samples."""

    @rcp.hookimpl
    def evaluate(
        self,
        data: Any,
        metrics: Mapping[str, float],
        generate: Callable[[Sequence[str]], list[str]],
    ) -> rcp.Scores:
        loss, scorer = metrics["loss"], "exp(loss)"
        if isinstance(settings := getattr(data, "settings", None), PackedText):
            scorer = f"tokenizer:{data.tokenizer.fingerprint[:12]}|row:{settings.sequence_tokens}"
            if settings.patch_size > 1:
                scorer += f"|patch:{settings.patch_size}"
                return rcp.Scores({"patch_loss": loss}, {"patch_loss": scorer})
        texts = generate(self.prompts) if self.prompts else []
        return rcp.Scores(
            {"perplexity": math.inf if loss > 700 else math.exp(loss)},
            {"perplexity": scorer},
            list(map(rcp.Sample, self.prompts, texts)),
        )
