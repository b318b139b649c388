"""Where the layers of a recipe add up to something that its writer may not expect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from rcp._recipe.layers import Leaf, Table


def shadowed(
    file: Path, base: Table, profile: str, stages: Sequence[Table], overrides: Table
) -> Iterator[str]:
    """The keys of `file`'s own base tables that lose to an inherited profile or stage."""
    winners = [dict(tables.leaves()) for tables in stages]
    overridden = dict(overrides.leaves())
    of_profile = [leaf for _, leaf in base.table("profiles").table(profile).leaves()]
    for key, leaf in base.without("profiles").leaves():
        if leaf.origin.file != file or key in overridden:
            continue
        use = f"{key.partition('.')[0]}.use"
        rivals = [leaves.get(key) or leaves[use] for leaves in winners if {key, use} & {*leaves}]
        if rivals and all(rival.origin.file != file for rival in rivals):
            table = f"profiles.{profile}.{key}".rpartition(".")[0]
            rival, remedy = (
                (f"the profile '{profile}'", f"Move it under [{table}]")
                if rivals[0] in of_profile
                else (f"the stage at {rivals[0].origin.place}", "Set it in that stage")
            )
            yield (
                f"{leaf.origin.place}: {key} has no effect, because {rival} comes later."
                f" {remedy}, or use --set."
            )


def inherited_splits(file: Path, data: Table) -> Iterator[str]:
    """A run on the user's own training data would be judged on the recipe's."""
    train = data.get("train")
    if not isinstance(train, Leaf) or train.origin.file not in (None, file):
        return
    for split in ("valid", "test"):
        leaf = data.get(split)
        if not isinstance(leaf, Leaf) or leaf.origin.file in (None, train.origin.file):
            continue
        if "://" in str(leaf.value):
            yield (
                f"data.train is your own, but data.{split} is still {leaf.value}."
                " Set it to your own data too, or to none."
            )
