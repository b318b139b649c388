"""From sources to their n-best texts, for any encoder-decoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import rcp
from rcp_text.batching import Batches
from rcp_text.sequences import Ints, Sequences
from rcp_torch.decoders import Search
from rcp_torch.ops import Ops
from rcp_torch.search import Decoder, Symbols, search

__all__ = ["searched"]


def searched(
    ensemble: Sequence[Any],
    start: Callable[[Any, Ints, Ints], Decoder],
    symbols: Symbols,
    settings: Search,
    decode: Callable[[list[list[int]]], list[str]],
    log: Callable[[str], None],
    ops: Ops | None = None,
) -> Callable[[Sequence[str], Sequences, Sequence[int], int], list[str]]:
    """A function of the prompts, their ids, their seeds and `nbest`. A blank line stays blank.

    `start(model, ids, lengths)` reads a batch of sources.
    """
    device = next(ensemble[0].parameters()).device

    def outputs(
        prompts: Sequence[str], ids: Sequences, seeds: Sequence[int], nbest: int
    ) -> list[str]:
        texts: list[str] = [rcp.Output.best_of([("", None)])] * len(prompts)
        cut = 0
        for batch in Batches.by_size(ids.lengths(), settings.batch_tokens):
            if not (rows := [row for row in batch if prompts[row].strip()]):
                continue
            sources = ids.take(rows)
            decoders = [start(model, *sources) for model in ensemble]
            limits, own = [*map(settings.longest, sources[1].tolist())], [seeds[r] for r in rows]
            found = search(decoders, symbols, limits, settings, device, own, nbest, ops)
            for row, limit, best in zip(rows, limits, found, strict=True):
                if best := best[:nbest]:
                    words = decode([one.tokens for one in best])
                    texts[row] = rcp.Output.best_of(
                        [*zip(words, (h.score for h in best), strict=True)]
                    )
                    cut += len(best[0].tokens) == limit
        if cut:
            log(
                f"{cut:,} of {len(texts):,} outputs had not ended at their limit, which"
                " generate.max_tokens and generate.max_token_ratio set."
            )
        return texts

    return outputs
