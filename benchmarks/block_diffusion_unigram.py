"""The validation likelihood of a unigram model, beside that of a finished block-diffusion run.

The unigram model is fitted to the run's training targets and scored on its validation targets,
with the same tokenizer, prefix, cut and EOS. It gets the smoothing that suits validation best.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
import tomllib
from pathlib import Path

import numpy as np

import rcp
from rcp_block_diffusion.corpus import PromptedText


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the run folder")
    run = parser.parse_args().run
    table = tomllib.loads((run / "recipe.toml").read_text())["data"]
    settings = PromptedText(**{key: value for key, value in table.items() if key != "use"})
    data = settings.build_data(rcp.Context(0, run / "assets", print))
    train, valid = (data.split(name).targets.ids for name in ("train", "valid"))
    counts = np.bincount(train, minlength=data.codec.size)
    unigram = min(
        -np.log((counts + extra) / (counts + extra).sum())[valid].mean()
        for extra in (0.01, 0.1, 0.3, 1, 3)
    )
    bound = json.loads((run / "result.json").read_text())["metrics"]["valid"]["nll"]
    for name, nll in (("unigram", unigram), ("the run, at most", bound)):
        print(f"{name:<18}{nll:.3f} nats per token, perplexity {math.exp(nll):,.0f}")
    return 0 if bound < unigram else 1


if __name__ == "__main__":
    sys.exit(main())
