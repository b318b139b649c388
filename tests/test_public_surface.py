"""What a release has made public stays, and nothing becomes public by accident."""

import dataclasses

import pytest

import public_surface
import rcp
from rcp._recipe.train import Train

PROMISED = set(public_surface.FILE.read_text("utf-8").splitlines())


@pytest.fixture(scope="module")
def surface():
    return public_surface.surface()


def test_nothing_public_is_removed_or_changed(surface):
    assert sorted(PROMISED - surface) == [], "Programs and recipes rely on these. Restore them."


def test_all_that_is_public_is_recorded(surface):
    assert sorted(surface - PROMISED) == [], "If meant, run: python scripts/public_surface.py"


def test_a_removal_a_renaming_and_a_new_default_would_be_noticed(monkeypatch):
    monkeypatch.setattr(rcp, "__all__", [name for name in rcp.__all__ if name != "Sample"])
    monkeypatch.setattr(rcp, "suggest", lambda name, valid: "")
    (keep,) = (field for field in dataclasses.fields(Train) if field.name == "keep_checkpoints")
    monkeypatch.setattr(keep, "default", 2)
    assert PROMISED - public_surface.surface() >= {
        "python rcp.Sample",
        "python rcp.suggest: argument 1 wrong",
        "setting train: keep_checkpoints = 1, operational",
    }
