"""Where the tests find vLLM: in this environment, or in that of the Python which `RLOOM_TEST_VLLM_PYTHON` names."""

import importlib.util
import os
import pickle
import re
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from multiprocessing import Pipe
from pathlib import Path

import pytest

from tests.clusters import ROOT

NAMED_PYTHON = os.environ.get("RLOOM_TEST_VLLM_PYTHON")
PYTHON = NAMED_PYTHON or sys.executable
needs_vllm = pytest.mark.skipif(not (NAMED_PYTHON or importlib.util.find_spec("vllm")), reason="vLLM is not installed")


@cache
def is_cpu_build():
    script = "from importlib import metadata; print(*(own.name + own.version for own in metadata.distributions()))"
    installed = _output(PYTHON, "-c", script).split()
    return any(name.startswith("vllm") and "cpu" in name for name in installed)


def variables(folder, platform):
    """The environment variables with which vLLM finds the platform plugin of that name. A CPU build needs none."""
    if platform is None or is_cpu_build():
        return {"PYTHONPATH": str(ROOT)}
    (info := folder / f"{platform}-0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {platform}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.platform_plugins]\ntest = tests.real_vllm.{platform}:register\n")
    return {"PYTHONPATH": f"{ROOT}{os.pathsep}{folder}", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def engine_kwargs():
    """The CPU build's older vLLM puts LoRA on the output layer unless told, and then fails on prompt log-probs."""
    layers = {"lora_target_modules": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]} if is_cpu_build() else {}
    return {"enforce_eager": True} | layers


def driver_without_devices(folder):
    """The variables that give vLLM's compiled kernels a `libcuda` to link to, so that they can be imported."""
    script = "import importlib.util as util; print(util.find_spec('vllm').submodule_search_locations[0])"
    package = Path(_output(PYTHON, "-c", script).strip())
    symbols = _output("nm", "--dynamic", "--undefined-only", *package.rglob("*.abi3.so"))
    names = sorted(set(re.findall(r" U (cu[A-Z]\w+)", symbols)))
    (folder / "driver.c").write_text("".join(f"int {name}(void) {{ return 100; }}\n" for name in names))  # no device
    _output("cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", folder / "driver.c")
    return {"LD_LIBRARY_PATH": str(folder)}


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@contextmanager
def worker(folder, platform, **more_variables):
    """Gives a function that calls one of `worker.py` by its name."""
    ours, theirs = Pipe()
    command = [PYTHON, "-m", "tests.real_vllm.worker", str(theirs.fileno())]
    environment = os.environ | variables(folder, platform) | more_variables | {"VLLM_HOST_IP": "127.0.0.1"}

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
