"""Reading recipes: the order of layers, strict keys, and errors that name the place."""

import tomllib
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

import rcp
from harness import TOY
from rcp._recipe.changes import differences, flatten
from rcp._recipe.source import Source
from rcp._units import Interval

EXTENDS = f"extends = '{TOY}'\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resolve(text, *overrides, profile=None, name="mine.toml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Source(name, overrides).resolve(profile)


def refusal(text, *overrides, **named):
    with pytest.raises(rcp.InputError) as caught:
        resolve(text, *overrides, **named)
    return str(caught.value)


def test_later_layers_win():
    layers = [
        "",
        "[optimizer]\nlr = 1\n",
        "[profiles.p.optimizer]\nlr = 2\n",
        "[[stages]]\noptimizer.lr = 3\n",
    ]
    for count, lr in enumerate([0.02, 1, 2, 3], 1):
        text = EXTENDS + "[profiles.p.train]\n" + "".join(layers[:count])
        assert resolve(text, profile="p").stages[0]["optimizer"].settings.lr == lr
        assert resolve(text, "optimizer.lr=4", profile="p").stages[0]["optimizer"].settings.lr == 4


def test_tables_merge_lists_replace_and_a_new_use_starts_afresh():
    resolve(EXTENDS + "optimizer = { no_decay = ['a', 'b'], eps = 0.5 }", name="base.toml")
    merged = resolve("extends = 'base.toml'\noptimizer.no_decay = ['c']").stages[0]["optimizer"]
    assert (merged.settings.no_decay, merged.settings.eps) == (("c",), 0.5)
    fresh = resolve("extends = 'base.toml'\noptimizer = { use = 'adamw', lr = 1 }")
    assert fresh.stages[0]["optimizer"].settings.no_decay == ()


def test_set_can_aim_at_one_stage():
    text = EXTENDS + "[[stages]]\nname = 'a'\n[[stages]]\nname = 'b'\n"
    recipe = resolve(text, "train.max_steps=5", "stages.b.train.max_steps=7")
    assert [stage.train.max_steps for stage in recipe.stages] == [5, 7]
    assert "no stage 'c'" in refusal(text, "stages.c.train.max_steps=7")


def test_relative_paths_start_at_the_file_that_holds_them():
    resolve(EXTENDS + "train.init_from = 'weights'", name="other/base.toml")
    inherited = resolve("extends = 'other/base.toml'")
    assert inherited.stages[0].train.init_from == str(Path("other/weights").absolute())
    overridden = resolve("extends = 'other/base.toml'", "train.init_from=here")
    assert overridden.stages[0].train.init_from == str(Path("here").absolute())


def test_a_profile_lies_on_the_one_that_it_extends_in_every_file():
    small = "profiles.small.optimizer = {lr = 2, eps = 2}\n"
    resolve(EXTENDS + small + "profiles.p = {extends = 'small', optimizer.lr = 3}", name="old.toml")
    for mine, expected in [("", (3, 2)), ("profiles.small.optimizer.eps = 5", (3, 5))]:
        (stage,) = resolve(f"extends = 'old.toml'\n{mine}", profile="p").stages
        assert (stage["optimizer"].settings.lr, stage["optimizer"].settings.eps) == expected


@pytest.mark.parametrize("parent", ["p", "absent", "circular"])
def test_a_profile_extends_only_another_that_exists(parent):
    profiles = f"profiles.circular.extends = 'p'\nprofiles.p.extends = '{parent}'"
    assert "cannot extend" in refusal(EXTENDS + profiles, profile="p")


def test_a_file_wins_over_the_profiles_and_stages_that_it_inherits():
    inherited = "profiles.p.optimizer = {lr = 2, eps = 2}\n[[stages]]\noptimizer.lr = 3\n[[stages]]"
    resolve(EXTENDS + inherited, name="old.toml")
    resolve("extends = 'old.toml'\noptimizer.lr = 4", name="middle.toml")
    stages = resolve("extends = 'middle.toml'", profile="p").stages
    optimizers = [stage["optimizer"].settings for stage in stages]
    assert [(optimizer.lr, optimizer.eps) for optimizer in optimizers] == [(4, 2)] * 2


@pytest.mark.parametrize("table", ["optimizer", "profiles.p.optimizer"])
def test_a_new_use_drops_the_keys_of_every_inherited_layer(table):
    inherited = "profiles.p.optimizer.eps = 2\n[[stages]]\noptimizer.betas = [0.5, 0.5]"
    resolve(EXTENDS + inherited, name="old.toml")
    recipe = resolve(f"extends = 'old.toml'\n{table} = {{ use = 'sgd', lr = 1 }}", profile="p")
    assert recipe.stages[0]["optimizer"].use == "sgd"


@pytest.mark.parametrize(
    ("key", "value", "final_weights", "expected"),
    [
        ("optimizer.lr", 1, "last", ("weights", None)),
        ("train.precision", "fp32", "last", ("weights", None)),
        ("train.max_steps", 7, "last", ("weights", "limit")),
        ("data.test", "other", "last", ("scores", "location")),
        ("generate.beam_size", 7, "last", ("scores", None)),
        ("generate.batch_tokens", 7, "last", ("nothing", None)),
        ("kernels.use", "plain", "last", ("nothing", None)),
        ("train.save_every", 7, "average", ("scores", "selection")),
        ("train.save_every", 7, "best", ("nothing", "selection")),
        ("train.eval_every", 7, "best", ("scores", "selection")),
        ("train.eval_every", 7, "last", ("nothing", "selection")),
    ],
)
def test_what_a_setting_affects(key, value, final_weights, expected):
    both = {"train.final_weights": final_weights}
    old, new = (rcp.read_recipe("wmt_big", set=side).flat for side in (both, {**both, key: value}))
    assert {(change.affects, change.role) for change in differences(old, new)} == {expected}


def test_settings_are_read_without_their_plugin():
    Path("mine.toml").write_text(EXTENDS + "loss = { use = 'absent', power = 2 }")
    assert flatten(Source("mine.toml", lenient=True).resolve())["loss.power"] == rcp.Setting(
        2, "weights"
    )


@pytest.mark.parametrize(
    ("text", "overrides", "place"),
    [
        ("[schedule]\n\nwarmup_stpes = 3", (), "mine.toml:4"),
        ("", ("schedule.warmup_stpes=3",), "--set schedule.warmup_stpes=3"),
        ("[[stages]]\n[[stages]]\n[stages.schedule]\nwarmup_stpes = 3", (), "mine.toml:5"),
    ],
)
def test_a_misspelt_key_is_placed_and_corrected(text, overrides, place):
    message = refusal(EXTENDS + text, *overrides)
    assert message.startswith(f"{place}: unknown key schedule.warmup_stpes")
    assert "Did you mean 'warmup_steps'?" in message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[trian]", "Did you mean 'train'?"),
        ("model.hiden_size = 3", "Did you mean 'hidden_size'?"),
        ("optimizer.use = 'adma'", "Did you mean 'adam'?"),
        ("train.max_steps = 1.5", "mine.toml:2: train.max_steps cannot be 1.5"),
        ("train.max_steps = true", "cannot be true"),
        ("train.max_steps = '2ep'", "a number of updates"),
        ("train.max_steps = 0", "out of range"),
        ("train.log_every = '5m'", "15min"),
        ("train.precision = 'fp8'", '"bf16"'),
        ("train.best = 'bleu'", "max valid.bleu"),
        ("optimizer.lr = nan", "cannot be NaN"),
        ("optimizer.betas = [0.9]", "a list of 2"),
        ("schema = 2", "Upgrade rcp"),
        ("requires = ['rcp-recipe-absent']", "needs rcp-recipe-absent"),
        ("without_gpu = 'tiny'", "no profile 'tiny'"),
        ("loss.use = './absent.py:Loss'", "cannot read"),
        ("[[stages]]\n[[stages]]\ntrain.precision = 'bf16'", "holds for the whole run"),
        ("seed = ", "line 2"),
    ],
)
def test_wrong_recipes_are_explained(text, words):
    assert words in refusal(f"{EXTENDS}{text}\n")


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("max_steps", "1e5", 100_000),
        ("max_steps", '"10k"', 10_000),
        ("max_steps", '"1.1k"', 1100),
        ("max_steps", '"1000ba"', 1000),
        ("max_epochs", '"2ep"', 2),
        ("budget_seconds", '"24h"', 86_400),
        ("save_every", '"15min"', Interval(900, "seconds")),
        ("save_every", '"0.5ep"', Interval(0.5, "epochs")),
        ("save_every", '"1000ba"', Interval(1000)),
    ],
)
def test_amounts_as_people_write_them(key, written, meant):
    in_file = resolve(f"{EXTENDS}train.{key} = {written}")
    on_the_line = resolve(EXTENDS, f"train.{key}={written.strip(chr(34))}")
    assert getattr(in_file.stages[0].train, key) == meant
    assert getattr(on_the_line.stages[0].train, key) == meant


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(encoding):
    text = EXTENDS + "description = 'Größe'\n"
    assert not changes(resolve(text), saved := resolve(text.replace("\n", "\r\n").encode(encoding)))
    assert saved.description == "Größe"


def test_limits_give_a_quick_refusal():
    assert "over 1 MiB" in refusal(EXTENDS + "#" * (1 << 20))
    assert "circle: mine.toml -> mine.toml" in refusal("extends = 'mine.toml'")
    assert "mine.toml" in refusal(EXTENDS + "a = " + "[" * 5000)
    for depth in range(20):
        Path(f"{depth}.toml").write_text(f"extends = '{depth + 1}.toml'")
    assert "over 16 deep" in refusal("extends = '0.toml'")


SCALARS = st.one_of(
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.integers(0, 9),
    st.floats(),
    st.dates(),
    st.text(max_size=6),
    st.sampled_from(["none", "auto", "1ep", "2h", "10k", "adamw", "valid.loss < 1", "a.py:B"]),
)
NAMES = st.sampled_from(
    [
        "use",
        "name",
        "train",
        "optimizer",
        "schedule",
        "profiles",
        "stages",
        "seed",
        "extends",
        "requires",
        "without_gpu",
        "lr",
        "betas",
        "max_steps",
        "eval_every",
        "until",
        "every",
        "stop_when",
        "init_from",
        "micro_batch_tokens",
        "paper",
    ]
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2)
)


@given(st.dictionaries(NAMES, VALUES, max_size=2), st.lists(st.tuples(NAMES, NAMES, SCALARS)))
def test_any_toml_gives_a_recipe_or_a_clean_error(tmp_path_factory, document, assignments):
    file = tmp_path_factory.getbasetemp() / "any.toml"
    file.write_text(tomli_w.dumps({"extends": str(TOY), **document}))
    try:
        recipe = Source(file, [f"{a}.{b}={value}" for a, b, value in assignments[:1]]).resolve()
    except rcp.InputError as error:
        message = str(error)
    else:
        message = "any.toml" if recipe.stages else "no stages"
    assert "any.toml" in message or "--set" in message


INTERVALS = st.integers(0, 10**6) | st.sampled_from(["1ep", "0.1ep", "90s", "15min", "1.5h"])
TABLES = st.fixed_dictionaries(
    {},
    optional={
        "train": st.fixed_dictionaries(
            {},
            optional={"save_every": INTERVALS, "max_epochs": st.floats(0.1, 9) | st.just("none")},
        ),
        "optimizer": st.fixed_dictionaries(
            {"lr": st.floats(0, 1)}, optional={"use": st.sampled_from(["adam", "sgd"])}
        ),
    },
)


@given(TABLES, st.lists(TABLES, max_size=3))
def test_a_resolved_recipe_resolves_to_itself(tmp_path_factory, base, stages):
    file = tmp_path_factory.getbasetemp() / "round.toml"
    file.write_text(tomli_w.dumps({"extends": str(TOY), **base, "stages": stages}))
    recipe = Source(file).resolve()
    file.write_text(tomli_w.dumps(recipe.document()))
    assert not changes(recipe, Source(file).resolve())
    assert Source(file).resolve().document() == tomllib.loads(file.read_text())


def changes(old, new):
    return differences(flatten(old), flatten(new))
