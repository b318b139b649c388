"""Finding, listing and scaffolding plugins, with real metadata on the path."""

import importlib.metadata
import inspect
import json
import shutil
import sys
import textwrap
import tomllib

import pytest

from harness import ROOT, rows
from rcp import _plugins
from rcp._hooks import SPECS, hook_names
from rcp._scaffold import KINDS

TOY = ROOT / "tests/toy.toml"
HALF = '''
    from dataclasses import dataclass
    import click, rcp

    @dataclass(frozen=True)
    class Half:
        """Half the peak."""

        @rcp.hookimpl
        def schedule(self):
            return 0.5

    @click.command()
    def hello():
        """Say hello."""
        click.echo("hello")
'''


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out a distribution as pip would. `points` is the text of its entry_points.txt."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))

    def install(package, points, code=HALF, metadata=""):
        (info := site / f"{package}-1.2.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1.2\n{metadata}")
        (info / "entry_points.txt").write_text(points)
        (site / package / "recipes").mkdir(parents=True)
        (site / package / "__init__.py").write_text(textwrap.dedent(code))
        importlib.invalidate_caches()
        importlib.metadata.MetadataPathFinder().invalidate_caches()
        _plugins.installed.cache_clear()
        return site / package

    yield install
    _plugins.installed.cache_clear()
    for name in [name for name in sys.modules if (site / name.partition(".")[0]).is_dir()]:
        del sys.modules[name]


def listing(cli, distribution):
    found = json.loads(cli("plugins", "list", "--json").out)
    return {row["name"]: row for row in found if row["distribution"] == distribution}


def test_a_plugin_adds_a_component_a_command_and_a_recipe(cli, install):
    points = "[rcp.schedule]\nhalf = acme:Half\n[rcp.command]\nhello = acme:hello\n"
    package = install("acme", points + "[rcp.recipe]\nhalved = acme\n")
    recipe = f'extends = "{TOY}"\ndescription = "Halved"\nschedule.use = "half"'
    (package / "recipes/halved.toml").write_text(recipe)
    found = listing(cli, "acme")
    assert {name: (row["kind"], row["summary"], row["error"]) for name, row in found.items()} == {
        "halved": ("recipe", "Halved", None),
        "half": ("schedule", "Half the peak.", None),
        "hello": ("command", "Say hello.", None),
    }
    assert (found["half"]["version"], found["half"]["hooks"]) == ("1.2", ["schedule"])
    text = cli("plugins", "list").out
    assert "acme 1.2\n" in text
    assert "[schedule] Half the peak." in text
    assert "hello" in cli("--help").out
    assert cli("hello").out == "hello\n"
    cli("run", "halved", "--out", "run", set={"train.max_steps": 2})
    assert [row["lr"] for row in rows("run")] == [0.01, 0.01]


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("raise RuntimeError('no licence')", "RuntimeError: no licence"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("import absent_library", "No module named 'absent_library'"),
        ("def (", "SyntaxError"),
    ],
)
def test_a_plugin_that_raises_on_import_harms_only_what_uses_it(cli, install, code, error):
    install("acme", "[rcp.schedule]\nhalf = acme:Half\n[rcp.command]\nhello = acme:hello\n", code)
    cli("--help")
    cli("run", TOY, set={"train.max_steps": 1})
    assert all(error in row["error"] for row in listing(cli, "acme").values())
    assert "BROKEN" in cli("plugins", "list").out
    for command in (
        ("run", TOY, "--set=schedule.use=half"),
        ["hello"],
        ("plugins", "show", "half"),
    ):
        said = cli(*command, status=2).err
        assert "of acme 1.2 fails to load" in said
        assert error in said
    assert error in cli("plugins", "check", "acme", status=1).out


@pytest.mark.parametrize("points", ["[rcp.loss]\nno equals sign\n", "[rcp.loss]\nodd = 1 + ?\n"])
def test_damaged_metadata_harms_no_other_plugin(cli, install, points):
    install("acme", points)
    cli("check", TOY)
    (row,) = listing(cli, "acme").values()
    assert row["error"]


def test_a_clash_names_both_owners_and_spares_other_names(cli, install):
    install("acme", "[rcp.schedule]\ncosine = acme:Half\n")
    said = cli("check", TOY, "--set=schedule.use=cosine", status=2).err
    assert "acme 1.2 and rcp-base-torch" in said
    assert "each have a schedule named 'cosine'" in listing(cli, "acme")["cosine"]["error"]
    cli("check", TOY)


def test_a_plugin_cannot_take_over_a_command(cli, install):
    install("acme", "[rcp.command]\ncheck = acme:hello\nodd = acme:Half\n")
    assert "is valid" in cli("check", TOY).out
    assert "rcp has its own command" in listing(cli, "acme")["check"]["error"]
    assert "is not a click command" in cli("odd", status=2).err


@pytest.mark.parametrize(
    ("points", "metadata", "needed"),
    [
        ("[rcp.minimum_version]\n99.1 = rcp\n", "", "99.1"),
        ("[rcp.minimum_version]\n0.0.10 = rcp\n", "Requires-Dist: rcp-other>=99\n", None),
    ],
)
def test_a_core_that_is_too_old_says_so_without_importing(cli, install, points, metadata, needed):
    install("acme", "[rcp.schedule]\nhalf = acme:Half\n" + points, metadata=metadata)
    said = cli("check", TOY, "--set=schedule.use=half", status=2 if needed else 0).err
    if needed:
        assert f"needs rcp {needed} or later, and this is {_plugins.core_version()}" in said
        assert "needs rcp" in listing(cli, "acme")["half"]["error"]
        assert "acme" not in sys.modules


def test_a_plugin_can_offer_a_hook_of_a_later_rcp_and_name_a_setting_like_a_hook(cli, install):
    later = """
        check_inputs: bool = False

        @rcp.hookimpl(optionalhook=True)
        def later(self, novelty):
            pass

        @rcp.hookimpl
"""
    code = HALF.replace("        @rcp.hookimpl\n", later)
    install("acme", "[rcp.schedule]\nhalf = acme:Half\n", code)
    cli("run", TOY, set={"schedule.use": "half", "train.max_steps": 1})


@pytest.mark.parametrize("code", ["from rcp import Later", "import rcp; rcp.Later"])
def test_a_name_that_this_core_lacks_suggests_upgrading(cli, install, code):
    install("acme", "[rcp.schedule]\nhalf = acme:Half\n", code)
    assert "may need a newer rcp" in cli("check", TOY, "--set=schedule.use=half", status=2).err


def test_a_misspelt_group_and_a_missing_recipe_file_are_listed(cli, install):
    install("acme", "[rcp.schedules]\nhalf = acme:Half\n[rcp.recipe]\nlost = acme\n")
    assert "Did you mean 'schedule'?" in cli("plugins", "list").out
    assert "lost.toml" in listing(cli, "acme")["lost"]["error"]


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("frozen=True", "", "is not a frozen dataclass"),
        ("@rcp.hookimpl", "", "needs a method `schedule` marked with @rcp.hookimpl"),
        ("def schedule", "def shedule", "Did you mean 'schedule'?"),
        ("(self)", "(self, step)", "it offers: progress"),
        ("(self)", "(self, progress=None)", "as a plain argument"),
        ("(self)", "(self, *, progress)", "as a plain argument"),
    ],
)
def test_a_malformed_component_is_refused_with_the_reason(cli, install, old, new, error):
    install("acme", "[rcp.schedule]\nhalf = acme:Half\n", HALF.replace(old, new))
    assert error in cli("check", TOY, "--set=schedule.use=half", status=2).err


def test_a_check_that_could_try_nothing_does_not_pass(cli, install):
    install("acme", "[rcp.schedule]\nhalf = acme:Half\n")
    assert "no recipe that ran here uses it" in cli("plugins", "check", "acme", status=1).out
    cli("plugins", "check", "half", "-n1", "--recipe", TOY, "--set=schedule.use=half")


def test_the_check_calls_a_tracker_only_if_it_is_the_plugins_own(cli, install):
    code = HALF.replace("def schedule", "def track").replace("return 0.5", "raise OSError('down')")
    install("acme", "[rcp.track]\nremote = acme:Half\n", code)
    chosen = ("-n1", "--set=track.use=remote")
    assert (
        "OSError: down" in cli("plugins", "check", "acme", "--recipe", TOY, *chosen, status=1).out
    )
    cli("plugins", "check", TOY, *chosen)


def test_the_check_advises_on_docstrings_and_refuses_types_that_no_recipe_can_set(cli, install):
    chosen = ("plugins", "check", "acme", "-n1", "--recipe", TOY, "--set=schedule.use=half")
    field = '"""Half the peak."""\n        floor: {}'
    code = HALF.replace('"""Half the peak."""', field.format("float = 0.0"))
    package = install("acme", "[rcp.schedule]\nhalf = acme:Half\n", code)
    assert "no docstring describes `floor`" in cli(*chosen).out
    code = code.replace("float = 0.0", "tuple[bytes, ...] = ()")
    (package / "__init__.py").write_text(textwrap.dedent(code))
    del sys.modules["acme"]
    assert "no recipe can set `floor`, whose type has bytes" in cli(*chosen, status=1).out


@pytest.mark.parametrize("kind", KINDS)
def test_a_scaffold_declares_its_kind_and_has_a_valid_recipe(cli, install, tmp_path, kind):
    cli("plugins", "new", "rcp-my-idea", "--kind", kind)
    folder = tmp_path / "rcp-my-idea"
    groups = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["entry-points"]
    points = "".join(f"[{g}]\n{k} = {v}\n" for g in groups for k, v in groups[g].items())
    package = install("rcp_my_idea", points)
    shutil.copytree(folder / "src/rcp_my_idea", package, dirs_exist_ok=True)
    found = json.loads(cli("plugins", "list", "--json").out)
    assert (kind, "my_idea", None) in {(row["kind"], row["name"], row["error"]) for row in found}
    cli("check", "my_idea")


@pytest.mark.parametrize(
    ("name", "kind", "error"),
    [
        ("../up", "loss", "cannot name a plugin"),
        ("3d", "loss", "cannot name a plugin"),
        ("", "loss", "cannot name a plugin"),
        ("adam", "optimizer", "rcp-base-torch already has"),
        ("run", "command", "its own use for the name"),
        ("core", "loss", "already a distribution named rcp-core"),
        ("torch", "loss", "already a Python package named rcp_torch"),
    ],
)
def test_a_scaffold_is_refused_a_name_that_would_not_work(cli, tmp_path, name, kind, error):
    assert error in cli("plugins", "new", name, "--kind", kind, status=2).err
    assert not list(tmp_path.iterdir())


def test_a_scaffold_overwrites_nothing(cli, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert "already exists" in cli("plugins", "new", "x", "--kind=loss", "--out=.", status=2).err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_every_kind_has_a_scaffold_and_every_hook_is_documented_with_its_arguments():
    assert list(_plugins.KINDS) == KINDS
    page = (ROOT / "docs/plugins.md").read_text(encoding="utf-8")
    for kind, spec in SPECS.items():
        assert f"`{kind}`" in page
        for hook in hook_names(kind):
            arguments = list(inspect.signature(getattr(spec, hook)).parameters)[1:]
            assert f"`{hook}({', '.join(arguments)})`" in page
