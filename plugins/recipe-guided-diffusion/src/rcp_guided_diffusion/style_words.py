"""A stand-in for the paraphraser: the text itself, with the tokens that tell its style masked.

The rule is that of Li et al. 2018 (arXiv 1804.06437), on single tokens.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rcp_guided_diffusion import BOS, EOS, PAD
from rcp_text.sequences import Ints

FILE = "style_words.json"
# Added to each count, so that a rare token is not taken for a sign of style.
_PRIOR_COUNT = 3


def style_words(texts: Any, styles: Ints, ratio: float) -> list[int]:
    """The ids that are `ratio` times as frequent in one style as in another.

    `texts` is `[rows, tokens]`, and `styles` has each row's number, or -1.
    """
    size = int(texts.max()) + 1
    known = np.unique(styles[styles >= 0])
    counts = np.stack([np.bincount(texts[styles == s].ravel(), minlength=size) for s in known])
    counts[:, [BOS, PAD, EOS]] = 0
    totals = counts.sum(1, keepdims=True).clip(1)
    scaled = counts * (totals.mean() / totals) + _PRIOR_COUNT
    return np.flatnonzero(scaled.max(0) >= ratio * scaled.min(0)).tolist()
