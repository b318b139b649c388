"""Freeze what this release stores, as tests/frozen/VERSION, for every later one to resume.

That is a tiny run of each recipe and of one outside plugin, stopped halfway, with its prepared data
and the figures that it goes on to. Run this once for each release that changes a stored format.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from itertools import islice
from pathlib import Path

from rcp import _plugins
from rcp_devkit.scaffold import KINDS, Scaffold
from rcp_text.pairs import Corpus

ROOT = Path(__file__).resolve().parents[1]
STOP = 5
PLAIN = {"kernels.use": "plain", "engine.device": "cpu", "train.precision": "fp32"}
SMALL = {"model.hidden_size": 8, "model.ffn_size": 8, "model.heads": 2}
PAIRS = {"data.train": "data/pairs.jsonl", "data.valid": "data/few.jsonl", "data.test": "none"}
CHATS = {**PAIRS, "data.prompt": "en", "data.completion": "de"}
TEXT = {**PAIRS, "data.text": "en"}
# By name: the tiny recipe in a plugin's tests, and what makes it tinier still.
RUNS = {
    "translation": ("translation/tests/tiny", {**PAIRS, "train.precision": "fp16"}),
    "patch-lm": ("patch-lm/tests/tiny", {**TEXT, "model.kv_heads": 1}),
    "patch-lm-streamed": ("patch-lm/tests/tiny", {**TEXT, "data.streaming": "true"}),
    "masked-lm": ("masked-lm/tests/tiny", TEXT),
    "glue": ("masked-lm/tests/tiny_glue", {"data.valid": "none"}),
    "block-diffusion": (
        "block-diffusion/tests/tiny",
        {**PAIRS, "data.source": "en", "data.target": "de", "model.head_size": 4},
    ),
    "guided-diffusion": ("guided-diffusion/tests/tiny", {"data.vocab_size": 400}),
    "sft-lora": ("finetune/tests/tiny_sft", {**CHATS, "addons.lora.rank": 2}),
    "seq2seq-muon": (
        "finetune/tests/tiny_seq2seq",
        {**PAIRS, "data.source": "en", "data.target": "de", "optimizer": "{use='muon', lr=1e-3}"},
    ),
}


def install(plugin: Path, site: Path) -> None:
    """Lay a plugin out as pip would, without a build."""
    project = tomllib.loads((plugin / "pyproject.toml").read_text("utf-8"))["project"]
    shutil.copytree(plugin / "src", site)
    (info := site / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    groups = (
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in points.items())
        for group, points in project["entry-points"].items()
    )
    (info / "entry_points.txt").write_text("".join(groups))


def freeze(home: Path, scratch: Path) -> None:
    environment = {"RCP_CACHE": str(home / "cache"), "PYTHONPATH": str(scratch / "site")}

    def rcp(*arguments: object, **options: str) -> str:
        command = [sys.executable, "-m", "rcp", *map(str, arguments)]
        env = {**os.environ, "RCP_SITE": "", "OMP_NUM_THREADS": "1", **environment}
        return subprocess.check_output(command, cwd=home, env=env, text=True, **options)

    (home / "data").mkdir()
    for name, count in (("pairs", 60), ("few", 20)):
        split = "train" if name == "pairs" else "valid"
        pairs = islice(Corpus.find(split, f"demo://grammar:{split}", "en", "de").pairs(), count)
        lines = (json.dumps({"en": en, "de": de}) + "\n" for en, de in pairs)
        (home / f"data/{name}.jsonl").write_text("".join(lines))
    # Every kind but the engine, which is provisional.
    Scaffold.of("outside", set(KINDS) - {"engine"}).write(home / "plugin")
    shutil.rmtree(home / "plugin/tests")
    install(home / "plugin", scratch / "site")

    commands = {"outside": ["outside", "--set=train.max_steps=8", "--set=train.log_every=1"]}
    for name, (tiny, settings) in RUNS.items():
        sizes = {"data.vocab_size": 280, **({} if tiny.startswith("finetune") else SMALL)}
        flags = (f"--set={key}={value}" for key, value in {**PLAIN, **sizes, **settings}.items())
        commands[name] = [f"{ROOT}/plugins/recipe-{tiny}.toml", "--profile=demo", *flags]
    for name, command in commands.items():
        rcp("run", *command, f"--out=folders/{name}", "-n1", f"--stop-after={STOP}")
        whole = shutil.copytree(home / "folders" / name, scratch / name)
        rcp("run", *command, f"--out={whole}", "-n1")
        (home / "expected").mkdir(exist_ok=True)
        shutil.copy(whole / "metrics.jsonl", home / f"expected/{name}.jsonl")
    rcp("export", "folders/translation", "--format=safetensors", "--out=export")


def make_portable(home: Path) -> None:
    """Paths become relative, as recipes allow, so that the folders work wherever they are."""
    for file in list(home.rglob("*")):
        if file.suffix == ".lock":
            file.unlink()
        elif file.name in ("recipe.toml", ".launch.toml", "run.log"):
            text = file.read_text("utf-8").replace(str(home), os.path.relpath(home, file.parent))
            file.write_text(text, "utf-8")


if __name__ == "__main__":
    target = ROOT / "tests/frozen" / _plugins.core_version()
    if target.exists():
        sys.exit(f"{target} exists. What a release has stored never changes.")
    with tempfile.TemporaryDirectory() as temporary:
        (draft := Path(temporary, "home").resolve()).mkdir()
        freeze(draft, Path(temporary))
        make_portable(draft)
        shutil.copytree(draft, target)
