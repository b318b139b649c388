"""Rewrite the end of the root pyproject.toml, so that it bundles core and every plugin."""

from __future__ import annotations

import sys
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

ROOT = Path(__file__).resolve().parents[1]
MARK = "# The rest is written by scripts/bundle.py, from core/ and plugins/*/pyproject.toml.\n"


def bundled() -> str:
    project: dict[str, Any] = {"dependencies": [], "optional-dependencies": {}, "scripts": {}}
    groups: dict[str, dict[str, str]] = {"rcp.provides": {}}
    packages = []
    for file in [ROOT / "core/pyproject.toml", *sorted(ROOT.glob("plugins/*/pyproject.toml"))]:
        document = tomllib.loads(file.read_text(encoding="utf-8"))
        member = document["project"]
        (package,) = document["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
        packages.append((file.parent / package).relative_to(ROOT).as_posix())
        groups["rcp.provides"][member["name"]] = Path(package).name
        for group, points in member.get("entry-points", {}).items():
            groups.setdefault(group, {}).update(points)
        project.setdefault("version", member["version"])
        project["scripts"] |= member.get("scripts", {})
        project["dependencies"] = sorted({*project["dependencies"], *member["dependencies"]})
        extras = project["optional-dependencies"]
        for extra, needs in member.get("optional-dependencies", {}).items():
            extras[extra] = sorted({*extras.get(extra, ()), *needs})
    project["entry-points"] = {
        group: dict(sorted(groups[group].items())) for group in sorted(groups)
    }
    wheel = {"hatch": {"build": {"targets": {"wheel": {"packages": packages}}}}}
    generated = tomli_w.dumps({"project": {k: v for k, v in project.items() if v}, "tool": wheel})
    head = (ROOT / "pyproject.toml").read_text(encoding="utf-8").partition(MARK)[0]
    return head + MARK + generated.removeprefix("[project]\n")


if __name__ == "__main__":
    target, text = ROOT / "pyproject.toml", bundled()
    if "--check" not in sys.argv:
        target.write_text(text, encoding="utf-8")
    elif target.read_text(encoding="utf-8") != text:
        sys.exit("pyproject.toml is out of date. Run: python scripts/bundle.py")
