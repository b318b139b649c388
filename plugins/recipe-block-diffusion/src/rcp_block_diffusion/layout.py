"""Which tokens a model computes, and who may see whom. Worked out on the host, without padding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rcp_block_diffusion.batch import round_up
from rcp_text.sequences import Ints

Rule = Literal["leak_free", "original", "causal", "block_causal"]
"""How clean tokens see one another."""


@dataclass(frozen=True)
class Layout:
    """Tokens end to end, row after row. A row's clean tokens come before its noised ones."""

    counts: Ints
    """`[rows]`: the tokens in each row."""
    rows: Ints
    positions: Ints
    spans: Ints
    """`[tokens, runs, 2]`: the runs of its row's tokens that each one sees."""


def places(starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """The row and the position of every token from each row's start to its end."""
    columns = np.arange(ends.max())
    rows, positions = np.nonzero((columns >= starts[:, None]) & (columns < ends[:, None]))
    return rows, positions


def clean_layout(prompts: Ints, ends: Ints, size: int, rule: Rule) -> Layout:
    """The text up to `ends`. Under every rule, a token sees its row's text up to some point."""
    rows, positions = places(0 * ends, ends)
    prompt, block_end = prompts[rows], round_up(positions + 1, size)
    reach = {
        "leak_free": np.where(positions < prompt, prompt, block_end),
        # Where a prompt ends inside a block, its last tokens see that block's targets, and every
        # other prompt token sees those in turn: so the decoder is told part of the answer.
        "original": np.maximum(prompt, block_end),
        "block_causal": block_end,
        "causal": positions + 1,
    }[rule]
    return Layout(ends, rows, positions, _runs(0 * reach, np.minimum(reach, ends[rows])))


def noised_layout(clean: Layout, starts: Ints, ends: Ints, size: int) -> Layout:
    """Each token sees the clean text of all earlier blocks, and its own block as noised."""
    rows, positions = places(starts, ends)
    block_start = positions // size * size
    block_end = np.minimum(block_start + size, ends[rows])
    shift = (clean.counts - starts)[rows]
    spans = _runs(0 * rows, block_start, block_start + shift, block_end + shift)
    return Layout(ends - starts, rows, positions, spans)


def needed(prompts: Ints, lengths: Ints, size: int, rule: Rule) -> tuple[Layout, Layout]:
    """The clean and the noised tokens on which the loss depends.

    Blocks without a target are not decoded, and no block sees the last one's clean targets.
    """
    seen_by_prompt = np.minimum(round_up(prompts, size), lengths) if rule == "original" else prompts
    ends = np.maximum(seen_by_prompt, round_up(lengths, size) - size)
    clean = clean_layout(prompts, ends, size, rule)
    return clean, noised_layout(clean, prompts // size * size, lengths, size)


def joined(clean: Layout, noised: Layout) -> tuple[Layout, Ints, Ints]:
    """Both in one layout, and where the clean and the noised tokens are in it."""
    rows = np.concatenate([clean.rows, noised.rows])
    order = np.argsort(rows, kind="stable")
    positions = np.concatenate([clean.positions, noised.positions])
    spans = np.concatenate([np.pad(clean.spans, ((0, 0), (0, 1), (0, 0))), noised.spans])
    both = Layout(clean.counts + noised.counts, rows[order], positions[order], spans[order])
    is_clean = order < len(clean.rows)
    return both, np.flatnonzero(is_clean), np.flatnonzero(~is_clean)


def _runs(*bounds: Ints) -> Ints:
    return np.stack(bounds, axis=1).reshape(len(bounds[0]), -1, 2)
