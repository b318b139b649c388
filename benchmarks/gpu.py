"""Every GPU test and benchmark, offline and on generated data.

Runs the tests marked `gpu`, times each kernel beside eager PyTorch, `torch.compile` and Liger, and
trains Transformer big and the 370M Llama beside the Hugging Face Trainer. The targets are an
H100's. `--rehearse` runs the same steps at the demos' size, which a CPU can do.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import patch_lm
import translation

import harness
import rcp

HERE = Path(__file__).parent


def generate(folder: Path, lines: int) -> None:
    """Made-up words with Zipf's frequencies, in sentences about as long as WMT's."""
    random = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(word) for word in random.choice(letters, (40_000, 5))])
    shares = 1 / np.arange(1, len(words) + 1)
    lengths = random.gamma(4, 7, lines).clip(3, 120).astype(int)
    for language in ("en", "de"):
        sizes = lengths + random.integers(-1, 3, lines)
        stream = random.choice(words, sizes.sum(), p=shares / shares.sum())
        texts = [" ".join(sentence) for sentence in np.split(stream, sizes.cumsum()[:-1])]
        (folder / f"train.{language}").write_text("\n".join(texts) + "\n")
    documents = (json.dumps({"text": " ".join(texts[at : at + 50])}) for at in range(0, lines, 50))
    (folder / "train.jsonl").write_text("\n".join(documents) + "\n")


def train(
    recipe: str, settings: dict[str, Any], trainer: Any, run: Path, options: argparse.Namespace
) -> dict[str, Any]:
    """Prints rcp beside the Trainer, and returns the kernels' row of `rcp bench`."""
    profile = "demo" if options.rehearse else "paper"
    settings = {"data.valid": "none", "data.test": "none", "train.precision": "bf16", **settings}
    ours = partial(harness.rcp_training, recipe, settings, options.warmup, profile=profile)
    ours(1, keep=run)
    command = [sys.executable, "-m", "rcp", "bench", recipe, f"--profile={profile}", "--json"]
    command += [f"--steps={options.steps}", f"--warmup-steps={options.warmup}"]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    peer = harness.isolated(trainer, run, options).tokens_per_second
    print(f"\n{recipe} on {report['device']}\n{'Trainer':<10}{peer:>10,.0f} tokens/s")
    for name in ("plain", "kernels"):
        speed, size, share = report["runs"][name].values()
        print(
            f"{name:<10}{speed:>10,.0f} tokens/s, {speed / peer:.2f} times the Trainer's;"
            f" {size / 1e9:.1f} GB; {share:.0%} of the peak"
        )
    return report["runs"]["kernels"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    options, began = parser.parse_args(), time.monotonic()
    if not (options.rehearse or rcp.visible_gpus()):
        parser.error("no GPU is visible; --rehearse tries the steps without one")
    options.precision, options.accumulate = "bf16", 4
    options.warmup, options.steps = (1, 2) if options.rehearse else (5, 20)

    tests = ["-m", "pytest", "-q", "-m", "gpu", *(HERE.parent / "plugins").glob("*/tests")]
    kernels = [HERE / "ops.py", *["--only=swiglu"] * options.rehearse]
    met = [subprocess.run([sys.executable, *words]).returncode == 0 for words in (tests, kernels)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        generate(folder, 2_000 if options.rehearse else 100_000)
        pairs = {"data.train": folder / "train"}
        text = {"data.train": folder / "train.jsonl", "data.tokenizer": "none"}
        if not options.rehearse:
            # Smaller updates than the papers', so that the Trainer's logits fit and time is short.
            pairs |= {"data.batches_per_step": 2}
            text |= {"data.streaming": "false", "data.batch_tokens": 32 * 2048}
        big = train("wmt_big", pairs, translation.trainer, folder / "big", options)
        llama = train("patchtrain_token", text, patch_lm.trainer, folder / "llama", options)
    if not options.rehearse:
        met += [
            harness.target("Transformer big, tokens/s", big["tokens_per_second"], 280_000),
            harness.target("370M Llama, share of the peak", llama["share_of_peak"], 0.45),
        ]
    print(f"Took {(time.monotonic() - began) / 60:.1f} minutes.")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
