"""A user's DeepSpeed JSON and hostfile are checked before DeepSpeed sees them."""

import json
from types import SimpleNamespace

import pytest

import rcp
from ranks import STACK
from rcp_deepspeed.config import UserConfig
from tools import need_package

DRY_RUN = ("run", STACK, "--launcher", "deepspeed", "--dry-run", "--set=launch.hostfile=hosts")
# As the Hugging Face Trainer's users write it.
TRAINER_STYLE = {
    "fp16": {"enabled": "auto", "loss_scale_window": 1000},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.999]}},
    "zero_optimization": {"stage": 3, "overlap_comm": True, "reduce_bucket_size": "auto"},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 1.0,
    "train_batch_size": "auto",
}


def settle(tmp_path, values, stage=None):
    import torch

    path = tmp_path / "zero.json"
    path.write_text(values if isinstance(values, str) else json.dumps(values))
    config = UserConfig.read(str(path))
    config.check_optimizer(torch.optim.AdamW([torch.ones(1)], 1e-3, weight_decay=0.1))
    return config.for_training(SimpleNamespace(precision="bf16", max_grad_norm=1), stage, print)


def test_a_file_that_agrees_with_the_recipe_tunes_zero(tmp_path):
    settings = settle(tmp_path, TRAINER_STYLE)
    assert settings["zero_optimization"].items() >= {"stage": 3, "overlap_comm": True}.items()
    assert not settings.keys() & {"optimizer", "fp16", "bf16", "train_batch_size"}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"train_batch_size": 64}, r"\[data\] table sets the batch"),
        ({"gradient_accumulation_steps": 4}, "gradient_accumulation_steps"),
        ({"scheduler": {"type": "WarmupLR"}}, r"\[schedule\] table"),
        ({"gradient_clipping": 0.5}, "0.5, but train.max_grad_norm is 1"),
        ({"fp16": {"enabled": True}}, 'true, but train.precision is "bf16"'),
        ({"bf16": {"enabled": False}}, 'false, but train.precision is "bf16"'),
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, "optimizer.type"),
        ({"optimizer": {"params": {"lr": 0.1}}}, "0.1, but optimizer.lr is 0.001"),
        ({"zero_optimization": {"stage": 3}}, "3, but engine.zero_stage is 2"),
        ({"zero_optimization": {"stage": 0}}, "Choose 1, 2 or 3"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "does not support"),
        ({"zero_allow_untested_optimizer": False}, "false, but under rcp it is true"),
        ({"zero_force_ds_cpu_optimizer": True}, "true, but under rcp it is false"),
        ({"communication_data_type": "bf16"}, 'but under rcp it is "fp32"'),
        ({"zero_optimisation": {}}, "Did you mean 'zero_optimization'"),
        ({"zero_optimization": 3}, "not an object"),
        ('{"bf16": {}, "bf16": {}}', "bf16 is set twice"),
        ('{"bf16":\n}', "line 2"),
        ("[]", "JSON object"),
    ],
)
def test_a_contradiction_is_an_error(tmp_path, values, complaint):
    with pytest.raises(rcp.InputError, match=complaint):
        settle(tmp_path, values, stage=2)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"launch.hostfile": "none", "launch.port": 1234}, "launch.port: needs a hostfile"),
        ({"launch.hostfile": "none", "launch.ssh_port": 22}, "does not use ssh"),
        ({"launch.node_rank": 0, "launch.ssh_port": 22}, "does not use ssh"),
    ],
)
def test_a_port_that_would_have_no_effect_is_refused(cli, tmp_path, settings, complaint):
    need_package("deepspeed")
    (tmp_path / "hosts").write_text("node01 slots=1\nnode02 slots=1\n")
    assert complaint in cli(*DRY_RUN, set=settings, status=2).err


def test_a_hostfile_sets_the_processes_and_ssh_gets_the_variables(cli, tmp_path, monkeypatch):
    need_package("deepspeed")
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setenv("RCP_CACHE", "/scratch/my $cache")
    (tmp_path / "hosts").write_text("# ours\nnode01 slots=4\r\n\nnode02 slots=4\n")
    line = cli(*DRY_RUN).out
    assert "--master_addr=node01 " in line
    assert "--variable=_RCP_PROCESSES=8 " in line
    assert "--variable=RCP_CACHE=/scratch/my+20+24cache " in line
    assert "--variable=_RCP_PROCESSES=4 " in cli(*DRY_RUN, "-n", 2).out


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "No such file"),
        ("# none", "names no node"),
        ("a slots=1\nb", "hosts:2 cannot be read"),
        ("a slots=1\na slots=1", "hosts:2 repeats a node"),
        ("a slots=2\nb slots=3", "Pass -n 2"),
    ],
)
def test_a_wrong_hostfile_is_refused(cli, tmp_path, text, complaint):
    need_package("deepspeed")
    if text:
        (tmp_path / "hosts").write_text(text)
    assert complaint in cli(*DRY_RUN, "--set=launch.node_rank=0", status=2).err
