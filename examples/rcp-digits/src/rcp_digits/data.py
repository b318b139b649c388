"""The images, the order in which they are trained on, and their noise."""

import hashlib
import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import rcp

PIXELS, CLASSES, IMAGES = 64, 10, 1797


@dataclass(frozen=True)
class DigitImages:
    """scikit-learn's 1,797 handwritten digits, of 8 by 8 pixels."""

    batch_size: int = 128
    """Images in one update, on any number of processes."""
    valid_examples: int = 300
    """So many of the last images are kept for validation."""

    def __post_init__(self):
        rcp.require_range(self, "batch_size", above=0)
        rcp.require_range(self, "valid_examples", at_least=100, below=IMAGES)

    @rcp.hookimpl
    def build_data(self, context):
        return Digits(self, context.seed)


@dataclass(frozen=True)
class Digits:
    """An `rcp.DataSource`. Making one reads nothing."""

    settings: DigitImages
    seed: int
    pixels, classes = PIXELS, CLASSES

    def split(self, name):
        cut = IMAGES - self.settings.valid_examples
        part = {"train": slice(cut), "valid": slice(cut, None)}.get(name)
        if part is None:
            return None
        images, labels = self._all
        seed = self.seed if name == "train" else None
        return Images(images[part], labels[part], self.settings.batch_size, seed)

    def estimate(self):
        size = self.settings.batch_size
        return rcp.Estimate(size, math.ceil((IMAGES - self.settings.valid_examples) / size))

    @cached_property
    def _all(self):
        from sklearn.datasets import load_digits

        ink, labels = load_digits(return_X_y=True)
        return (ink / 8 - 1).astype(np.float32), labels


@dataclass(frozen=True)
class Images:
    """An `rcp.Split`. An example is the number of an image."""

    images: np.ndarray
    """`[examples, 64]`, from -1 for paper to 1 for ink."""
    labels: np.ndarray
    batch_size: int
    seed: int | None
    """Shuffles the training split; None for one pass in order."""

    @property
    def summary(self):
        fingerprint = hashlib.sha256(self.images.tobytes() + self.labels.tobytes()).hexdigest()
        count = len(self.images)
        return rcp.Summary(fingerprint[:16], count, math.ceil(count / self.batch_size))

    def plan(self, state):
        steps, start = self.summary.steps_per_epoch, state["done"] if state else 0
        for number in range(steps) if self.seed is None else itertools.count(start):
            epoch, step = divmod(number, steps)
            examples = self._order(epoch)[step * self.batch_size :][: self.batch_size].tolist()
            sizes = [1] * len(examples)
            yield rcp.Step(examples, sizes, {"done": number + 1}, epochs=(number + 1) / steps)

    def load(self, examples, seeds):
        import torch

        draws = [np.random.default_rng(seed) for seed in seeds]
        noise = np.stack([draw.standard_normal(PIXELS, np.float32) for draw in draws])
        return {
            "image": torch.from_numpy(self.images[examples]),
            "label": torch.from_numpy(self.labels[examples]),
            "noise": torch.from_numpy(noise),
            "time": torch.tensor([[draw.random()] for draw in draws]),
        }

    def _order(self, epoch):
        if self.seed is None:
            return np.arange(len(self.images))
        return np.random.default_rng([self.seed, epoch]).permutation(len(self.images))
