"""Text from `transformers`' cached decoding, with each prompt's draws from its own seed."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import rcp
from rcp_patch_lm.building import longest_row
from rcp_patch_lm.components import NextToken
from rcp_patch_lm.data import PackedData
from rcp_text.batching import chunks


def complete(
    model: Any, data: PackedData, prompts: Sequence[str], seeds: Sequence[int], settings: NextToken
) -> list[str]:
    """Each prompt, followed by what the model adds to it."""
    if (patch_size := data.settings.patch_size) > 1:
        raise rcp.InputError(
            f"these weights predict patches of {patch_size} tokens, which have no order",
            "Train on first, into a stage with data.patch_size = 1.",
        )
    rows, limits = _fitted(model, data, prompts, settings.max_tokens)
    added: dict[int, list[int]] = {}
    by_length = sorted(range(len(rows)), key=lambda number: len(rows[number]))
    for limit, alike in groupby(by_length, limits.__getitem__):
        for numbers in chunks(alike, settings.batch_size):
            draw = _Draw(settings, data.tokenizer.size, [seeds[number] for number in numbers])
            found = _decode(model, data, [rows[number] for number in numbers], limit, draw)
            added.update(zip(numbers, found, strict=True))
    # Decoded on its own, the first new piece could lose or gain the space before it.
    before = data.tokenizer.decode(rows)
    after = data.tokenizer.decode([row + added[number] for number, row in enumerate(rows)])
    return [
        prompt + whole[len(start) :] if prompt else whole.lstrip(" ")
        for prompt, start, whole in zip(prompts, before, after, strict=True)
    ]


def _decode(
    model: Any, data: PackedData, rows: list[list[int]], limit: int, draw: _Draw
) -> list[list[int]]:
    """The new ids of each row, up to the end of its document."""
    ends = {data.bos, data.tokenizer.special("eos")} - {None}
    tensors = [torch.tensor(row, device=model.device) for row in rows]
    ids = pad_sequence(tensors, True, data.bos, "left")
    found = model.generate(
        ids,
        attention_mask=pad_sequence([torch.ones_like(t) for t in tensors], True, 0, "left"),
        logits_processor=[draw],
        generation_config=transformers.GenerationConfig(
            max_new_tokens=limit, eos_token_id=list(ends), pad_token_id=data.bos, use_cache=True
        ),
    )
    new = found[:, ids.shape[1] :].tolist()
    return [list(takewhile(lambda token: token not in ends, tokens)) for tokens in new]


def _fitted(
    model: Any, data: PackedData, prompts: Sequence[str], wanted: int
) -> tuple[list[list[int]], list[int]]:
    """Each prompt's ids, and how many may be added. Either may claim half the model's positions."""
    rows = [[data.bos, *ids] for ids in data.tokenizer.encode(prompts)]
    if (longest := longest_row(model.config)) is None:
        return rows, [wanted] * len(rows)
    room = max(longest - wanted, longest // 2)
    if over := sum(len(row) + wanted > longest for row in rows):
        data.context.log(
            f"{over:,} prompt(s) and generate.max_tokens exceed the model's {longest:,} positions:"
            f" it reads their last {room:,} tokens at most, and stops when it is full."
        )
    rows = [row[-room:] for row in rows]
    return rows, [min(wanted, longest - len(row)) for row in rows]


class _Draw(transformers.LogitsProcessor):
    """Leaves only the drawn token possible, so that greedy decoding takes it."""

    def __init__(self, settings: NextToken, known_ids: int, seeds: Sequence[int]) -> None:
        self._settings, self._known_ids = settings, known_ids
        self._generators = [np.random.default_rng(seed) for seed in seeds]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        # An embedding may have more rows than the tokenizer has pieces.
        logits = scores[:, : self._known_ids]
        chosen = self._draw(logits) if self._settings.temperature else logits.argmax(1, True)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)

    def _draw(self, logits: Tensor) -> Tensor:
        settings = self._settings
        logits, ids = logits.topk(min(settings.top_k or self._known_ids, self._known_ids))
        reached = (logits.double() / settings.temperature).softmax(1).cumsum(1)
        last = (reached[:, :-1] < settings.top_p).sum(1, keepdim=True)
        uniform = reached.new_tensor([[generator.random()] for generator in self._generators])
        return ids.gather(1, torch.searchsorted(reached, uniform * reached.gather(1, last)))
