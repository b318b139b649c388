"""Real runs for the workbench's tests, small enough to make by the dozen."""

import json
from pathlib import Path

import rcp
from harness import ROOT

TOY = ROOT / "tests/toy.toml"
TINY = ROOT / "plugins/recipe-translation/tests/tiny.toml"
PARTS = Path(__file__).with_name("workbench_parts.py")
GATED = {"schedule.use": f"{PARTS}:Gate"}


def toy(out, settings=None, **options):
    return rcp.run(TOY, out=out, set={"train.max_steps": 4, **(settings or {})}, **options)


def grid(root, settings=None):
    """Two learning rates by two seeds, named as a sweep would name them."""
    for lr in (0.002, 0.05):
        for seed in (1, 2):
            point = {"optimizer.lr": lr, "seed": seed}
            toy(Path(root, f"lr={lr},seed={seed}"), {**(settings or {}), **point})


def compared(cli, *folders):
    return json.loads(cli("compare", *folders, "--json").out)
