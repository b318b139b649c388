import json
import subprocess
from pathlib import Path

import pytest
from workbench_runs import GATED, TOY, toy

import rcp
from harness import assert_same_run, result, wait_until
from rcp_workbench.sweep.slurm import sbatch_options
from slurm_cluster import slurm_cluster

CHAIN = f"""recipe = {json.dumps(str(TOY))}
set.train.max_steps = 4
[cases.first]
grid.optimizer.lr = [0.002, 0.05]
set.schedule.use = {json.dumps(GATED["schedule.use"])}
[cases.second]
start_from = {{ case = "first", optimizer.lr = 0.05 }}
"""


def test_the_launchers_settings_become_one_task_that_holds_all_the_processes():
    launch = {
        "use": "slurm",
        "partition": "gpu",
        "gpus": 4,
        "gpu_type": "a100",
        "cpus_per_task": 8,
        "time": "90min",
        "requeue": False,
        "directives": ["-C ib", '--comment="a b"', "--hold"],
    }
    table = rcp.read_recipe(TOY, set={"launch": launch}).settings["launch"]
    assert set(sbatch_options(table, 4)) == {
        *("--nodes=1", "--ntasks=1", "--partition=gpu", "--gres=gpu:a100:4", "--cpus-per-task=32"),
        *("--time=90", "--signal=B:USR1@300", "--open-mode=append", "--no-requeue"),
        *("-C", "ib", "--comment=a b", "--hold"),
    }


@pytest.mark.slow
def test_an_array_requeues_waits_for_origins_and_holds_only_unfinished_trials(cli, monkeypatch):
    Path("chain.toml").write_text(CHAIN)
    out = Path("my sweep")
    toy(out / "first/lr=0.002,seed=1", {**GATED, "optimizer.lr": 0.002})
    Path("gate-shut").touch()
    command = ["sweep", "chain.toml", "--out", out, "--slurm"]
    with slurm_cluster() as environment:
        monkeypatch.setenv("SLURM_CONF", environment["SLURM_CONF"])
        assert "sbatch refused" in cli(*command, set={"launch.partition": "absent"}, status=2).err
        sweep = cli.start(*command, set={"launch.wait": True, "launch.setup": ["touch was-set-up"]})
        try:
            wait_until(
                lambda: Path("gate-reached").exists() and (out / "slurm/jobs").exists(), sweep
            )
            assert "still queued or running" in cli(*command, status=2).err
            first = (out / "slurm/jobs").read_text().split()[0]
            # What SLURM sends near the time limit.
            subprocess.run(["scancel", "--batch", "--signal=USR1", f"{first}_0"], check=True)
            stdout, stderr = sweep.communicate(timeout=600)
        finally:
            sweep.kill()
        assert sweep.returncode == 0, stderr
        assert stderr.count("Submitted 1 trial(s)") == 2
        assert "valid.loss" in stdout
        assert "Submitted" not in cli(*command).err
    assert Path("was-set-up").exists()
    assert "Resuming" in (out / "first/lr=0.05,seed=1/run.log").read_text()
    toy("unbroken", {**GATED, "optimizer.lr": 0.05})
    assert_same_run(out / "first/lr=0.05,seed=1", "unbroken")
    assert (
        result(out / "second/seed=1")["metrics"]
        == (toy("second", {"train.init_from": "unbroken"}).result["metrics"])
    )
