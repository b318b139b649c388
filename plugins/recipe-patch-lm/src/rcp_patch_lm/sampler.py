"""Text from `transformers`' cached decoding, with each prompt's draws from its own seed."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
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
from rcp_text.tokenizer import chunks


def complete(
    model: Any, data: PackedData, prompts: Sequence[str], seeds: Sequence[int], settings: NextToken
) -> list[str]:
    """Each prompt, followed by what the model adds to it."""
    if (patch_size := data.settings.patch_size) > 1:
        raise rcp.InputError(
            f"these weights predict patches of {patch_size} tokens, which have no order",
            "Train them on with data.patch_size = 1 first.",
        )
    rows = _fitted(model, data, prompts, settings.max_tokens)
    ends = {data.bos, data.tokenizer.special("eos")} - {None}
    added: dict[int, list[int]] = {}
    by_length = sorted(range(len(rows)), key=lambda number: len(rows[number]))
    for numbers in chunks(by_length, settings.batch_size):
        tensors = [torch.tensor(rows[number], device=model.device) for number in numbers]
        ids = pad_sequence(tensors, True, data.bos, "left")
        draw = _Draw(settings, data.tokenizer.size, [seeds[number] for number in numbers])
        found = model.generate(
            ids,
            attention_mask=pad_sequence([torch.ones_like(t) for t in tensors], True, 0, "left"),
            logits_processor=[draw],
            generation_config=transformers.GenerationConfig(
                max_new_tokens=settings.max_tokens,
                eos_token_id=list(ends),
                pad_token_id=data.bos,
                use_cache=True,
            ),
        )
        for number, tokens in zip(numbers, found[:, ids.shape[1] :].tolist(), strict=True):
            added[number] = list(takewhile(lambda token: token not in ends, tokens))
    # Decoded on its own, the first new piece could lose or gain the space before it.
    before = data.tokenizer.decode(rows)
    after = data.tokenizer.decode([row + added[number] for number, row in enumerate(rows)])
    return [
        prompt + whole[len(start) :] if prompt else whole.lstrip(" ")
        for prompt, start, whole in zip(prompts, before, after, strict=True)
    ]


def _fitted(model: Any, data: PackedData, prompts: Sequence[str], adding: int) -> list[list[int]]:
    """The ids of each prompt, or as many of its last ones as leave room for the new tokens."""
    rows = [[data.bos, *ids] for ids in data.tokenizer.encode(prompts)]
    if (longest := longest_row(model.config) or 0) <= 0:
        return rows
    if (room := longest - adding) < 1:
        raise rcp.SettingError(
            "max_tokens", f"the model has only {longest:,} positions", "Give a lower number."
        )
    if cut := sum(len(row) > room for row in rows):
        data.context.log(f"The model reads only the last {room:,} tokens of {cut:,} prompt(s).")
    return [row[-room:] for row in rows]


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
