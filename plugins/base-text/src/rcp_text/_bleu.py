"""The `bleu` evaluator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import rcp
from rcp_text.scoring import AgainstReferences, HasTexts, limit_note


@dataclass(frozen=True)
class Bleu(AgainstReferences):
    """sacreBLEU of the generated texts: `bleu` is cased and `bleu_uncased` is not."""

    tokenize: Literal["13a", "intl", "zh", "char", "none"] = "13a"
    """sacreBLEU's tokenizer."""

    @rcp.hookimpl
    def evaluate(
        self, data: HasTexts, split: str, generate: Callable[[Sequence[str]], list[str]]
    ) -> rcp.Scores:
        from sacrebleu.metrics.bleu import BLEU

        samples = self.generated(data, split, generate)
        if not samples:
            return rcp.Scores({})
        note = limit_note(split, self.valid_examples, len(samples))
        outputs, references = [s.output for s in samples], [s.reference for s in samples]
        metrics, scorer = {}, {}
        for name, lowercase in (("bleu", False), ("bleu_uncased", True)):
            bleu = BLEU(lowercase=lowercase, tokenize=self.tokenize, force=True)
            metrics[name] = bleu.corpus_score(outputs, [references]).score
            scorer[name] = f"sacreBLEU {bleu.get_signature()}{note}"
        return rcp.Scores(metrics, scorer, samples[:5])
