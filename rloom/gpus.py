"""This node's NVIDIA GPUs and driver, and why torch cannot use them if it cannot.

`python -m rloom.gpus` prints that, and exits with 2 if there is a GPU that torch cannot use. It needs only torch.
"""

import ctypes
import errno
import os
import re
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rloom.errors import first_line

_NVML = "libnvidia-ml.so.1"
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_ASK_FOR_THE_CPU = "To use the CPU instead, set CUDA_VISIBLE_DEVICES to nothing there, or set `gpus_per_worker: 0`."


@dataclass(frozen=True)
class Gpu:
    """One GPU, as NVML describes it."""

    name: str
    memory: int  # in bytes; 0 if the driver does not tell
    capability: tuple[int, int]


@dataclass(frozen=True)
class NodeGpus:
    """The GPUs and the driver that a node has, whatever CUDA_VISIBLE_DEVICES says."""

    driver: str | None = None  # a container sees its host's even if it was given no GPU
    driver_cuda: str | None = None  # the newest CUDA that the driver supports
    gpus: tuple[Gpu, ...] = ()  # as NVML lists them, which is how Ray counts them
    nvml_error: str | None = None
    device_files: tuple[str, ...] = ()  # those that no cgroup withholds from this process
    without_driver: tuple[str, ...] = ()  # GPUs on the PCI bus that the NVIDIA driver has not taken

    @property
    def has_gpu(self) -> bool:
        return bool(self.gpus or self.device_files or self.without_driver)

    def __str__(self) -> str:
        names = [gpu.name for gpu in self.gpus]
        listed = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
        devices = listed or ", ".join(self.device_files or self.without_driver) or "no NVIDIA GPU"
        driver = f"NVIDIA driver {self.driver}" if self.driver else "no NVIDIA driver"
        return f"{devices}; {driver}" + (f", for CUDA up to {self.driver_cuda}" if self.driver_cuda else "")


def probe_node(root: Path = Path("/")) -> NodeGpus:
    """Inspect the node whose file system is at `root`. It neither imports torch nor makes a CUDA context."""
    files = tuple(str(file) for file in sorted(root.glob("dev/nvidia[0-9]*")) if _is_granted(file))
    try:
        driver, driver_cuda, gpus = _ask_nvml()
    except OSError as error:
        return NodeGpus(_kernel_driver(root), None, (), first_line(error), files, _without_driver(root))
    return NodeGpus(driver, driver_cuda, gpus, None, files)


def gpus_are_hidden() -> bool:
    """Whether CUDA_VISIBLE_DEVICES asks for the CPU."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")


def torch_cuda_error() -> str | None:
    """Torch's reason for not computing on the first visible GPU, or None if a kernel has run there."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):  # they repeat the error at length
            # `is_available` gives no reason, and is true also of a GPU for which the build has no kernels.
            torch.ones(2, device="cuda").sum().item()
    except Exception as error:  # a CPU build raises an AssertionError
        return first_line(error)
    return None


def explain_unusable_gpu(node: NodeGpus, error: str) -> str:
    """Sentences that name the driver, torch's CUDA, the `error` and the fix."""
    import torch

    cuda = torch.version.cuda
    build = f"built for CUDA {cuda}" if cuda else "not a CUDA build"
    return (
        f"The node has {node}. Torch {torch.__version__} is {build}. The error is: {error.rstrip('.')}. "
        f"{_fix(node, cuda, error)} {_ASK_FOR_THE_CPU}"
    )


def unusable_gpu(node: NodeGpus) -> str | None:
    """Why this process cannot use its GPU. None if it can, if the node has none, or if they are hidden on purpose."""
    if not node.has_gpu or gpus_are_hidden():
        return None
    error = torch_cuda_error()
    return explain_unusable_gpu(node, error) if error else uncounted_gpu(node)


def uncounted_gpu(node: NodeGpus) -> str | None:
    """Why Ray finds no GPU on a node that has one. It asks NVML, and takes any failure for a count of 0."""
    if not node.has_gpu or node.nvml_error is None or gpus_are_hidden():
        return None
    return explain_unusable_gpu(node, node.nvml_error)


def _fix(node: NodeGpus, cuda: str | None, error: str) -> str:
    fixes = [] if cuda else ["Install a CUDA build of torch."]
    if node.nvml_error and not node.driver:
        fixes.append("Install NVIDIA's driver.")
    elif node.nvml_error and _NVML in node.nvml_error:
        fixes.append(
            "Make the driver's libraries loadable: start a container with `--gpus all`, or add their folder "
            "(/usr/local/nvidia/lib64 on GKE) to LD_LIBRARY_PATH."
        )
    elif node.nvml_error:
        fixes.append("Repair the driver until `nvidia-smi` works; after an upgrade, reboot the node.")
    elif cuda and node.driver_cuda and _major(node.driver_cuda) < _major(cuda):  # minor versions are compatible
        fixes.append(
            f"Upgrade the driver to one for CUDA {cuda}, or install a build of torch for CUDA "
            f"{_major(node.driver_cuda)}."
        )
    elif "no kernel image" in error:
        needed = ", ".join(sorted({"sm_{}{}".format(*gpu.capability) for gpu in node.gpus}))
        fixes.append(f"Install a build of torch that has kernels for {needed}.")
    return " ".join(fixes) or (
        "Check with `nvidia-smi` that the GPU is healthy and free, and that CUDA_VISIBLE_DEVICES and Ray's "
        "`--num-gpus` name no GPU that the node lacks."
    )


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _ask_nvml() -> tuple[str, str, tuple[Gpu, ...]]:
    """The driver's version, its CUDA and its GPUs. NVIDIA's bindings are not installed with a CPU build of torch."""
    nvml = ctypes.CDLL(_NVML)
    nvml.nvmlErrorString.restype = ctypes.c_char_p

    def call(function: str, *arguments: object) -> None:
        if status := getattr(nvml, function)(*arguments):
            raise OSError(f"{function}: {nvml.nvmlErrorString(status).decode()}")

    def gpu(index: int) -> Gpu:
        handle, name, memory = ctypes.c_void_p(), ctypes.create_string_buffer(96), (ctypes.c_ulonglong * 3)()
        major, minor = ctypes.c_int(), ctypes.c_int()
        with suppress(OSError):  # one GPU that has failed says nothing of the others
            call("nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(handle))
            call("nvmlDeviceGetName", handle, name, len(name))
            call("nvmlDeviceGetCudaComputeCapability", handle, ctypes.byref(major), ctypes.byref(minor))
            call("nvmlDeviceGetMemoryInfo", handle, memory)
        return Gpu(name.value.decode() or "unknown GPU", memory[0], (major.value, minor.value))

    call("nvmlInit_v2")
    try:
        driver, cuda, count = ctypes.create_string_buffer(80), ctypes.c_int(), ctypes.c_uint()
        call("nvmlSystemGetDriverVersion", driver, len(driver))
        call("nvmlSystemGetCudaDriverVersion", ctypes.byref(cuda))
        call("nvmlDeviceGetCount_v2", ctypes.byref(count))
        gpus = tuple(map(gpu, range(count.value)))
        return driver.value.decode(), f"{cuda.value // 1000}.{cuda.value % 1000 // 10}", gpus
    finally:
        nvml.nvmlShutdown()


def _is_granted(device: Path) -> bool:
    """Whether no cgroup withholds this device file from the process.

    Slurm shows a job all device files, and has a cgroup refuse those that are not the job's.
    """
    if not os.access(device, os.R_OK):  # opening one that is ours would wake the GPU, which takes seconds
        try:
            os.close(os.open(device, os.O_RDONLY))
        except OSError as error:
            return error.errno != errno.EPERM
    return True


def _kernel_driver(root: Path) -> str | None:
    with suppress(OSError):
        if match := re.search(r"\s(\d{3,}\.\d[\d.]*)\s", (root / "proc/driver/nvidia/version").read_text()):
            return match[1]
    return None


def _without_driver(root: Path) -> tuple[str, ...]:
    """The NVIDIA GPUs on the PCI bus that have no driver, or only nouveau.

    A container sees its host's PCI devices, so one that NVIDIA's driver or a virtual machine has does not count.
    """
    unclaimed = []
    for device in sorted(root.glob("sys/bus/pci/devices/*")):
        with suppress(OSError):
            is_gpu = (device / "class").read_text().startswith(_DISPLAY_CLASS)
            is_free = not (device / "driver").exists() or (device / "driver").resolve().name == "nouveau"
            if is_gpu and is_free and (device / "vendor").read_text().strip() == _NVIDIA_VENDOR:
                unclaimed.append(f"a GPU at PCI address {device.name}")
    return tuple(unclaimed)


def main() -> int:
    node = probe_node()
    if fault := unusable_gpu(node):
        print(f"Error: Torch cannot use this machine's GPU. {fault}", file=sys.stderr)
        return 2
    print(f"This machine has {node}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
