"""Building and installing packages outside the checkout, with no index and no download."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

from harness import Outcome


def run(*command, cwd, status=0, input=None, env=None):
    child = subprocess.run(
        list(map(str, command)), cwd=cwd, input=input, env=env, text=True, capture_output=True
    )
    return Outcome(child.returncode, child.stdout, child.stderr).expect(status)


def build(project, folder, target="wheel"):
    """The file that the project's build backend makes."""
    before = set(folder.glob("*"))
    run(sys.executable, "-m", "hatchling", "build", "-t", target, "-d", folder, cwd=project)
    (built,) = set(folder.glob("*")) - before
    return built


def link_third_parties(folder):
    """Fill `folder` with links to all that this environment has, except rcp and its plugins."""
    folder.mkdir()
    for site in {Path(sysconfig.get_path(name)) for name in ("purelib", "platlib")}:
        hidden = {"__pycache__"}
        for distribution in importlib.metadata.distributions(path=[str(site)]):
            if "[rcp." in (distribution.read_text("entry_points.txt") or ""):
                hidden |= {file.parts[0] for file in distribution.files}
        for item in site.iterdir():
            if item.name not in hidden and not (folder / item.name).exists():
                (folder / item.name).symlink_to(item)
    return folder


@dataclass(frozen=True)
class Environment:
    """A new virtual environment, whose commands run in an empty folder."""

    root: Path

    @classmethod
    def create(cls, root, third_parties):
        venv.create(root / "venv", symlinks=True)
        (root / "work").mkdir()
        (site,) = root.glob("venv/lib/*/site-packages")
        (site / "third-parties.pth").write_text(f"{third_parties}\n")
        return cls(root)

    @property
    def work(self):
        return self.root / "work"

    def __call__(self, program, *arguments, cwd=None, **options):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        program = self.root / "venv/bin" / program
        return run(program, *arguments, cwd=cwd or self.work, env=env, **options)

    def shell(self, script):
        """Commands from the docs. Their `pip` finds everything here, and downloads nothing."""
        (pip := self.root / "venv/bin/pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
        pip.chmod(0o755)
        env = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "PYTHONPATH"))}
        # For pip, a 0 turns this negative option on.
        env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
        env["PATH"] = f"{pip.parent}:{env['PATH']}"
        return run("bash", "-euo", "pipefail", "-c", script, cwd=self.work, env=env)

    def install(self, *requirements):
        """pip resolves dependencies as usual, and fails on any that is not there already."""
        offline = ("--no-index", "--no-build-isolation", "--no-cache-dir")
        pip = ("-m", "pip", "--isolated", "--disable-pip-version-check")
        self("python", *pip, "install", "--no-compile", *offline, *requirements)
