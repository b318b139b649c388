"""Running `rcp` from tests, and reading what it leaves."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from click.testing import CliRunner

from rcp._cli import main

ROOT = Path(__file__).resolve().parents[1]
TOY = ROOT / "tests/toy.toml"
TINY = {
    path.parents[1].name.removeprefix("recipe-") + path.stem.removeprefix("tiny"): path
    for path in sorted(ROOT.glob("plugins/recipe-*/tests/tiny*.toml"))
}
"""A recipe of each kind whose `demo` profile takes seconds, without dropout."""


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def expect(self, status):
        assert self.status == status, f"exit status {self.status}\n{self.out}\n{self.err}"
        if status in (0, 2):
            assert "Traceback" not in self.err
        return self


class Cli:
    """Each method takes rcp's arguments, and `set={"train.max_steps": 3}` for `--set`."""

    def __call__(self, *arguments, set=None, input=None, status=0):
        """In this process, which spares importing torch again. Not for `-n` above 1."""
        result = CliRunner().invoke(main, words(arguments, set), input, catch_exceptions=False)
        return Outcome(result.exit_code, result.stdout, result.stderr).expect(status)

    def process(self, *arguments, set=None, input=None, status=0, env=None):
        child = self.start(*arguments, set=set, env=env)
        try:
            out, err = child.communicate(input, timeout=600)
        finally:
            child.kill()
        return Outcome(child.returncode, out, err).expect(status)

    def start(self, *arguments, set=None, env=None):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "rcp", *words(arguments, set)]
        return subprocess.Popen(command, text=True, env=env, **pipes)


@dataclass
class SmallDisk:
    path: Path

    def fill(self, leaving=0):
        (self.path / "ballast").write_bytes(bytes(shutil.disk_usage(self.path).free - leaving))

    def free(self):
        (self.path / "ballast").unlink()


def words(arguments, settings=None):
    def written(value):
        return str(value) if isinstance(value, str | Path) else json.dumps(value)

    assignments = [f"--set={key}={written(value)}" for key, value in (settings or {}).items()]
    return [*map(str, arguments), *assignments]


def result(folder):
    return json.loads(Path(folder, "result.json").read_bytes())


def rows(folder, split="train"):
    path = Path(folder, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [row for row in map(json.loads, lines) if row["split"] == split]


def losses(folder):
    return [row["loss"] for row in rows(folder)]


def checkpoints(folder):
    return sorted(Path(folder).glob("checkpoints/step-*"))


def tensors(folder, stem="model"):
    """The latest checkpoint's tensors as bytes, so that `==` means bit for bit."""
    from rcp_torch.tensor_files import StoredTensors

    stored = StoredTensors(checkpoints(folder)[-1], stem)
    assert stored
    return {name: tensor.numpy().tobytes() for name, tensor in stored.items()}


def wait_until(condition, child, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert child.poll() is None, child.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def untimed(folder):
    """All rows of metrics, without what the clock adds."""
    found = [*rows(folder), *rows(folder, "valid")]
    return [{key: value for key, value in row.items() if key != "seconds"} for row in found]


def assert_same_run(one, other):
    assert tensors(one) == tensors(other)
    assert tensors(one, "optimizer") == tensors(other, "optimizer")
    assert untimed(one) == untimed(other)
