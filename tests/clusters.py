"""Ray clusters with logical GPUs, started as users start them, but kept from any outside address."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from cluster.connection import LOOPBACK_ENVIRONMENT
from tests.forking.server import VARIABLE

ROOT = Path(__file__).parents[1]
RAY = str(Path(sys.executable).with_name("ray"))
SEVERAL_NODES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}  # or Ray would take 127.0.0.1 whatever it is told
SMALL_NODE = "--object-store-memory 200000000 --dashboard-agent-listen-port 0"

# Each idle Ray worker takes 1% of a core, and Ray's metrics and events take more. Its workers would be nice, and so
# stand still whenever another test computes.
QUIET_RAY = {"RAY_worker_niceness": "0", "RAY_num_workers_soft_limit": "1", "REPORTER_UPDATE_INTERVAL_MS": "600000"}
QUIET_RAY |= dict.fromkeys(("RAY_enable_worker_prestart", "RAY_prestart_worker_first_driver"), "0")
QUIET_RAY |= dict.fromkeys(("RAY_enable_metrics_collection", "RAY_task_events_report_interval_ms"), "0")

logical_gpus = pytest.mark.skipif(torch.cuda.is_available(), reason="logical GPUs need a machine without real ones")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def end(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Cluster:
    def __init__(self, home):
        self.home, self.nodes = home, []
        self.port, self.dashboard = free_port(), free_port()
        # A head with a dashboard skips its cloud metadata look-up only if this file is in its home.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        own = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "GLOO_", "NCCL_"))}
        self.environment = own | LOOPBACK_ENVIRONMENT | QUIET_RAY
        self.environment |= {"HOME": home, "RAY_TMPDIR": home, "PYTHONUNBUFFERED": "1"}
        self.environment["SSL_CERT_FILE"] = os.devnull  # each of Ray's processes would load all certificates
        self.environment["PATH"] = f"{Path(RAY).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment["RAY_AUTH_TOKEN"] = os.urandom(16).hex()

    def start_head(self, gpus, address=None, within=()):
        """`within` goes before each command on that node."""
        self.address, self.within = address or "127.0.0.1", within
        flags = f"--head --port {self.port} --dashboard-port {self.dashboard} --ray-client-server-port {free_port()}"
        self._start(flags, gpus, address, within)

    def add_node(self, gpus, address, within=()):
        # In a folder that it shared with the head, it would unpack a job's code again while the job imports it.
        folder = f"{self.home}/{len(self.nodes)}"
        self._start(f"--address {self.address}:{self.port} --temp-dir {folder}", gpus, address, within)

    def add_loopback_node(self, gpus):
        self._run_node([sys.executable, "-P", ROOT / "tests/loopback_node.py", f"127.0.0.1:{self.port}", str(gpus)], {})

    def submit(self, *command, folder=ROOT):
        prefix = [RAY, "job", "submit", "--address", f"http://127.0.0.1:{self.dashboard}", "--working-dir", ".", "--"]
        return subprocess.run(
            [*self.within, *prefix, *command],
            cwd=folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=400,
        )

    def _start(self, flags, gpus, address, within, cpus=4):
        flags += f" --block --num-cpus {cpus} --num-gpus {gpus} {SMALL_NODE}"
        flags += f" --node-ip-address {address}" if address else ""
        self._run_node([*within, RAY, "start", *flags.split()], SEVERAL_NODES if address else {})

    def _run_node(self, command, variables):
        log = Path(self.home, f"node-{len(self.nodes)}.log")
        with log.open("w") as output:
            node = psutil.Popen(command, env=self.environment | variables, stdout=output, stderr=output)
        self.nodes.append(node)
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in log.read_text():
            assert node.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)


@contextmanager
def started_cluster(gpus, address=None, within=()):
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, since Ray puts sockets in it
        cluster = Cluster(home)
        if within:  # a forked worker would be in this process's network
            cluster.environment.pop(VARIABLE, None)
        try:
            cluster.start_head(gpus, address, within)
            yield cluster
        finally:
            family = [
                own for node in cluster.nodes if node.poll() is None for own in (node, *node.children(recursive=True))
            ]
            end(family)
            psutil.wait_procs(family, timeout=10)
