"""The evaluator: scores beyond the loss."""

from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class OutsideEvaluator:
    """`exact`: the share of rows whose labels are all generated correctly."""

    samples: int = 3
    """Rows to show with the result."""

    def __post_init__(self):
        rcp.require_range(self, "samples", at_least=0)

    @rcp.hookimpl
    def evaluate(self, data, split, generate):
        rows = data.split(split).rows
        prompts = ["".join(map(str, row)) for row in rows]
        references = ["".join(map(str, data.labels(row))) for row in rows]
        samples = list(map(rcp.Sample, prompts, generate(prompts), references))
        exact = sum(sample.output == sample.reference for sample in samples) / len(samples)
        return rcp.Scores({"exact": exact}, {"exact": "whole rows"}, samples[: self.samples])
