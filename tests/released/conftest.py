import pytest
import ray

from cluster.connection import private_ray


@pytest.fixture(scope="module")
def ray_cluster():
    if ray.is_initialized():
        yield
    else:
        with private_ray(num_cpus=28, num_gpus=0):
            yield
