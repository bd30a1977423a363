"""A platform plugin with which vLLM checks and resolves its arguments as it would on an H100. It can run nothing."""

from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability


def register():
    return f"{__name__}.H100Platform"


class H100Platform(NonNvmlCudaPlatform):
    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def get_device_name(cls, device_id=0):
        return "NVIDIA H100 80GB HBM3"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 * 2**30

    @classmethod
    def device_count(cls):
        return 1  # Ray shows an actor only its own

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 132

    def is_cumem_allocator_available(self):
        return True

    @classmethod
    def is_integrated_gpu(cls, device_id=0):
        return False
