"""What holds for the toy recipe holds for each real one."""

from pathlib import Path

import pytest

import harness
import ranks
from harness import ROOT, TINY
from rcp._recipe.source import Source


@pytest.mark.parametrize("name", TINY)
def test_a_pattern_that_matches_nothing_is_named_with_its_key(cli, name):
    done = cli("run", TINY[name], "--profile=demo", set={"data.valid": "val/*.tsv"}, status=2)
    assert "data.valid" in done.err
    assert "val/*.tsv" in done.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize("file", sorted(ROOT.glob("recipes/*.toml")), ids=lambda path: path.stem)
def test_no_bundled_size_ends_by_the_clock(file):
    for profile in Source(file).profiles:
        for stage in Source(file).resolve(profile).stages:
            assert (stage.train.budget_seconds, stage.train.exit_seconds) == (None, None)


@pytest.mark.slow
def test_micro_batches_stops_and_a_move_to_one_process_change_nothing(cli):
    def command(name, out, *options, **settings):
        options = (*options, "--profile=demo", "--set=kernels.use=plain")
        return ranks.command(TINY[name], f"{name}-{out}", *options, set=settings)

    legs = [("two",), ("parts", "--stop-after=5"), ("parts",), ("moved", "--stop-after=5")]
    ranks.run_together(2, [command(name, *leg) for name in TINY for leg in legs])
    for name in TINY:
        harness.assert_same_run(f"{name}-two", f"{name}-parts")
        cli(*command(name, "moved", **{"train.micro_batch_tokens": 40}))
        ranks.assert_same_run(f"{name}-moved", f"{name}-two")
