"""Skipping a test whose tool is absent, except where .ci/install-backends has provided them all."""

import os
import shutil
from importlib.util import find_spec

import pytest


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"needs {what}; .ci/install-backends provides it"
        )
    return present


def need_package(name):
    need(find_spec(name), f"the package {name}")


def need_root_with(*programs):
    path = f"{os.environ['PATH']}:/usr/sbin"
    found = all(shutil.which(program, path=path) for program in programs)
    need(found and os.geteuid() == 0, f"root, and {', '.join(programs)}")


def composer():
    found = shutil.which(os.environ.get("RCP_TEST_COMPOSER", "composer"))
    return need(found, "Composer's launcher, on PATH or in RCP_TEST_COMPOSER")
