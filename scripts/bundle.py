"""Write what follows from core/pyproject.toml and plugins/*/pyproject.toml.

That is the end of the root pyproject.toml, which bundles them all, and the catalogue from which
core names a missing plugin. With --check, only say whether both are up to date.
"""

from __future__ import annotations

import argparse
import sys
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

ROOT = Path(__file__).resolve().parents[1]
MARK = "# The rest is written by scripts/bundle.py, from core/ and plugins/*/pyproject.toml.\n"
CATALOGUE_HEAD = (
    "# Written by scripts/bundle.py: where rcp's own names come from, for error messages only.\n\n"
)


def members() -> dict[Path, dict[str, Any]]:
    files = [ROOT / "core/pyproject.toml", *sorted(ROOT.glob("plugins/*/pyproject.toml"))]
    return {file.parent: tomllib.loads(file.read_text(encoding="utf-8")) for file in files}


def bundled() -> str:
    project: dict[str, Any] = {"dependencies": [], "optional-dependencies": {}, "scripts": {}}
    groups: dict[str, dict[str, str]] = {"rcp.provides": {}}
    packages = []
    for folder, document in members().items():
        member = document["project"]
        (package,) = document["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
        packages.append((folder / package).relative_to(ROOT).as_posix())
        groups["rcp.provides"][member["name"]] = Path(package).name
        for group, points in member.get("entry-points", {}).items():
            for name, target in points.items():
                if (other := groups.setdefault(group, {}).setdefault(name, target)) != target:
                    sys.exit(f"{other} and {target} are both '{name}' in {group}. Rename one.")
        project.setdefault("version", member["version"])
        project["scripts"] |= member.get("scripts", {})
        project["dependencies"] = sorted(
            {*project["dependencies"], *member.get("dependencies", ())}
        )
        extras = project["optional-dependencies"]
        for extra, needs in member.get("optional-dependencies", {}).items():
            extras[extra] = sorted({*extras.get(extra, ()), *needs})
    project["entry-points"] = _in_order(groups)
    wheel = {"hatch": {"build": {"targets": {"wheel": {"packages": packages}}}}}
    generated = tomli_w.dumps({"project": {k: v for k, v in project.items() if v}, "tool": wheel})
    head = (ROOT / "pyproject.toml").read_text(encoding="utf-8").partition(MARK)[0]
    return head + MARK + generated.removeprefix("[project]\n")


def catalogue() -> str:
    kinds: dict[str, dict[str, str]] = {}
    for member in (document["project"] for document in members().values()):
        for group, points in member.get("entry-points", {}).items():
            if group.startswith("rcp."):
                owners = kinds.setdefault(group.removeprefix("rcp."), {})
                owners |= dict.fromkeys(points, member["name"])
    return CATALOGUE_HEAD + tomli_w.dumps(_in_order(kinds))


def _in_order(tables: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    return {name: dict(sorted(tables[name].items())) for name in sorted(tables)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing")
    checking = parser.parse_args().check
    texts = {"pyproject.toml": bundled(), "core/src/rcp/_catalogue.toml": catalogue()}
    for name, text in texts.items():
        file = ROOT / name
        if not file.exists() or file.read_text(encoding="utf-8") != text:
            if checking:
                sys.exit(f"{name} is out of date. Run: python scripts/bundle.py")
            file.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
