"""The script, the settings and the site file. None of this needs SLURM."""

import os
import subprocess
from pathlib import Path

import pytest

from ranks import AWKWARD, STACK

DRY_RUN = ("run", STACK, "--launcher", "slurm", "--dry-run")


def directives(script):
    return {line.removeprefix("#SBATCH ") for line in script.split("\n") if line.startswith("#S")}


def test_the_script_asks_for_what_the_settings_say(cli, tmp_path):
    settings = {"nodes": 4, "gpus": 8, "gpu_type": "a100", "account": "nlp", "time": "36h"}
    script = cli(*DRY_RUN, set={f"launch.{key}": value for key, value in settings.items()}).out
    assert directives(script) >= {
        *("--nodes=4", "--ntasks-per-node=8", "--gres=gpu:a100:8", "--account=nlp"),
        *("--time=36:00:00", "--signal=B:USR1@300", "--requeue", "--open-mode=append"),
    }
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("written", "limit"),
    [("90min", "1:30:00"), ("1-12", "36:00:00"), ("2-00:30:00", "48:30:00"), ("10:01", "0:11:00")],
)
def test_a_time_limit_is_read_in_either_notation(cli, written, limit):
    assert f"--time={limit}" in directives(cli(*DRY_RUN, set={"launch.time": written}).out)


def test_bash_hands_paths_on_unchanged(cli, tmp_path, monkeypatch):
    (here := tmp_path / AWKWARD).mkdir()
    monkeypatch.chdir(here)
    show = 'exec() { printf \'%s\\0\' "$PWD" "$@"; }'
    script = cli(*DRY_RUN, "--out", AWKWARD, "--stop-after=5", set={"launch.setup": [show]}).out
    done = subprocess.run(["bash", "-c", script], cwd="/", capture_output=True, check=True)
    words = os.fsdecode(done.stdout).split("\0")
    assert words[0] == str(here)
    assert words[words.index("--out") + 1] == str(here / AWKWARD)
    assert "--stop-after=5" in words


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("partition", "gpu\nrm -r .", "not a name"),
        ("directives", ["--qos=a\nrm -r ."], "cannot read"),
        ("directives", ["qos=a"], "cannot read"),
        ("directives", ["-N4"], "Use launch.nodes"),
        ("directives", ["--output=x"], "Use --out"),
        ("directives", ["-p gpu"], "Use launch.partition"),
        ("directives", ["--account nlp"], "Use launch.account"),
        ("directives", ["--mem=1G"], "Use launch.memory"),
        ("directives", ["-Mother"], "login node"),
        ("time", "60s", "within the warning"),
        ("time", 720, "Give it a unit"),
        ("time", "soon", "cannot read"),
        ("gpu_type", "a100", "Set launch.gpus"),
        ("setup", ["export HF_TOKEN=hf_abcdefghij"], "would be kept in the run folder"),
    ],
)
def test_a_wrong_setting_is_refused(cli, key, value, complaint):
    assert complaint in cli(*DRY_RUN, set={f"launch.{key}": value}, status=2).err


@pytest.mark.parametrize("request_", ["--gres=tmp:1,gpu:2", "-G2", "--gpus=2", "--gpus-per-node=2"])
def test_gpus_in_a_directive_need_a_number_of_processes(cli, request_):
    settings = {"launch.directives": [request_]}
    assert "or give -n" in cli(*DRY_RUN, set=settings, status=2).err
    assert request_ in directives(cli(*DRY_RUN, "-n2", set=settings).out)


def test_no_directive_replaces_the_request_for_gpus(cli):
    settings = {"launch.directives": ["--gres=tmp:10G"], "launch.gpus": 2}
    assert "would replace" in cli(*DRY_RUN, set=settings, status=2).err


def test_the_job_forgets_the_interactive_step_that_submitted_it(cli):
    script = cli(*DRY_RUN, set={"launch.setup": ["exec env"]}).out
    env = {**os.environ, "SLURM_PTY_PORT": "1", "SLURM_STEP_ID": "0", "SLURM_JOB_ID": "7"}
    seen = subprocess.check_output(["bash", "-c", script], env=env, text=True)
    assert "SLURM_JOB_ID=7" in seen
    assert "SLURM_PTY_PORT" not in seen
    assert "SLURM_STEP_ID" not in seen


@pytest.fixture
def fake_slurm(monkeypatch):
    """Keeps the commands that are called, and answers from `answers`."""
    calls, answers = [], {"sbatch": "7;cluster\n"}

    def call(*command, cwd=None):
        calls.append(command)
        return answers.get(command[0], "")

    monkeypatch.setattr("rcp_slurm.queue.call", call)
    return calls, answers


def test_the_options_are_arguments_too_so_that_no_variable_beats_them(cli, fake_slurm):
    settings = {"launch.partition": "gpu", "launch.directives": ["-C ib", '--comment="a b"']}
    cli(*DRY_RUN[:-1], set=settings)
    assert {"--partition=gpu", "--requeue", "-Cib", "--comment=a b"} <= set(fake_slurm[0][0])


def test_an_sbatch_that_names_no_job_is_an_error(cli, fake_slurm):
    fake_slurm[1]["sbatch"] = ""
    assert "did not answer with a job's number" in cli(*DRY_RUN[:-1], status=1).err


def test_a_job_is_signalled_once_however_often_it_is_cancelled(cli, fake_slurm):
    calls, answers = fake_slurm
    cli(*DRY_RUN[:-1], "--out=run")
    for requeues in (0, 1):
        answers["scontrol"] = (
            f"JobState=RUNNING Reason=None Restarts={requeues} ExitCode=0:0"
            f" WorkDir={Path('run').resolve()}\n"
        )
        assert "will save" in cli("slurm", "cancel", "run").err
        assert "is stopping. --now" in cli("slurm", "cancel", "run").err
        assert calls.count(("scancel", "--batch", "--signal=INT", "7")) == requeues + 1


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, "XDG_CONFIG_HOME": str(tmp_path)})
    del os.environ["RCP_SITE"]
    (tmp_path / "rcp").mkdir()
    return tmp_path / "rcp" / "site.toml"


def test_the_site_file_fills_in_what_the_command_leaves_open(cli, site):
    site.write_text(
        '[environment]\nNCCL_DEBUG = "WARN"\nOMP_NUM_THREADS = 9\nHF_TOKEN = "hf_abcdefghij"\n'
        '[launch.slurm]\npartition = "gpu"\naccount = "nlp"\n'
    )
    script = cli(*DRY_RUN, set={"launch.account": "vision"}).out
    assert directives(script) >= {"--partition=gpu", "--account=vision"}
    assert "hf_abc" not in script
    assert (os.environ["NCCL_DEBUG"], os.environ["OMP_NUM_THREADS"]) == ("WARN", "1")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[launch.slurm]\npartiton = 'a'", "site.toml:2: unknown key launch.partiton"),
        ("[launch.slrum]", "Did you mean 'slurm'?"),
        ("[launch]\npartition = 'a'", "site.toml:2: a site file has no table"),
        ("[train]\nmax_steps = 1", "site.toml:1: a site file has no table [train]"),
        ("[environment]\nNCCL_DEBUG = true", "site.toml:2: environment.NCCL_DEBUG"),
    ],
)
def test_a_wrong_site_file_is_refused_with_its_place(cli, site, text, complaint):
    site.write_text(text)
    assert complaint in cli(*DRY_RUN, status=2).err


def test_a_folder_that_was_never_submitted_has_no_job(cli):
    assert "not the folder of a submitted run" in cli("slurm", "status", ".", status=2).err
