"""rcp as users get it: built, and installed outside the checkout."""

import json
import os
import re
import shutil
import sys
import tarfile
import textwrap
import tomllib
import zipfile
from pathlib import Path

import pytest

from harness import ROOT, result
from installs import build, run
from rcp import visible_gpus
from rcp._recipe.source import Source
from rcp_devkit.scaffold import KINDS

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")

RECIPES = sorted(ROOT.glob("recipes/*.toml"))
RECIPE_PLUGINS = sorted(ROOT.glob("plugins/recipe-*"))
DIGITS = ROOT / "examples/rcp-digits"
PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")
# Two updates and short translations: this is about what is installed, not about learning.
BRIEF = ["--set=train.max_steps=2", "--set=kernels.use=plain", "--set=generate.beam_size=1"]
BRIEF += ["--set=generate.max_tokens=2", "--set=generate.max_token_ratio=0", "-n1"]


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".dist-info" not in name}


def through_sdist(source, folder):
    with tarfile.open(build(source, folder / "sdist", "sdist")) as archive:
        # The filter refuses a link that leads out of the archive.
        archive.extractall(folder / "unpacked", filter="data")
    return build(next((folder / "unpacked").iterdir()), folder / "wheel")


def runs_wmt_big(environment):
    location = environment("python", "-c", "import rcp; print(rcp.__file__)").out
    assert Path(location.strip()).is_relative_to(environment.root)
    environment("rcp", "run", "wmt_big", *BRIEF, *["--profile=demo"] * bool(visible_gpus()))
    outcome = result(environment.work / "runs/wmt_big-demo")
    assert (outcome["status"], outcome["steps"]) == ("finished", 2)
    assert "bleu" in outcome["metrics"]["test"]


def test_the_bundle_and_the_catalogue_are_up_to_date():
    run(sys.executable, "scripts/bundle.py", "--check", cwd=ROOT)


def test_no_package_would_look_up_a_first_party_name_on_an_index():
    for folder in (ROOT, ROOT / "core", DIGITS, *ROOT.glob("plugins/*/")):
        metadata = project(folder)
        groups = [
            metadata.get("dependencies", ()),
            *metadata.get("optional-dependencies", {}).values(),
        ]
        assert not [need for group in groups for need in group if re.match(r"rcp\b|rcp_", need)]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_each_recipe_is_bundled_by_one_plugin_that_it_requires(recipe):
    (link,) = ROOT.glob(f"plugins/*/src/*/recipes/{recipe.name}")
    assert link.resolve() == recipe
    owner = project(link.parents[3])
    assert owner["entry-points"]["rcp.recipe"][recipe.stem] == link.parents[1].name
    assert owner["name"] in Source(recipe).head.requires


def test_the_wheel_holds_every_source_file_and_the_recipes_as_files(clone, wheel):
    expected = {
        file.relative_to(source).as_posix(): file.read_bytes()
        for source in (clone / "core/src", *clone.glob("plugins/*/src"))
        for file in source.rglob("*")
        if file.is_file()
    }
    found = contents(wheel)
    assert sorted(found) == sorted(expected)
    assert [name for name in expected if found[name] != expected[name]] == []
    assert {recipe.name for recipe in RECIPES} <= {Path(name).name for name in found}


@pytest.mark.slow
def test_the_sdist_builds_the_same_wheel(clone, wheel, tmp_path):
    assert contents(through_sdist(clone, tmp_path)) == contents(wheel)


@pytest.mark.slow
@pytest.mark.parametrize("plugin", RECIPE_PLUGINS, ids=lambda path: path.name)
def test_a_recipe_plugins_own_sdist_carries_its_recipes(plugin, clone, tmp_path):
    found = contents(through_sdist(clone / "plugins" / plugin.name, tmp_path))
    for name, package in project(plugin)["entry-points"]["rcp.recipe"].items():
        assert (
            found[f"{package}/recipes/{name}.toml"] == (clone / f"recipes/{name}.toml").read_bytes()
        )


@pytest.mark.slow
def test_a_git_url_installs_the_files_of_the_wheel(clone, wheel, empty):
    empty.install(f"git+{clone.as_uri()}")
    (site,) = empty.root.glob("venv/lib/*/site-packages")
    assert [
        name for name, text in contents(wheel).items() if (site / name).read_bytes() != text
    ] == []
    assert not any(file.is_symlink() for file in site.rglob("*"))
    empty("rcp", "check", "wmt_big")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_one_install_gives_every_plugin_and_runs_wmt_big(source, clone, wheel, empty):
    empty.install(wheel if source == "wheel" else f"git+{clone.as_uri()}")
    rows = json.loads(empty("rcp", "plugins", "list", "--json").out)
    assert [row for row in rows if row["error"]] == []
    members = {project(folder)["name"] for folder in (clone / "core", *clone.glob("plugins/*/"))}
    assert {row["distribution"] for row in rows} == members
    runs_wmt_big(empty)


@pytest.mark.slow
def test_core_the_bases_and_one_recipe_plugin_run_it_and_name_what_else_is_missing(clone, empty):
    plugins = ("base-torch", "base-text", "recipe-translation")
    empty.install(clone / "core", *(clone / "plugins" / name for name in plugins))
    runs_wmt_big(empty)
    for plugin in RECIPE_PLUGINS:
        metadata = project(plugin)
        for name in metadata["entry-points"]["rcp.recipe"] if plugin.name not in plugins else ():
            for recipe in (name, clone / f"recipes/{name}.toml"):
                assert f"needs {metadata['name']}" in empty("rcp", "run", recipe, status=2).err
    said = empty("rcp", "run", "wmt_big", "--launcher=torchrun", status=2).err
    assert "pip install ./plugins/backend-torchrun" in said


@pytest.mark.exhaustive
def test_a_scaffold_of_each_kind_installs_is_listed_passes_its_check_and_runs(wheel, empty):
    empty.install(wheel)
    for kind in KINDS:
        empty("rcp", "plugins", "new", f"my_{kind}", "--kind", kind)
    empty.install(*empty.work.glob("rcp-my-*"))
    rows = json.loads(empty("rcp", "plugins", "list", "--json").out)
    listed = {(row["distribution"], row["kind"], row["name"], row["error"]) for row in rows}
    assert {(f"rcp-my-{kind}", kind, f"my_{kind}", None) for kind in KINDS} <= listed

    # In one process, because importing torch takes longer than all the rest. The next test has
    # every kind on two processes.
    script = f"""
from rcp._cli import main
from rcp.testing import check_plugin

for kind in {KINDS}:
    check_plugin(f"my_{{kind}}", processes=1)
    try:
        main(["run", f"my_{{kind}}", "-n1", f"--out={{kind}}"])
    except SystemExit as end:
        assert end.code == 0, kind
"""
    empty("python", "-c", script)
    for kind in KINDS:
        assert result(empty.work / kind)["metrics"]["valid"]["exact"] > 0.9, kind
    assert empty("rcp", "my_command", "command").out.startswith("step,loss\n25,")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_scaffold_of_all_kinds_at_once_passes_its_own_tests(wheel, empty):
    empty.install(wheel)
    empty("rcp", "plugins", "new", "everything", *(f"--kind={kind}" for kind in KINDS))
    empty.install("--editable", "./rcp-everything")
    assert "2 passed" in empty("python", *PYTEST, cwd=empty.work / "rcp-everything").out


@pytest.mark.slow
def test_the_tutorials_commands_work_as_written(clone, wheel, empty):
    empty.install(wheel)
    shutil.copytree(clone / "examples", empty.work / "examples")
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    printed = empty.shell("".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))).out
    assert len(re.findall(r"(?m)^[ ░▒▓█]{80,}$", printed)) == 8
    assert "1 passed" in printed
    scores = result(empty.work / "runs/digits-paper")["metrics"]["valid"]
    assert scores["recognised"] > 0.85
    assert 0.7 < scores["variety"] < 1.3
    assert result(empty.work / "runs/two")["metrics"]["valid"] == pytest.approx(scores, rel=0.05)
    assert list(empty.work.glob("rcp_digits-*.whl"))
    assert "line 1: not an image" in empty("rcp", "draw", input="7\n", status=2).err


def test_the_code_in_the_tutorial_is_quoted_from_its_plugin():
    files = [file for file in DIGITS.parent.rglob("*") if file.suffix in (".py", ".toml")]
    sources = [file.read_text(encoding="utf-8") for file in files]
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    quotes = re.findall(r"```(?:python|toml)\n(.*?)```", page, re.DOTALL)
    assert quotes
    # The formatter puts two blank lines between methods that are quoted without their class.
    for quote in (quote.replace("\n\n\n", "\n\n") for quote in quotes):
        forms = [textwrap.indent(quote, " " * indent) for indent in (0, 4, 8)]
        assert any(form in source for form in forms for source in sources), quote
