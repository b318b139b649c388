"""The engine and the number of processes change nothing but rounding."""

import json
import shutil
from itertools import permutations

import pytest

from harness import ROOT, checkpoints, result, rows, tensors
from ranks import ENGINES, STACK, assert_same_run, command, run_together
from tools import need_package

RECIPES = {path.parts[-3]: path for path in sorted(ROOT.glob("plugins/recipe-*/tests/tiny.toml"))}
SHORT = {"train.max_steps": 6}
AUTO = {**SHORT, "train.micro_batch_tokens": "auto"}
SCORED = {"evaluate.use": f"{STACK.with_suffix('.py')}:Alone"}
TWO_STAGES = """
extends = {}
train = {{ max_steps = 3, keep_checkpoints = 2, save_every = 1, final_weights = "average" }}
stages = [{{ name = "one" }}, {{ name = "two" }}]
"""


def scenarios(tmp_path):
    """By name: the recipe, the settings of every run, and the further ones of two processes."""
    staged = tmp_path / "staged.toml"
    staged.write_text(TWO_STAGES.format(json.dumps(str(STACK))))
    short_of_memory = {"loss.fault": "memory", "loss.points": 45, "loss.rank": 0}
    late = {**short_of_memory, "loss.fault": "memory_backward", "train.save_every": 2}
    return {
        "long": (STACK, {"train.eval_every": 20}, {}),
        "idle": (STACK, {**SHORT, "data.batch_size": 1, "data.valid_examples": 1}, {}),
        "staged": (staged, SCORED, {"engine.activation_checkpointing": True}),
        "memory": (STACK, AUTO, short_of_memory),
        "late_memory": (STACK, {**AUTO, **SCORED}, {**late, "loss.once_saved": "{out}"}),
    }


def check_engines(cli, tmp_path, engines, processes):
    """Returns what each run sent, by engine and scenario."""
    cases, commands = scenarios(tmp_path), {}
    for name, (recipe, settings, further) in cases.items():
        cli("run", recipe, "--out", name, set=settings)
        for engine, chosen in engines.items():
            out = f"{engine}-{name}"
            own = {k: out if v == "{out}" else v for k, v in further.items()}
            commands[engine, name] = command(recipe, out, set={**settings, **own, **chosen})
    for engine, chosen in engines.items():
        spoilt = {**SHORT, **chosen, "loss.fault": "nan", "optimizer.lr": 0.5}
        commands[engine, "nan"] = command(STACK, f"{engine}-nan", set=spoilt)
        dropout = {**SHORT, **chosen, "model.dropout": 0.2}
        commands[engine, "unbroken"] = command(STACK, f"{engine}-unbroken", set=dropout)
        commands[engine, "stop"] = command(
            STACK, f"{engine}-resumed", "--stop-after=3", set=dropout
        )
        commands[engine, "resumed"] = command(STACK, f"{engine}-resumed", set=dropout)
    cli("run", STACK, "--out", "untrained", set={**SHORT, "optimizer.lr": 0})
    sent = run_together(processes, list(commands.values()))

    for engine in engines:
        for name in cases:
            assert_same_run(f"{engine}-{name}", name)
        for name in ("memory", "late_memory"):
            assert "Out of memory" in (tmp_path / f"{engine}-{name}" / "run.log").read_text()
        assert result(f"{engine}-memory")["choices"]["micro_batch_tokens"] < 100
        assert result(f"{engine}-nan")["skipped_steps"] == 6
        assert tensors(f"{engine}-nan") == tensors("untrained")
        for stem in ("model", "optimizer", "ema"):
            assert tensors(f"{engine}-resumed", stem) == tensors(f"{engine}-unbroken", stem)
            assert tensors(f"{engine}-long", stem).keys() == tensors("long", stem).keys()
        files = {file.name for file in checkpoints(f"{engine}-long")[-1].iterdir()}
        assert ("model.safetensors.index.json" in files) == (engine != "ddp")
        assert ("model.safetensors" in files) == (engine == "ddp")
        scored = json.loads(cli("eval", f"{engine}-long", "--json").out)["metrics"]["valid"]
        assert scored == pytest.approx(result("long")["metrics"]["valid"], abs=1e-4)
    return dict(zip(commands, sent, strict=True))


@pytest.mark.slow
def test_ddp_and_fsdp_equal_one_process(cli, tmp_path):
    thrifty = {"engine.reduce_every": "micro_batch", "engine.reshard_after_forward": False}
    engines = {"ddp": {}, "fsdp": ENGINES["fsdp"], "thrifty": {**ENGINES["fsdp"], **thrifty}}
    sent = check_engines(cli, tmp_path, engines, 2)
    # Once an update, of several micro-batches: one bucket, after two empty passes at the start.
    assert sent["ddp", "long"]["all_reduce"] == 2 + 50
    # Two of the blocks share a weight, and so go with the outer weights.
    assert sent["fsdp", "long"]["reduce_scatter"] == 3 * 50
    assert sent["thrifty", "long"]["reduce_scatter"] > 3 * 50


@pytest.mark.slow
def test_zero_equals_one_process(cli, tmp_path):
    need_package("deepspeed")
    config = tmp_path / "zero.json"
    # By default, weights as small as these would never be freed.
    thrifty = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    zero = {"stage": 3, "sub_group_size": 100, "offload_optimizer": {"device": "cpu"}, **thrifty}
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": 0.1}}
    config.write_text(json.dumps({"zero_optimization": zero, "optimizer": optimizer}))
    engines = {name: chosen for name, chosen in ENGINES.items() if name.startswith("zero")}
    engines["json"] = {"engine.use": "deepspeed", "engine.config": config}
    check_engines(cli, tmp_path, engines, 2)


@pytest.mark.exhaustive
def test_three_processes_equal_one(cli, tmp_path):
    need_package("deepspeed")
    check_engines(cli, tmp_path, ENGINES, 3)


def tiny(recipe, out, settings):
    return command(RECIPES[recipe], out, "--profile=demo", set=settings)


def check_recipes(cli, engines, settings, further_commands=()):
    commands = []
    for recipe in RECIPES:
        cli(*tiny(recipe, recipe, settings))
        commands += [tiny(recipe, f"{recipe}-{e}", {**settings, **ENGINES[e]}) for e in engines]
    run_together(2, [*further_commands, *commands])
    for recipe in RECIPES:
        for engine in engines:
            assert_same_run(f"{recipe}-{engine}", recipe)


@pytest.mark.slow
def test_every_recipe_trains_and_a_checkpoint_passes_through_every_engine(cli):
    need_package("deepspeed")
    settings = {"train.max_steps": 14}
    cli("run", STACK, "--out", "unbroken", set=settings)
    cli("run", STACK, "--out", "relay", "--stop-after=2", set=settings)
    relay = [
        command(STACK, "relay", f"--stop-after={4 + 2 * leg}", set={**settings, **ENGINES[engine]})
        for leg, engine in enumerate(("zero1", "fsdp", "zero3", "ddp", "zero2"))
    ]
    check_recipes(cli, ("ddp", "fsdp", "zero3"), {}, relay)
    assert result("relay")["steps"] == 12
    cli("run", STACK, "--out", "relay", set=settings)
    assert_same_run("relay", "unbroken")


@pytest.mark.exhaustive
def test_every_recipe_equals_one_process_for_fifty_updates(cli):
    need_package("deepspeed")
    check_recipes(cli, ENGINES, {"train.max_steps": 50, "train.max_epochs": "none"})
    assert all(len(rows(recipe)) >= 50 for recipe in RECIPES)


@pytest.mark.exhaustive
def test_any_layout_resumes_any_other(cli):
    need_package("deepspeed")
    cli("run", STACK, "--out", "unbroken", set=SHORT)

    def run_all(runs, *options):
        for processes in (1, 2, 3):
            chosen = [(out, engine) for out, (engine, count) in runs.items() if count == processes]
            commands = [command(STACK, o, *options, set={**SHORT, **ENGINES[e]}) for o, e in chosen]
            run_together(processes, commands)

    layouts = [(engine, processes) for engine in ENGINES for processes in (1, 2, 3)]
    run_all({f"{e}x{n}": (e, n) for e, n in layouts}, "--stop-after=3")
    resumed = {}
    for first, second in permutations(layouts, 2):
        out = "-".join(f"{e}x{n}" for e, n in (first, second))
        shutil.copytree(out.partition("-")[0], out)
        resumed[out] = second
    run_all(resumed)
    for out in resumed:
        assert_same_run(out, "unbroken")
