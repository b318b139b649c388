"""Two nodes, each a network namespace, that share only the file system and one cable."""

import os
import subprocess
import sys
import time

import pytest

from harness import result, rows, words
from ranks import STACK, assert_same_run, processes_naming
from tools import composer, need_package, need_root_with

# From the range that is reserved for documentation. The namespaces have no other link.
ADDRESSES = ("192.0.2.1", "192.0.2.2")
TWO = {"launch.use": "torchrun", "launch.nodes": 2, "launch.address": ADDRESSES[0]}
SETTINGS = {"train.max_steps": 8, "train.save_every": 3}


@pytest.fixture
def on_node(tmp_path):
    """Starts a command on a node. Its output goes to the file `child.log`."""
    need_root_with("ip")
    names, children = [f"rcp-{os.getpid()}-{node}" for node in (0, 1)], []

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    def start(node, *arguments, set=None, module="rcp"):
        command = ["ip", "netns", "exec", names[node], sys.executable, "-m", module]
        log = tmp_path / f"node-{len(children)}.log"
        with log.open("w") as file:
            children.append(subprocess.Popen([*command, *words(arguments, set)], stderr=file))
        children[-1].log = log
        return children[-1]

    if subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("this machine allows no network namespaces")
    try:
        ip(f"netns add {names[1]}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield start
    finally:
        for child in children:
            child.kill()
            child.wait()
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def start_both(on_node, settings):
    """Node 1 first: it must not need the run folder to exist."""
    settings = {**SETTINGS, **settings}
    started = [
        on_node(node, "run", STACK, "--out", "run", set={**settings, "launch.node_rank": node})
        for node in (1, 0)
    ]
    return started[::-1]


def finish(children, status):
    statuses = [child.wait(900) for child in children]
    logs = [child.log.read_text() for child in children]
    assert statuses == [status] * len(children), "\n=====\n".join(logs)
    return logs


def assert_finished(cli, tmp_path, processes=2):
    cli("run", STACK, "--out", "one", set=SETTINGS)
    assert_same_run("run", "one")
    assert result("run")["choices"]["processes"] == processes
    assert not processes_naming(tmp_path.name)


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param("kill", marks=pytest.mark.slow),
        pytest.param("raise", marks=pytest.mark.exhaustive),
    ],
)
def test_a_restart_finishes_the_run(cli, tmp_path, on_node, fault):
    once = {"loss.fault": fault, "loss.once_saved": tmp_path / "run", "launch.max_restarts": 1}
    logs = finish(start_both(on_node, {**TWO, **once}), 0)
    assert all(("process 1 died" if fault == "kill" else "on fire") in log for log in logs)
    assert "after step 3" in (tmp_path / "run" / "run.log").read_text()
    assert_finished(cli, tmp_path)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        pytest.param("raise", "error in process 1: Traceback", marks=pytest.mark.slow),
        pytest.param("kill", "process 1 ", marks=pytest.mark.exhaustive),
    ],
)
def test_a_failure_stops_every_node_and_is_shown_first(cli, tmp_path, on_node, fault, words):
    once = {"loss.fault": fault, "loss.once_saved": tmp_path / "run"}
    logs = finish(start_both(on_node, {**TWO, **once}), 1)
    assert time.time() - (tmp_path / "run" / "struck").stat().st_mtime < 30
    for log in logs:
        complaints = [line for line in log.splitlines() if "error" in line or "killed" in line]
        assert words in complaints[0]
        assert log.count("Traceback") == (fault == "raise")
    assert result("run")["status"] == "failed"
    assert not processes_naming(tmp_path.name)


@pytest.mark.exhaustive
def test_the_run_goes_on_without_a_lost_node(cli, tmp_path, on_node):
    (hold := tmp_path / "hold").touch()
    elastic = {"launch.min_nodes": 1, "launch.max_restarts": 2, "loss.hold_file": hold}
    first, second = start_both(on_node, {**TWO, **elastic})
    while len(rows("run")) < 4:
        assert (first.poll(), second.poll()) == (None, None)
        time.sleep(0.1)
    second.kill()
    hold.unlink()
    finish([first], 0)
    assert_finished(cli, tmp_path, processes=1)


@pytest.mark.exhaustive
def test_nodes_with_different_recipes_are_refused(cli, on_node):
    children = [
        on_node(n, "run", STACK, set={**TWO, "launch.node_rank": n, "optimizer.lr": 0.1 + n})
        for n in (0, 1)
    ]
    assert all("optimizer.lr: 0.1 -> 1.1" in log for log in finish(children, 2))


@pytest.mark.exhaustive
def test_the_users_own_torchrun_restarts_too(cli, tmp_path, on_node):
    once = {**SETTINGS, "loss.fault": "kill", "loss.once_saved": tmp_path / "run"}
    children = [
        on_node(
            node,
            *("--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", f"--local-addr={address}"),
            *(f"--rdzv-endpoint={ADDRESSES[0]}:29400", f"--rdzv-conf=is_host={1 - node}"),
            *("-m", "rcp", "run", STACK, "--out", "run"),
            set=once,
            module="torch.distributed.run",
        )
        for node, address in enumerate(ADDRESSES)
    ]
    finish(children, 0)
    assert_finished(cli, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", ["accelerate", "composer", "deepspeed"])
def test_other_launchers_span_nodes(cli, tmp_path, on_node, launcher):
    settings = {"launch.use": launcher}
    if launcher == "composer":
        settings = {**TWO, **settings, "launch.executable": composer()}
    elif launcher == "deepspeed":
        need_package(launcher)
        (tmp_path / "hosts").write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
        settings["launch.hostfile"] = "hosts"
    else:
        need_package(launcher)
        (tmp_path / "config.yaml").write_text(
            "distributed_type: MULTI_GPU\nnum_machines: 2\nnum_processes: 2\nmachine_rank: 0\n"
            f"main_process_ip: {ADDRESSES[0]}\nmain_process_port: 29400\n"
        )
        settings["launch.config_file"] = "config.yaml"
    finish(start_both(on_node, settings), 0)
    assert_finished(cli, tmp_path)
