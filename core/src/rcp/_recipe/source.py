"""A recipe as written, and the order in which its layers apply."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from rcp import _plugins, _site
from rcp._errors import InputError, suggest
from rcp._recipe import files, trust, values
from rcp._recipe.changes import PLACE_TABLES
from rcp._recipe.files import TABLES
from rcp._recipe.head import Head
from rcp._recipe.layers import Leaf, Origin, Table, merge, plain, read_overrides
from rcp._recipe.resolved import Component, Recipe, Stage
from rcp._recipe.train import Train

_TABLES = (*TABLES, "train", "addons")
_DEFAULT_USE = {"kernels": "auto", "engine": "ddp", "launch": "auto"}
OPTIONAL_TABLES = ("addon", "generate", "evaluate", "track")
# A bundled recipe's choice of the second is right only along with its choice of the first.
_GOES_WITH = (
    ("data.train", "data.valid"),
    ("data.train", "data.test"),
    ("model.pretrained", "data.tokenizer"),
    ("train.init_from", "data.tokenizer"),
)


class Source:
    """A recipe file with what it extends, and the `--set` arguments."""

    def __init__(
        self,
        recipe: str | Path,
        overrides: Sequence[str] = (),
        without: Sequence[str] = (),
        lenient: bool = False,
        text: str | None = None,
    ) -> None:
        """The file's tables named in `without` are ignored. `text` stands in for its content.

        If `lenient`, a component that cannot be loaded stays plain data, good for comparing only.
        """
        self.path = files.find_recipe(str(recipe)) if text is None else Path(recipe)
        self.run_folder = self.path.parent if self.path == files.recipe_in(Path(recipe)) else None
        """The run that was named in place of a recipe."""
        self._files = [file.without(*without) for file in files.read_recipe(self.path, text)]
        self._tree = tree = functools.reduce(merge, self._files)
        if (objection := trust.objection(self._files)) and not lenient:
            raise objection
        self._component = functools.partial(component, lenient=lenient, inert=bool(objection))
        if "schema" in tree:  # First, since a newer one explains any unknown key.
            _head(Table(tree.origin, {"schema": tree["schema"]}))
        self._overrides = read_overrides(list(overrides))
        files.anchor_local_files(self._overrides)
        trust.remember(self._overrides)
        _check_keys(self._tree, "", "profiles", "stages", "extends", *values.field_types(Head))
        _check_keys(self._overrides, "", "stages", "seed", "name", "description")
        self._profiles = self._tree.table("profiles")
        for name in self._profiles:
            keys = "stages", "seed", "extends"
            _check_keys(self._profiles.table(name), f"profiles.{name}.", *keys)
        self.head = _head(self._tree)
        self.profiles = list(dict.fromkeys([self.head.profile, *self._profiles]))
        if self.head.without_gpu not in (None, *self.profiles):
            raise InputError(
                f"{self._tree['without_gpu'].origin.place}: no profile '{self.head.without_gpu}'",
                suggest(str(self.head.without_gpu), self.profiles),
            )
        for needed in self.head.requires:
            if not lenient and not _plugins.is_installed(needed):
                raise InputError(
                    f"{self._tree['requires'].origin.place}: the recipe needs {needed}",
                    "Install it from its source: rcp's own are the folders under plugins/.",
                )

    def own_experiment(self) -> str | None:
        """Where the user changed the data or model of a recipe that has a stand-in profile."""
        fallback = self._tree["without_gpu"].origin.file
        for layer in (self._overrides, self._tree):
            for key, leaf in layer.leaves():
                kind = re.sub(r"^stages\.\w+\.", "", key).partition(".")[0]
                if kind in ("data", "model") and self._is_later(leaf.origin.file, fallback):
                    return f"{leaf.origin.place} sets {key}"
        return None

    def other_profiles_changed(self, chosen: str) -> list[str]:
        """The profiles that this file changes in what it extends, unless `chosen` is one."""
        layers = {self.head.profile: self._tree.without("profiles", *values.field_types(Head))}
        layers |= {name: self._profiles.table(name) for name in self._profiles}
        changed = [
            name
            for name, layer in layers.items()
            if any(leaf.origin.file == self.path for _, leaf in layer.leaves())
        ]
        extends = any(leaf.origin.file != self.path for _, leaf in self._tree.leaves())
        if not extends or {chosen, *self._lineage(chosen)} & set(changed):
            return []
        return [name for name in changed if name != self.head.profile]

    def resolve(self, profile: str | None = None, notices: Sequence[str] = ()) -> Recipe:
        profile = profile or self.head.profile
        if profile not in self.profiles:
            raise InputError(
                f"{self.path} has no profile '{profile}'", suggest(profile, self.profiles)
            )
        # Each file's profiles lie on its own base tables, and under all of the next file.
        lineage, layers = self._lineage(profile), list[Table]()
        for file in self._files:
            layers += [file, *(file.table("profiles").table(p).without("extends") for p in lineage)]
        head = _head(functools.reduce(merge, [*layers, self._overrides]))
        staged = max((n for n, layer in enumerate(layers) if "stages" in layer), default=0)
        overlays, per_file = _stage_overlays(layers[staged]), 1 + len(lineage)
        end_of_file = (staged // per_file + 1) * per_file
        targeted = self._targeted_overrides(list(overlays))
        under, over = layers[:end_of_file], [*layers[end_of_file:], self._overrides]
        dropped: dict[str, str] = {}
        stages = tuple(
            self._stage(name, [*under, overlay, *over, targeted[name]], dropped)
            for name, overlay in overlays.items()
        )
        _check_whole_run(stages)
        is_inherited = files.is_bundled(self._tree.get("published", self._tree).origin.file)
        return Recipe(
            name=head.name or self.path.stem,
            profile=profile,
            description=head.description,
            seed=head.seed,
            requires=head.requires,
            published=None if "data.train" in dropped and is_inherited else head.published,
            stages=stages,
            notices=(*notices, *filter(None, dropped.values())),
            fingerprints=head.record.fingerprints if head.record else {},
        )

    def _lineage(self, profile: str) -> list[str]:
        """The profiles that it extends, and then itself."""
        names = [profile]
        while node := self._profiles.table(names[0]).get("extends"):
            parent = values.convert(str, node, f"profiles.{names[0]}.extends")
            if parent not in self.profiles or parent in names:
                others = [name for name in self.profiles if name not in names]
                cause = f"{node.origin.place}: profile '{names[0]}' cannot extend '{parent}'"
                raise InputError(cause, suggest(parent, others))
            names.insert(0, parent)
        return names

    def _stage(self, name: str, layers: Sequence[Table], dropped: dict[str, str]) -> Stage:
        tables = functools.reduce(merge, (layer.without("addons") for layer in layers))
        now = dict(tables.leaves())
        now |= {"data.train": now["data.train.path"]} if "data.train.path" in now else {}
        inherited = [layer for layer in layers if files.is_bundled(layer.origin.file)]
        bundled = dict(functools.reduce(merge, inherited, Table(tables.origin)).leaves())
        for cause, key in _GOES_WITH:
            own = _data_set(now.get(cause)) not in ("none", _data_set(bundled.get(cause)))
            dropped |= {cause: ""} if own and bundled else {}
            if own and key in now and now[key] is bundled.get(key):
                tables["data"] = tables.table("data").without(key.removeprefix("data."))
                dropped[key] = f"{cause} is your own, so the inherited {key} is not used."
        components = {
            kind: self._component(kind, tables.table(kind))
            for kind in TABLES
            if kind not in OPTIONAL_TABLES or plain(tables.table(kind)) not in ({}, {"use": "none"})
        }
        addons = {n: self._component("addon", table, n) for n, table in _addons(layers).items()}
        return Stage(name, values.build(Train, tables.table("train"), "train"), components, addons)

    def _is_later(self, file: Path | None, than: Path | None) -> bool:
        """Whether `file` is the command line, or the recipe's own file above what it extends."""
        return file is None or (file == self.path and than != self.path)

    def _targeted_overrides(self, names: list[str]) -> dict[str, Table]:
        """`--set stages.NAME.KEY=...`, by stage."""
        targeted = self._overrides.table("stages")
        for name, node in targeted.items():
            if name not in names:
                raise InputError(f"{node.origin.place}: no stage '{name}'", suggest(name, names))
            _check_keys(targeted.table(name), f"stages.{name}.")
        return {name: targeted.table(name) for name in names}


def _head(tree: Table) -> Head:
    return values.build(Head, tree.without("profiles", "stages", *_TABLES), "")


def _check_keys(tree: Table, prefix: str, *allowed: str) -> None:
    for key, node in tree.items():
        if key in _TABLES:
            tree.table(key)
        elif key not in allowed:
            raise InputError(
                f"{node.origin.place}: unknown key {prefix}{key}", suggest(key, allowed + _TABLES)
            )


def _stage_overlays(base: Table) -> dict[str, Table]:
    node = base.get("stages", Leaf([], base.origin))
    listed = node.value if isinstance(node, Leaf) else None
    if not isinstance(listed, list) or not all(isinstance(stage, Table) for stage in listed):
        raise InputError(f"{node.origin.place}: stages is not a list of tables", "Use [[stages]].")
    overlays: dict[str, Table] = {}
    for number, stage in enumerate(listed, 1):
        _check_keys(stage, "stages.", "name")
        name = values.convert(str, stage["name"], "name") if "name" in stage else str(number)
        if name in overlays:
            raise InputError(f"{stage.origin.place}: two stages are named '{name}'", "Rename one.")
        overlays[name] = stage.without("name")
    return overlays or {"1": Table(base.origin)}


def _data_set(leaf: Leaf | None) -> str:
    """Its value, but for the split of a URL."""
    return re.sub(r"^(\w+://.*):[^/]*$", r"\1", str(leaf.value)) if leaf else "none"


def _addons(layers: Sequence[Table]) -> dict[str, Table]:
    addons: dict[str, Table] = {}
    for layer in layers:
        for name, node in layer.table("addons").items():
            if plain(node.get("use", node) if isinstance(node, Table) else node) == "none":
                addons.pop(name, None)
            else:
                unwritten = Table(node.origin, {"use": Leaf(name, node.origin)})
                addons[name] = merge(addons.get(name, unwritten), layer.table("addons").table(name))
    return addons


def component(
    kind: str, table: Table, name: str = "", lenient: bool = False, inert: bool = False
) -> Component:
    """If `inert`, no file is imported."""
    key = f"addons.{name}" if name else kind
    if "use" not in table and kind not in _DEFAULT_USE:
        names = suggest("", (entry.name for entry in _plugins.of_kind(kind)))
        raise InputError(f"{table.origin.place}: {key}.use is missing", names)
    node = table.get("use") or Leaf(_DEFAULT_USE[kind], table.origin)
    use = values.convert(str, node, f"{key}.use")
    unloaded = Component(kind, use, plain(table.without("use")), table, name)
    if inert and _plugins.local_file(use):
        return unloaded
    try:
        settings = _component_class(kind, use, node.origin)
        if kind == "launch":
            table = _site.under_launch(use, table)
        return Component(kind, use, values.build(settings, table.without("use"), key), table, name)
    except InputError:
        if not lenient:
            raise
        return unloaded


def _component_class(kind: str, use: str, origin: Origin) -> type:
    try:
        return _plugins.component_class(kind, use)
    except InputError as error:
        raise InputError(f"{origin.place}: {error.cause}", error.remedy) from error


def _check_whole_run(stages: tuple[Stage, ...]) -> None:
    first = stages[0]
    for stage in stages[1:]:
        ours, theirs = stage.tables(), first.tables()
        differing = [f"[{kind}]" for kind in PLACE_TABLES if ours.get(kind) != theirs.get(kind)]
        if stage.train.precision != first.train.precision:
            differing.append("train.precision")
        if stage.train.init_from not in (None, first.train.init_from):
            differing.append("train.init_from")
        if differing:
            raise InputError(
                f"stage '{stage.name}' changes {differing[0]}, which holds for the whole run",
                "Set it in the base tables.",
            )
