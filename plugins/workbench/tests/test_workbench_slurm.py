import json
import subprocess
from pathlib import Path

import pytest
from workbench_runs import GATED, TOY, toy

from harness import assert_same_run, result, wait_until
from rcp_workbench.sweep import record
from slurm_cluster import slurm_cluster

CHAIN = f"""recipe = {json.dumps(str(TOY))}
set.train.max_steps = 4
[cases.first]
grid.optimizer.lr = [0.002, 0.05]
set.schedule.use = {json.dumps(GATED["schedule.use"])}
[cases.second]
start_from = {{ case = "first", optimizer.lr = 0.05 }}
"""


def test_an_element_of_the_array_is_a_job_of_the_launcher(cli, monkeypatch):
    calls = []

    def call(*command, cwd):
        calls.append(command)
        return "7\n"

    monkeypatch.setattr("rcp_slurm.queue.call", call)
    launch = {
        "partition": "gpu",
        "gpus": 4,
        "gpu_type": "a100",
        "cpus_per_task": 8,
        "time": "90min",
        "requeue": False,
        "directives": ["-C ib", '--comment="a b"', "--hold"],
    }
    command = ["sweep", TOY, "--seeds=1,2", "--launcher=slurm", "--out=out", "--accept-changes"]
    settings = {f"launch.{key}": value for key, value in launch.items()}
    assert "-n 5 needs as many GPUs" in cli(*command, "-n5", set=settings, status=2).err
    assert not Path("out").exists()
    cli(*command, set=settings)
    assert set(calls[0]) >= {
        *("--nodes=1", "--ntasks-per-node=4", "--partition=gpu", "--gres=gpu:a100:4"),
        *("--cpus-per-task=8", "--time=1:30:00", "--signal=B:USR1@300", "--no-requeue"),
        *("-Cib", "--comment=a b", "--hold", "--array=0-1"),
    }
    script = Path("out/slurm", calls[0][-1]).read_text()
    assert "-n4 --accept-changes" in script
    assert "unset ${!SLURM_PTY_@} ${!SLURM_STEP_@}" in script
    assert json.loads(Path("out/sweep.json").read_text()) == {"rcp_format": 1, "jobs": ["7"]}


def test_the_papers_size_is_not_submitted_without_gpus(cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    err = cli("sweep", "wmt_big", "--seeds=1,2", "--launcher=slurm", status=2).err
    assert "the job asks for no GPU" in err


@pytest.mark.slow
def test_an_array_requeues_waits_for_origins_and_holds_only_unfinished_trials(cli, monkeypatch):
    Path("chain.toml").write_text(CHAIN)
    out = Path("my\\ 5% sweep")
    record.write(out)
    toy(out / "first/lr=0.002,seed=1", {**GATED, "optimizer.lr": 0.002})
    Path("gate-shut").touch()
    command = ["sweep", "chain.toml", "--out", out, "--launcher=slurm"]
    with slurm_cluster() as environment:
        monkeypatch.setenv("SLURM_CONF", environment["SLURM_CONF"])
        assert "sbatch failed" in cli(*command, set={"launch.partition": "absent"}, status=2).err
        sweep = cli.start(*command, set={"launch.wait": True, "launch.setup": ["touch was-set-up"]})
        try:
            wait_until(lambda: Path("gate-reached").exists() and record.read(out)["jobs"], sweep)
            assert "still queued or running" in cli(*command, status=2).err
            first = record.read(out)["jobs"][0]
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
    assert "Resuming" in (out / f"slurm/{first}_0.log").read_text()
    assert "Resuming" in (out / "first/lr=0.05,seed=1/run.log").read_text()
    toy("unbroken", {**GATED, "optimizer.lr": 0.05})
    assert_same_run(out / "first/lr=0.05,seed=1", "unbroken")
    assert (
        result(out / "second/seed=1")["metrics"]
        == (toy("second", {"train.init_from": "unbroken"}).result["metrics"])
    )
