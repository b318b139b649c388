import pytest
from guided_models import TINY

from harness import Cli


@pytest.fixture(scope="session")
def guided_run(tmp_path_factory):
    """A finished tiny run, which no test may change."""
    folder = tmp_path_factory.mktemp("guided") / "run"
    Cli()("run", TINY, "--profile", "demo", "--out", folder)
    return folder


@pytest.fixture(scope="session")
def guided_tokenizer(guided_run):
    return guided_run / "assets" / "tokenizer"
