"""A real RLOO job on two logical GPUs, whose workers tell of as much free memory as `nvidia-smi` does."""

import sys

from actors import rl
from cluster.connection import private_ray
from jobs import rloo

FREE = int(sys.argv[2]) * 2**20

for name in ("policy", "reference"):
    kind = rl.ACTORS[name]
    rl.ACTORS[name] = type(kind.__name__, (kind,), {"free_gpu_memory": lambda self, free=FREE: free})

with private_ray(num_cpus=4, num_gpus=2):
    rloo.run(sys.argv[1])
