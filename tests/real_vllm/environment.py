"""Where the tests find vLLM: in this environment, or in that of the Python which `RLOOM_TEST_VLLM_PYTHON` names."""

import importlib.util
import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from multiprocessing import Pipe

import pytest

from tests.clusters import ROOT

NAMED_PYTHON = os.environ.get("RLOOM_TEST_VLLM_PYTHON")
PYTHON = NAMED_PYTHON or sys.executable
needs_vllm = pytest.mark.skipif(not (NAMED_PYTHON or importlib.util.find_spec("vllm")), reason="vLLM is not installed")


@cache
def is_cpu_build():
    script = "from importlib import metadata; print(*(own.name + own.version for own in metadata.distributions()))"
    installed = subprocess.run([PYTHON, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    return any(name.startswith("vllm") and "cpu" in name for name in installed)


def variables(folder, platform):
    """The environment variables with which vLLM finds the platform plugin of that name. A CPU build needs none."""
    if platform is None or is_cpu_build():
        return {"PYTHONPATH": str(ROOT)}
    (info := folder / f"{platform}-0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {platform}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.platform_plugins]\ntest = tests.real_vllm.{platform}:register\n")
    return {"PYTHONPATH": f"{ROOT}{os.pathsep}{folder}", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


@contextmanager
def worker(folder, platform):
    """Gives a function that calls one of `worker.py` by its name."""
    ours, theirs = Pipe()
    command = [PYTHON, "-m", "tests.real_vllm.worker", str(theirs.fileno())]
    environment = os.environ | variables(folder, platform) | {"VLLM_HOST_IP": "127.0.0.1"}

    def call(name, *arguments):
        ours.send_bytes(pickle.dumps((name, arguments)))
        error, result = ours.recv()
        if error:
            raise error
        return pickle.loads(result)

    with subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        try:
            yield call
        finally:
            process.kill()
