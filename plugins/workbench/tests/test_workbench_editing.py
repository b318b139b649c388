import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from workbench_runs import TOY, toy

import rcp
from harness import ROOT
from rcp_workbench.catalogue import bundled_recipes


@pytest.fixture(scope="module")
def faults():
    jsonschema = pytest.importorskip("jsonschema")
    schema = json.loads(json.dumps(rcp.recipe_schema()))
    jsonschema.Draft7Validator.check_schema(schema)
    return lambda recipe: [
        e.message for e in jsonschema.Draft7Validator(schema).iter_errors(recipe)
    ]


def test_recipes_lists_each_with_its_published_score(cli):
    listed = json.loads(cli("recipes", "--json").out)
    recipes = {row["name"]: row for row in listed["recipes"]}
    assert [row["error"] for row in recipes.values() if row["error"]] == []
    assert recipes["wmt_big"]["published"]["metrics"] == {"test": {"bleu_uncased": 27.76}}
    assert {"glue_grid", "lr_curves"} <= {row["name"] for row in listed["sweeps"]}
    assert "test.bleu_uncased 27.76" in cli("recipes").out


@pytest.mark.parametrize("name", bundled_recipes())
def test_a_bundled_recipe_does_not_inherit_anothers_published_score(name):
    assert rcp.read_recipe(name).settings.get("published", {"recipe": name})["recipe"] == name


@pytest.mark.parametrize("name", bundled_recipes())
def test_the_schema_accepts_a_recipe_as_written_and_as_resolved(faults, name):
    recipe = rcp.read_recipe(name)
    assert faults(tomllib.loads(recipe.file.read_text("utf-8"))) == []
    assert faults(recipe.settings) == []


@pytest.mark.parametrize(
    "text",
    [
        "sed = 1",
        "model = { use = 'transformer', hiden_size = 8 }",
        "model.hiden_size = 8",
        "model = { use = 'transformer', heads = 'many' }",
        "model.use = 'transfomer'",
        "optimizer = { use = 'sgd', betas = [0.9, 0.9] }",
        "optimizer = { use = 'adam', betas = [0.9] }",
        "train.precision = 'fp8'",
        "train.eval_every = '1 week'",
        "profiles.demo.train.max_step = 1",
        "stages = [{ train = { max_steps = 1.5 } }]",
    ],
)
def test_the_schema_rejects_what_rcp_rejects(cli, faults, text):
    Path("mine.toml").write_text(f"extends = 'wmt_big'\n{text}")
    cli("check", "mine.toml", status=2)
    assert faults(tomllib.loads(Path("mine.toml").read_text()))


def test_the_schema_allows_any_key_of_a_local_component(faults):
    assert faults({"loss": {"use": "./focal.py:Focal", "gamma": 2}}) == []


@pytest.mark.parametrize(
    ("recipe", "profile"),
    [("wmt_big", "paper"), ("wmt_big", "demo"), ("patchtrain_patch", "laptop"), (TOY, "paper")],
)
def test_init_changes_nothing_whether_or_not_its_lines_are_uncommented(cli, recipe, profile):
    def resolved(file):
        return {**rcp.read_recipe(file, profile=profile).settings, "name": "", "description": ""}

    cli("init", recipe, "sub/mine", "--profile", profile)
    file = Path("sub/mine.toml")
    assert resolved(file) == resolved(recipe)
    assert json.loads(Path("sub/rcp.schema.json").read_text()) == json.loads(cli("schema").out)
    file.write_text(re.sub(r"(?m)^# (?=\w+ = |\[\[)", "", file.read_text("utf-8")), "utf-8")
    assert resolved(file) == resolved(recipe)


def test_a_change_to_an_initial_file_takes_effect_and_is_never_overwritten(cli):
    cli("init", "wmt_big", "--profile=demo")
    file = Path("my_wmt_big.toml")
    file.write_text(re.sub(r"# heads = \d+", "heads = 2", file.read_text("utf-8")), "utf-8")
    assert "already exists" in cli("init", "wmt_big", status=2).err
    assert rcp.read_recipe(file, profile="demo").settings["model"]["heads"] == 2


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("rcp swe", ["sweep"]),
        ("rcp run wmt_", ["wmt_big", "wmt_mine.toml"]),
        ("rcp run wmt_big --profile l", ["laptop"]),
        ("rcp run wmt_big --set seed=2 --set model.hid", ["model.hidden_size="]),
        ("rcp eval done --set data.valid_", ["data.valid_examples="]),
        ("rcp run nothing --set model.", []),
    ],
)
def test_bash_completes_commands_recipes_profiles_and_keys(cli, line, offered):
    Path("wmt_mine.toml").touch()
    if "done" in line:
        toy("done")
    ask = 'COMP_POINT=${#COMP_LINE}; _rcp rcp; echo "${COMPREPLY[@]}"'
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    shell = subprocess.run(
        ["bash", "-c", f"{cli('completion', 'bash').out}\n{ask}"],
        env={**os.environ, "COMP_LINE": line, "PATH": path},
        capture_output=True,
        text=True,
        check=True,
    )
    assert shell.stdout.split() == offered


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_the_other_shells_parse_their_scripts(cli, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    subprocess.run([shell, "-n"], input=cli("completion", shell).out, text=True, check=True)


def test_help_describes_the_commands(cli):
    assert re.search(r"sweep +Run a grid", cli("--help").out)


def test_the_settings_reference_finds_drift(tmp_path):
    def script(*arguments):
        command = [sys.executable, ROOT / "scripts/settings_reference.py", *arguments]
        return subprocess.run([*command, "--out", page], capture_output=True).returncode

    page = tmp_path / "settings.md"
    assert script() == script("--check") == 0
    assert "| `hidden_size` | `1024` |" in page.read_text("utf-8")
    page.write_text(page.read_text("utf-8").replace("`1024`", "`512`"), "utf-8")
    assert script("--check") == 1
