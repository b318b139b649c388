"""accelerate's config file reaches the launch and the recipe, or is refused."""

import pytest

import rcp
from harness import result
from ranks import STACK, assert_same_run
from rcp_accelerate import Accelerate
from tools import need_package

# As `accelerate config` writes it.
USUAL = """\
compute_environment: LOCAL_MACHINE
debug: false
distributed_type: {}
downcast_bf16: 'no'
gpu_ids: all
machine_rank: 0
main_training_function: main
mixed_precision: {}
num_machines: 1
num_processes: 2
rdzv_backend: static
same_network: true
tpu_env: []
tpu_use_cluster: false
tpu_use_sudo: false
use_cpu: false
"""
PLAIN = USUAL.format("MULTI_GPU", "'no'")
FSDP = USUAL.format("FSDP", "no") + "fsdp_config:\n  fsdp_version: 2\n"
ZERO = USUAL.format("DEEPSPEED", "'no'") + "deepspeed_config:\n  zero_stage: 3\n"
RUN = ("run", STACK, "--launcher", "accelerate", "--out", "run")


@pytest.fixture
def config(tmp_path, monkeypatch):
    """The file that accelerate uses when none is named."""
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    (tmp_path / "accelerate").mkdir()
    return tmp_path / "accelerate" / "default_config.yaml"


@pytest.mark.parametrize(
    ("text", "implied"),
    [
        (USUAL.format("MULTI_CPU", "bf16"), {"train.precision": "bf16", "engine.device": "cpu"}),
        (ZERO, {"engine.use": "deepspeed", "engine.zero_stage": 3}),
        (PLAIN + "dynamo_config:\n  dynamo_backend: INDUCTOR", {"engine.compile": True}),
        (
            FSDP + "  fsdp_reshard_after_forward: false\n  fsdp_activation_checkpointing: true",
            {
                "engine.use": "fsdp",
                "engine.reshard_after_forward": False,
                "engine.activation_checkpointing": True,
            },
        ),
    ],
)
def test_the_file_is_put_in_the_recipes_terms(config, text, implied):
    config.write_text(text)
    assert Accelerate().implied_settings() == {"train.precision": "fp32", **implied}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "sets no distributed_type"),
        ("a: [", "line 1"),
        (PLAIN + "num_proceses: 3", "Did you mean 'num_processes'"),
        (USUAL.format("XLA", "no"), "distributed_type is XLA"),
        (USUAL.format("MULTI_GPU", "fp8"), "mixed_precision is fp8"),
        (FSDP + "  fsdp_sharding_strategy: HYBRID_SHARD", "HYBRID_SHARD"),
        (ZERO + "  gradient_accumulation_steps: 4", "gradient_accumulation_steps"),
        (ZERO + "  gradient_clipping: 1.0", "clipping into the recipe"),
    ],
)
def test_what_cannot_be_honoured_is_refused(config, text, complaint):
    config.write_text(text)
    with pytest.raises(rcp.InputError, match=complaint):
        Accelerate().implied_settings()


def test_the_file_sets_the_processes_unless_the_command_does(cli, config):
    need_package("accelerate")
    config.write_text(PLAIN)
    assert "--multi_gpu --num_processes=2 " in cli(*RUN, "--dry-run").out
    assert "--num_processes=3 " in cli(*RUN, "--dry-run", "-n", 3).out
    nodes = {"launch.nodes": 2, "launch.node_rank": 1, "launch.address": "node01:1234"}
    line = cli(*RUN, "--dry-run", set=nodes).out
    assert "--num_processes=4 --num_machines=2 --machine_rank=1 " in line
    assert "--main_process_ip=node01 --main_process_port=1234 " in line


def test_a_contradiction_is_an_error(cli, config):
    config.write_text(USUAL.format("MULTI_GPU", "fp16"))
    assert 'train.precision = "fp16", but the recipe has "fp32"' in cli(*RUN, status=2).err
    config.write_text(FSDP)
    assert 'engine.use = "fsdp", but' in cli(*RUN, set={"engine.use": "ddp"}, status=2).err


@pytest.mark.exhaustive
@pytest.mark.parametrize(("text", "processes"), [(FSDP, 2), (ZERO, 1)], ids=["fsdp", "zero"])
def test_a_run_follows_the_file(cli, config, tmp_path, text, processes):
    need_package("accelerate")
    need_package("deepspeed")
    config.write_text(text.replace("num_processes: 2", f"num_processes: {processes}"))
    cli.process(*RUN, set={"train.max_steps": 4, "train.precision": "auto"})
    cli("run", STACK, "--out", "one", set={"train.max_steps": 4})
    assert_same_run("run", "one")
    assert result("run")["choices"]["processes"] == processes
    engine = rcp.read_recipe("run/recipe.toml").settings["engine"]["use"]
    assert engine == ("fsdp" if text is FSDP else "deepspeed")
