"""The data. It plans whole updates, and never learns how they are shared among processes."""

import hashlib
import itertools
import math
import random
from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class OutsideData:
    """Rows of digits, each labelled with the last digit of its sum with the one before."""

    train_examples: int = 500
    """Rows to train on."""
    valid_examples: int = 50
    """Rows to validate on."""
    batch_size: int = 32
    """Rows in one update, on any number of processes."""
    noise: float = 0.01
    """The share of training digits that are replaced at random."""

    def __post_init__(self):
        rcp.require_range(self, "train_examples", "valid_examples", "batch_size", above=0)
        rcp.require_range(self, "noise", at_least=0, at_most=1)

    @rcp.hookimpl
    def build_data(self, context):
        return Source(self, context.seed)


@dataclass(frozen=True)
class Source:
    """An `rcp.DataSource`: what the model, the sampler and the evaluator get as `data`."""

    settings: OutsideData
    seed: int
    vocab_size = 10

    def split(self, name):
        sizes = {"train": self.settings.train_examples, "valid": self.settings.valid_examples}
        if name not in sizes:
            return None
        draws = random.Random(name)
        rows = [draws.choices(range(10), k=draws.randint(2, 12)) for _ in range(sizes[name])]
        return Rows(self, rows, training=name == "train")

    def estimate(self):
        steps = math.ceil(self.settings.train_examples / self.settings.batch_size)
        return rcp.Estimate(step_tokens=7 * self.settings.batch_size, steps_per_epoch=steps)

    def labels(self, row):
        return [(a + b) % 10 for a, b in itertools.pairwise([0, *row])]


@dataclass(frozen=True)
class Rows:
    """An `rcp.Split`. An example is the number of a row."""

    source: Source
    rows: list[list[int]]
    training: bool

    @property
    def summary(self):
        fingerprint = hashlib.sha256(repr(self.rows).encode()).hexdigest()[:16]
        steps = math.ceil(len(self.rows) / self.source.settings.batch_size)
        return rcp.Summary(fingerprint, len(self.rows), steps)

    def plan(self, state):
        size, steps = self.source.settings.batch_size, self.summary.steps_per_epoch
        first_epoch, done = (state["epoch"], state["done"]) if state else (0, 0)
        for epoch in itertools.count(first_epoch) if self.training else [0]:
            order = list(range(len(self.rows)))
            random.Random(f"{self.source.seed} {epoch}").shuffle(order)
            for step in range(done, steps):
                examples = order[step * size : (step + 1) * size]
                sizes = [len(self.rows[example]) for example in examples]
                after = {"epoch": epoch, "done": step + 1}
                yield rcp.Step(examples, sizes, after, epochs=epoch + (step + 1) / steps)
            done = 0

    def load(self, examples, seeds):
        import torch

        rate = self.source.settings.noise if self.training else 0
        longest = max(len(self.rows[example]) for example in examples)
        tokens, targets = [], []
        for example, seed in zip(examples, seeds, strict=True):
            # One generator for each example: its noise is then the same in any micro-batch.
            row, draws = self.rows[example], random.Random(seed)
            noisy = [draws.randrange(10) if draws.random() < rate else digit for digit in row]
            tokens.append(noisy + [0] * (longest - len(row)))
            targets.append(self.source.labels(row) + [-100] * (longest - len(row)))
        return {"tokens": torch.tensor(tokens), "targets": torch.tensor(targets)}
