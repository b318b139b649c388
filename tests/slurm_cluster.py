"""A real one-node SLURM for tests."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

from harness import ROOT
from tools import need_root_with


@contextlib.contextmanager
def slurm_cluster():
    """Yields the variables that lead SLURM's commands to it. Its partition is `debug`."""
    need_root_with("munged", "slurmctld", "slurmd", "sbatch")
    # Not pytest's folder, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="rcp-slurm-") as folder:
        command = [ROOT / "scripts" / "one-node-slurm", folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as cluster:
            try:
                assert cluster.stdout.readline(), "SLURM did not start"
                yield {"SLURM_CONF": str(Path(folder, "slurm.conf"))}
            finally:
                cluster.terminate()
