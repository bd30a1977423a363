"""Probing a node, with a folder for its file system and a small library for its driver."""

import errno
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rloom import gpus
from rloom.gpus import Gpu, NodeGpus, probe_node, uncounted_gpu, unusable_gpu

H100 = NodeGpus("535.104.05", "12.2", (Gpu("NVIDIA H100", 80 * 2**30, (9, 0)),) * 2)
KERNEL_DRIVER = {"proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.90.07  Fri May 31"}
ON_THE_BUS = {"sys/bus/pci/devices/00:04.0/vendor": "0x10de\n", "sys/bus/pci/devices/00:04.0/class": "0x030200\n"}
GPU_HOST = KERNEL_DRIVER | ON_THE_BUS | {"sys/bus/pci/devices/00:04.0/driver": ""}
NVML = """
#include <string.h>
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int status) { return "GPU is lost"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strncpy(text, "535.104.05", size); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12020; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { *handle = handle; return index == 2 ? 15 : 0; }
int nvmlDeviceGetName(void *handle, char *text, unsigned size) { strncpy(text, "NVIDIA H100", size); return 0; }
int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) { *major = 9; *minor = 0; return 0; }
int nvmlDeviceGetMemoryInfo(void *handle, unsigned long long *memory) { memory[0] = 80ULL << 30; return 0; }
"""


@pytest.fixture(autouse=True)
def _gpus_are_not_hidden(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def without_libraries(monkeypatch, tmp_path):
    monkeypatch.setattr(gpus, "_NVML", "libnvidia-ml.so.missing")

    def probe(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return probe_node(tmp_path)

    return probe


@pytest.fixture(scope="module")
def driver_library(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("there is no C compiler")
    library = tmp_path_factory.mktemp("driver") / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-o", library, "-"], input=NVML, text=True, check=True)
    return library


def test_the_driver_lists_its_gpus_although_one_is_lost(driver_library, monkeypatch, tmp_path):
    monkeypatch.setattr(gpus, "_NVML", str(driver_library))
    node = probe_node(tmp_path)
    assert node == replace(H100, gpus=(*H100.gpus, Gpu("unknown GPU", 0, (0, 0))))
    assert uncounted_gpu(node) is None  # if Ray has none of them, it was told so


@pytest.mark.skipif(torch.cuda.is_available() or sys.platform != "linux", reason="needs Linux without a working GPU")
def test_the_install_check_fails_on_a_gpu_that_torch_cannot_use_unless_it_is_hidden(driver_library):
    def check(**variables):
        environment = os.environ | {"LD_LIBRARY_PATH": str(driver_library.parent)} | variables
        command, root = [sys.executable, "-m", "rloom.gpus"], Path(__file__).parents[2]
        return subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, timeout=120)

    failed = check()
    assert failed.returncode == 2
    assert "2 x NVIDIA H100" in failed.stderr and "driver 535.104.05" in failed.stderr
    assert torch.__version__ in failed.stderr and "Traceback" not in failed.stderr
    assert check(CUDA_VISIBLE_DEVICES="").returncode == 0


@pytest.mark.parametrize(
    ("cuda", "error", "words"),
    [
        (None, "Torch not compiled with CUDA enabled", "is not a CUDA build.* Install a CUDA build"),
        ("13.0", "The NVIDIA driver is too old", "built for CUDA 13.0.* Upgrade the driver.* torch for CUDA 12"),
        ("12.8", "CUDA error: no kernel image is available", "built for CUDA 12.8.* kernels for sm_90"),
        ("12.8", "CUDA error: out of memory", "out of memory.* healthy and free"),
    ],
)
def test_the_error_names_the_driver_torchs_cuda_and_the_fix(monkeypatch, cuda, error, words):
    def fail(*_, **__):
        raise RuntimeError(f"{error}\nMore advice")

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch, "ones", fail)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # it is no proof
    assert re.search(f"driver 535.104.05, for CUDA up to 12.2.* {words}", unusable_gpu(H100))
    assert unusable_gpu(NodeGpus()) is None


def test_a_container_with_the_device_but_not_the_libraries_is_a_fault_unless_it_hides_the_gpu(
    without_libraries, monkeypatch
):
    node = without_libraries(GPU_HOST | {"dev/nvidia0": "", "dev/nvidiactl": ""})
    assert re.search(r"dev/nvidia0; NVIDIA driver 550\.90\.07.* LD_LIBRARY_PATH", uncounted_gpu(node))
    for nothing in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", nothing)
        assert uncounted_gpu(node) is unusable_gpu(node) is None


def test_a_gpu_without_any_driver_is_a_fault(without_libraries):
    assert re.search(
        r"00:04\.0; no NVIDIA driver.* Install NVIDIA's driver", uncounted_gpu(without_libraries(ON_THE_BUS))
    )


@pytest.mark.parametrize("files", [{}, GPU_HOST], ids=["no GPU", "a CPU pod on a GPU host"])
def test_a_node_that_was_given_no_gpu_has_no_fault(without_libraries, files):
    node = without_libraries(files)
    assert uncounted_gpu(node) is unusable_gpu(node) is None


@pytest.mark.parametrize(("refusal", "has_gpu"), [(errno.EPERM, False), (errno.EACCES, True)])
def test_a_device_that_a_cgroup_withholds_is_not_the_jobs(without_libraries, monkeypatch, refusal, has_gpu):
    def refuse(*_):
        raise OSError(refusal, os.strerror(refusal))

    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)
        patch.setattr(os, "open", refuse)
        node = without_libraries(GPU_HOST | {"dev/nvidia0": ""})
    assert node.has_gpu is has_gpu
