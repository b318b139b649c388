"""Fixtures for every test in the repository."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# Before torch is imported. One thread keeps results repeatable, and lets tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["RCP_SITE"] = ""
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="rcp-tests-")
    os.environ["RCP_CACHE"] = os.environ.get("RCP_TEST_CACHE") or _cache.name
    os.environ["XDG_STATE_HOME"] = _cache.name

from hypothesis import settings

from harness import ROOT, Cli, SmallDisk
from installs import Environment, build, link_third_parties, run
from tools import need

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests too long for CI")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        left_out = [item for item in items if item.get_closest_marker("exhaustive")]
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
        config.hook.pytest_deselected(items=left_out)


@pytest.fixture(scope="session")
def shared():
    """The folder of reference values and real corpora, which the repository cannot carry."""
    folder = Path(os.environ.get("RCP_SHARED") or Path(__file__).parent.parent / "shared")
    if not (folder / "reference").is_dir():
        pytest.skip(f"no reference data in {folder}; set RCP_SHARED")
    return folder.resolve()


@pytest.fixture(autouse=True)
def _ordinary_floats():
    """A run on the CPU flushes denormal numbers from then on, which hypothesis refuses."""
    if "torch" in sys.modules:
        sys.modules["torch"].set_flush_denormal(False)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """The `rcp` command, in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    return Cli()


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 4 MB."""
    disk = SmallDisk(tmp_path / "disk")
    disk.path.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk.path]
    mounted = shutil.which("mount") and not subprocess.run(command, capture_output=True).returncode
    need(mounted, "root on Linux, to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk.path], check=True)


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A git repository of the working tree, uncommitted changes included."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git and a clone")
    folder = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).out.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    # Without the caller's settings, which may sign commits or point at another repository.
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *command, cwd=folder, env=env)
    return folder


@pytest.fixture(scope="session")
def wheel(clone, tmp_path_factory):
    return build(clone, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def third_parties(tmp_path_factory):
    return link_third_parties(tmp_path_factory.mktemp("links") / "site-packages")


@pytest.fixture
def empty(tmp_path, third_parties):
    environment = Environment.create(tmp_path, third_parties)
    assert "No module named 'rcp'" in environment("python", "-c", "import rcp", status=1).err
    return environment
