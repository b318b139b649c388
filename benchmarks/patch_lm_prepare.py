"""Prepare some text into an empty token cache, and ten times as much, each as a single shard.

The larger shard repeats the smaller. Both use one tokenizer, which is learnt beforehand.
"""

from __future__ import annotations

import argparse
import glob
import os
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import harness


def prepare(shard: Path, scratch: Path) -> float:
    import rcp
    from rcp_patch_lm.packed_text import PackedText

    settings = PackedText(str(shard), vocab_size=4096)
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        os.environ["RCP_CACHE"] = cache
        data = settings.build_data(rcp.Context(1, scratch / "assets", lambda line: None))
        began = time.perf_counter()
        return data.split("train").summary.counts["tokens"] / (time.perf_counter() - began)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="plain JSONL files, as a glob in quotes")
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, contenders = Path(name), {}
        for times in (1, 10):
            with (shard := scratch / f"{times}.jsonl").open("wb") as joined:
                for file in sorted(glob.glob(options.data)) * times:
                    with open(file, "rb") as part:
                        shutil.copyfileobj(part, joined)
            label = f"{shard.stat().st_size / 1e6:,.0f} MB of text"
            contenders[label] = partial(harness.isolated, prepare, shard, scratch)
        harness.isolated(prepare, scratch / "1.jsonl", scratch)
        small, large = harness.compare(contenders, options.rounds).values()
    met = [
        harness.target("time", 10 * small.tokens_per_second / large.tokens_per_second, at_most=11),
        harness.target("peak memory", large.peak_bytes / small.peak_bytes, at_most=1.3),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
