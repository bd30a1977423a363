"""Worker groups in this process, for the tests that need no second rank, no kill and no time limit.

The actors' code, the coordinator's and Ray's object store are the real ones, so all that passes between them is
pickled as usual. A call runs at once, and leaves its result or its error where Ray would.
"""

import gc
import pickle
import sys
import traceback
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import ray
import torch
import torch.distributed as dist
from ray import cloudpickle
from ray.exceptions import RayTaskError

from cluster.pool import WorkerPool
from cluster.worker import TorchWorker, Worker
from rloom import fast_paths
from rloom.engine.ranks import Ranks


class LocalActor:
    """In the place of a Ray actor's handle."""

    def __init__(self, kind, role, ranks):
        self.worker = worker = kind.__new__(kind)
        Worker.__init__(worker, role, 0, 1, {})  # a torch worker's own would change this process's environment
        worker.start_heartbeat = lambda *_: None
        if isinstance(worker, TorchWorker):
            worker.ranks, worker._gpus, worker._cuda, worker._gpu_fault = ranks, [], False, None

    def __getattr__(self, method):
        def options(num_returns, **_):
            return SimpleNamespace(remote=partial(self._call, method, num_returns))

        return SimpleNamespace(remote=partial(self._call, method, 1), options=options)

    def _call(self, method, num_returns, /, *args, **kwargs):
        args = [ray.get(x) if isinstance(x, ray.ObjectRef) else pickle.loads(cloudpickle.dumps(x)) for x in args]
        try:
            result = getattr(self.worker, method)(*args, **kwargs)
            results = [result] if num_returns == 1 else result
        except Exception as error:
            results = [RayTaskError(method, traceback.format_exc(), error)] * num_returns
        return ray.put(results[0]) if num_returns == 1 else list(map(ray.put, results))


def forget_engines():
    """Undo what DeepSpeed's earlier engines have left in this process, and which would slow the next."""
    torch.nn.functional.linear = torch._C._nn.linear  # stage 3 puts a Python function there for good
    gc.collect()
    gc.freeze()  # it never lets go of an engine, and its full collections would go through them all


@contextmanager
def process_group():
    """A process group of this process alone, for real DeepSpeed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", "0")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield Ranks.alone()


@contextmanager
def local_groups(actors):
    """One worker for each role, from its actor's class."""
    pool = WorkerPool(actors, {}, 0)
    with process_group() as ranks:
        for role, group in pool.groups.items():
            actor = LocalActor(actors[role], role, ranks)
            group.attach([actor], [actor.worker.describe()])
        try:
            yield pool.groups
        finally:
            fast_paths.set_disabled(())
