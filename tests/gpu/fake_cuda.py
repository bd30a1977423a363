"""Tensors on `cuda:0` that have no values, on a machine without a GPU. Mixing them with CPU tensors raises."""

import ctypes
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda:0")
_CPU_SLOT, _CUDA_SLOT = 0, 1  # of c10::DeviceType


@contextmanager
def fake_cuda():
    """A CPU build of torch has no device guard for CUDA, so it is lent the CPU's, which does nothing."""
    library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    usual = guards[_CUDA_SLOT]
    guards[_CUDA_SLOT] = usual or guards[_CPU_SLOT]
    properties = SimpleNamespace(total_memory=80 * 2**30)
    try:
        with (
            mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
            mock.patch("torch.cuda.get_device_properties", return_value=properties),
            FakeTensorMode(allow_non_fake_inputs=True),
        ):
            yield CUDA
    finally:
        guards[_CUDA_SLOT] = usual


def moved(model, device):
    """`Module.to` cannot swap real parameters for fake ones. Call this within `fake_cuda`."""
    twins = {}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None:
                    twin = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                    twin = torch.nn.Parameter(twin, tensor.requires_grad) if table is module._parameters else twin
                    table[name] = twins.setdefault(tensor, twin)
    return model


class OneDevice(TorchDispatchMode):
    """For backward passes, which fake CUDA tensors cannot take: the meta device alone lets many a mixture through."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        devices = {x.device.type for x in tensors if x.ndim or not x.is_cpu}
        if len(devices) > 1 and function is not torch.ops.aten.copy_.default:
            raise RuntimeError(f"{function} mixes the devices {sorted(devices)}.")
        return function(*args, **(kwargs or {}))
