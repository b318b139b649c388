"""Whether `--profile fast` reaches the test score of `laptop`, and in what share of its time.

Each run is whole, and timed by its own clock, which counts updates alone. Give all the same threads
and the same neighbours. Finished runs in `--out` are kept, so the command can be repeated.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path

import harness
import rcp

# By recipe: the test score, how much worse it may be, and the share of the time.
TARGETS = {
    "wmt_big": ("bleu", -0.5, 0.4),
    "patchtrain_token": ("loss", 0.02, 0.5),
    "extreme_bert": ("mask_loss", 0.02, 0.5),
    "e2d2_wmt": ("bleu", -0.5, 0.5),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=TARGETS)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/time-to-score"))
    options = parser.parse_args()
    metric, slack, share = TARGETS[options.recipe]
    settings = dict(assignment.split("=", 1) for assignment in options.set)

    def means(profile: str) -> tuple[float, float]:
        results = [
            rcp.run(
                options.recipe,
                profile=profile,
                set={**settings, "seed": seed},
                out=options.out / f"{options.recipe}-{profile}-{seed}",
            ).result
            for seed in range(1, options.seeds + 1)
        ]
        scores = [result["metrics"]["test"][metric] for result in results]
        seconds = statistics.mean(result["seconds"] for result in results)
        print(f"{profile:<8}{seconds:>7,.0f} s  {metric}", *(f"{score:.3f}" for score in scores))
        return statistics.mean(scores), seconds

    base, base_seconds = means("laptop")
    score, seconds = means("fast")
    worse = score - base if slack > 0 else base - score
    met = [
        harness.target(f"{metric} lost", worse, -float("inf"), abs(slack)),
        harness.target("time", seconds / base_seconds, at_most=share),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
