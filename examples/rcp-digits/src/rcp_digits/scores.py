"""Scoring drawn digits against real ones that the model has not seen."""

from dataclasses import dataclass

import numpy as np

import rcp
from rcp_digits.pictures import from_line


@dataclass(frozen=True)
class NearestDigit:
    """Draws one image for each label of the split, and compares them with the real ones.

    `recognised` is the share whose nearest real image shows the digit that was asked for.
    `variety` is their spread within a class over that of the real ones, so 1 is ideal.
    """

    @rcp.hookimpl
    def evaluate(self, data, split, generate):
        real = data.split(split)
        lines = generate([str(label) for label in real.labels])
        drawn = np.array([from_line(line) for line in lines])
        nearest = [np.square(real.images - image).sum(axis=1).argmin() for image in drawn]
        recognised = np.mean(real.labels[nearest] == real.labels)
        variety = _spread(drawn, real.labels) / _spread(real.images, real.labels)
        return rcp.Scores({"recognised": recognised, "variety": variety})


def _spread(images, labels):
    return np.sqrt(np.mean([images[labels == label].var(axis=0) for label in set(labels)]))
