"""The `bleu` evaluator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import rcp
from rcp_text.scoring import HasTexts, generated


@dataclass(frozen=True)
class Bleu:
    """sacreBLEU of the generated texts: `bleu` is cased and `bleu_uncased` is not."""

    tokenize: Literal["13a", "intl", "zh", "char", "none"] = "13a"
    """sacreBLEU's tokenizer."""
    valid_examples: int | None = None
    """Decode only the first so many validation examples. The test data is always scored whole."""

    def __post_init__(self) -> None:
        rcp.require_range(self, "valid_examples", above=0)

    @rcp.hookimpl
    def evaluate(
        self, data: HasTexts, split: str, generate: Callable[[Sequence[str]], list[str]]
    ) -> rcp.Scores:
        from sacrebleu.metrics.bleu import BLEU

        samples = generated(data, split, generate, self.valid_examples)
        outputs, references = [s.output for s in samples], [s.reference for s in samples]
        metrics, scorer = {}, {}
        for name, lowercase in (("bleu", False), ("bleu_uncased", True)):
            bleu = BLEU(lowercase=lowercase, tokenize=self.tokenize, force=True)
            metrics[name] = bleu.corpus_score(outputs, [references]).score
            scorer[name] = f"sacreBLEU {bleu.get_signature()}"
        return rcp.Scores(metrics, scorer, samples[:5])
