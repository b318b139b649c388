"""What guidance buys and costs: a ParaGuide run's scores on held-out text, by strength.

The run must have been trained with `data.parallel` and a guide of its own. Style is judged by a
pretrained encoder that the glue recipe fine-tunes on the run's training texts. It shares no
weight, tokenizer or architecture with the guide. The exit status is 1 unless some strength gains
20 points of accuracy over unguided sampling and keeps 70% of its similarity and fluency.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from itertools import islice
from pathlib import Path
from typing import Any

import rcp
from rcp_guided_diffusion.corpus import read_examples

JUDGE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
JUDGE_TEXTS, JUDGE_WORDS = 2000, 25
GAIN, KEPT = 0.2, 0.7
SCORES = ("internal_accuracy", "accuracy", "similarity", "fluency", "joint")


def call(*arguments: object, **tables: dict[str, object]) -> str:
    flags = [f"--set={t}.{key}={value}" for t in tables for key, value in tables[t].items()]
    command = [sys.executable, "-m", "rcp", *map(str, arguments), *flags]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def trained_judge(run: Path, folder: Path) -> Path:
    if (folder / "judge").exists():
        return folder / "judge"
    settings = rcp.open_run(run).components["data"]
    folder.mkdir(parents=True, exist_ok=True)
    files = {split: folder / f"judge-{split}.jsonl" for split in ("train", "valid")}
    for split, file in files.items():
        styles = read_examples(getattr(settings, split), settings)
        records = zip(*styles.values(), strict=True)
        short = (r for r in records if all(len(text.split()) <= JUDGE_WORDS for text in r))
        with file.open("w", encoding="utf-8") as lines:
            for record in islice(short, JUDGE_TEXTS):
                for style, text in zip(styles, record, strict=True):
                    print(json.dumps({"text": text, "style": style}), file=lines)
    call(
        *("run", "glue", "--profile", "laptop", "--out", folder / "judge-run"),
        model={"pretrained": JUDGE_ENCODER},
        data={"use": "labelled_text", **files, "text": "text", "label": "style"},
        optimizer={"lr": 2e-4},
    )
    call("export", folder / "judge-run", "--out", folder / "judge")
    return folder / "judge"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("test", help="held-out texts, in the form of the run's data")
    parser.add_argument("--strengths", type=float, nargs="+", default=[1, 3, 10])
    parser.add_argument("--out", type=Path, default=Path("runs/steering"), help="kept and reused")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()

    judge = trained_judge(options.run, options.out)
    rows: dict[float, dict[str, Any]] = {}
    for strength in (0, *options.strengths):
        file = options.out / f"strength-{strength:g}.json"
        if not file.exists():
            found = call(
                *("eval", options.run, "--json", *(f"--set={flag}" for flag in options.set)),
                data={"test": options.test},
                generate={"strength": strength},
                evaluate={"classifier": judge},
            )
            file.write_text(found, encoding="utf-8")
        rows[strength] = json.loads(file.read_bytes())["metrics"]["test"]

    print(f"| strength | {' | '.join(SCORES)} |\n|{'---|' * (len(SCORES) + 1)}")
    for strength, scores in rows.items():
        print(f"| {strength:g} | {' | '.join(f'{scores[name]:.3g}' for name in SCORES)} |")
    return not any(
        scores["accuracy"] >= rows[0]["accuracy"] + GAIN
        and all(scores[name] >= KEPT * rows[0][name] for name in ("similarity", "fluency"))
        for scores in rows.values()
    )


if __name__ == "__main__":
    sys.exit(int(main()))
