"""A one-node Slurm cluster and a two-node Ray cluster, on loopback and in temporary directories."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

SLURM_CONF = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=5
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName={host} NodeAddr={address} CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP
"""

# `ray start` swaps 127.0.0.1 for the machine's outside address; Ray's own test cluster keeps it.
# The API server is left out: with the dashboard and usage statistics off, it still calls the clouds'
# metadata addresses and Ray's statistics server.
RAY_CLUSTER = """
import pathlib, sys, time
from unittest import mock
from ray._private.node import Node
from ray.cluster_utils import Cluster

mock.patch.object(Node, "start_api_server").start()
cluster = Cluster()
node = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "include_dashboard": False, "no_monitor": True}
cluster.add_node(**node)
cluster.add_node(**node)
pathlib.Path(sys.argv[1]).write_text(cluster.address)
time.sleep(3600)
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def run_daemon(command, directory, env, is_ready):
    log = directory / f"{Path(command[0]).name}.out"
    with log.open("wb") as output:
        process = psutil.Popen(command, stdout=output, stderr=output, env=os.environ | env, cwd=directory)
    try:
        deadline = time.monotonic() + 120
        while not is_ready():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield
    finally:
        if process.poll() is None:
            process_tree = [process, *process.children(recursive=True)]
            for descendant in process_tree:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
            psutil.wait_procs(process_tree, timeout=5)


@contextmanager
def create_short_directory():
    """pytest's own directories make the paths of sockets too long."""
    with tempfile.TemporaryDirectory(prefix="rsa", ignore_cleanup_errors=True) as directory:
        yield Path(directory)


class Slurm:
    def __init__(self, directory):
        self.env = {"SLURM_CONF": str(directory / "slurm.conf")}

    def run_command(self, *command):
        return subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True).stdout

    def list_jobs(self, states="PENDING,RUNNING,COMPLETING"):
        return self.run_command(
            "squeue", "--noheader", "--array", "--format=%i", f"--states={states}"
        ).split()


@pytest.fixture(scope="module")
def slurm():
    """It has no accounting database, so `sacct` does not work."""
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd"))):
        pytest.skip("needs munged, slurmctld and slurmd on the PATH: apt-get install slurm-wlm munge")
    with create_short_directory() as directory, ExitStack() as stack:
        slurm, host, ports = (
            Slurm(directory),
            socket.gethostname().partition(".")[0],
            (find_free_port(), find_free_port()),
        )
        if not (address := socket.gethostbyname(host)).startswith("127."):
            pytest.skip(f"Slurm listens on the address of {host}, which is not on loopback")
        config = SLURM_CONF.format(
            host=host, address=address, ports=ports, user=getpass.getuser(), directory=directory
        )
        (directory / "slurm.conf").write_text(config)
        (directory / "munge.key-file").touch(mode=0o600)
        (directory / "munge.key-file").write_bytes(os.urandom(128))
        files = [
            f"--{kind}={directory}/munge.{kind}" for kind in ("socket", "key-file", "pid-file", "seed-file")
        ]
        directory.chmod(0o755)  # munged requires this mode
        for command, is_ready in (
            (["munged", "--foreground", *files], (directory / "munge.socket").exists),
            (["slurmctld", "-D"], lambda: "is UP" in slurm.run_command("scontrol", "ping")),
            (
                ["slurmd", "-D"],
                lambda: slurm.run_command("sinfo", "--noheader", "--format=%t").strip() == "idle",
            ),
        ):
            stack.enter_context(run_daemon(command, directory, slurm.env, is_ready))
        yield slurm
        slurm.run_command("scancel", "--full", "--signal=KILL", "--user", getpass.getuser())


@pytest.fixture(scope="module")
def ray():
    """The environment of a command that is to use it."""
    with create_short_directory() as directory:
        env = {
            "HOME": str(directory),  # where Ray keeps its access token
            "RAY_TMPDIR": str(directory),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every process on 127.0.0.1, on Linux too
        }
        address = directory / "address"
        command = [sys.executable, "-c", RAY_CLUSTER, str(address)]
        with run_daemon(command, directory, env, lambda: address.exists() and address.read_text()):
            yield env | {"RAY_ADDRESS": address.read_text()}
