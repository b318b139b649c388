"""What guidance buys and costs: a ParaGuide run's scores on held-out text, by strength.

The judges are those of the run's `[evaluate]`, and none of them guides. The last strength must gain
30 points of accuracy over unguided sampling, with 95% of its words found in the training texts.
Ten rewrites follow, at equal intervals.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean

import harness
import rcp
from rcp_guided_diffusion.corpus import read_examples

SCORES = ("internal_accuracy", "accuracy", "similarity", "fluency")


def words(texts: Iterable[str]) -> Iterator[str]:
    return (word for text in texts for word in re.findall(r"\w+", text.lower()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("test", help="held-out texts, in the form of the run's data")
    parser.add_argument("--strengths", type=float, nargs="+", help="by default, the run's own")
    options = parser.parse_args()
    run = rcp.open_run(options.run)
    tables = run.components
    styles = read_examples(tables["data"].train, tables["data"], rcp.Context(1, run.assets, print))
    known = set(words(text for texts in styles.values() for text in texts))

    print(f"| strength | {' | '.join(SCORES)} | corpus words |\n|{'---|' * (len(SCORES) + 2)}")
    accuracies = []
    for strength in (0, *(options.strengths or [tables["generate"].strength])):
        settings = {"data.test": options.test, "generate.strength": strength}
        run = rcp.open_run(options.run, set=settings)
        scores = run.evaluate("test")["metrics"]["test"]
        kept = (run.folder / run.scores[-1]["outputs"]).read_text("utf-8")
        rewrites = [json.loads(line) for line in kept.splitlines()]
        share = fmean(word in known for word in words(row["output"] for row in rewrites))
        accuracies.append(scores["accuracy"])
        print(f"| {strength:g} |", *(f"{scores[name]:.3g} |" for name in SCORES), f"{share:.3f} |")
    for row in rewrites[:: len(rewrites) // 10][:10]:
        print(f"| {row['input']} | {row['output']} |")
    met = [
        harness.target("accuracy gained", accuracies[-1] - accuracies[0], 0.3),
        harness.target("corpus words", share, 0.95),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
