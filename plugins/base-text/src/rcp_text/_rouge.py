"""The `rouge` evaluator."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import rcp
from rcp_text.scoring import AgainstReferences, HasTexts, limit_note

_KINDS = ("rouge1", "rouge2", "rougeL")


@dataclass(frozen=True)
class Rouge(AgainstReferences):
    """`rouge1`, `rouge2` and `rougeL` of the generated texts: the mean F1, times 100.

    Words are runs of the letters a to z and digits, in either case, so it suits English only.
    """

    stem: bool = False
    """Compare words by their Porter stems."""

    @rcp.hookimpl
    def evaluate(
        self, data: HasTexts, split: str, generate: Callable[[Sequence[str]], list[str]]
    ) -> rcp.Scores:
        from rouge_score.rouge_scorer import RougeScorer
        from rouge_score.tokenizers import DefaultTokenizer

        samples = self.generated(data, split, generate)
        if not samples:
            return rcp.Scores({})
        # Left to choose its own tokenizer, the scorer logs through absl, which takes over logging.
        scorer = RougeScorer(_KINDS, tokenizer=DefaultTokenizer(self.stem))
        scores = [scorer.score(sample.reference, sample.output) for sample in samples]
        metrics = {kind: 100 * fmean(score[kind].fmeasure for score in scores) for kind in _KINDS}
        version = importlib.metadata.version("rouge-score")
        how = f"rouge-score {version}, mean F1, stem:{'yes' if self.stem else 'no'}"
        how += limit_note(split, self.valid_examples, len(samples))
        return rcp.Scores(metrics, dict.fromkeys(_KINDS, how), samples[:5])
