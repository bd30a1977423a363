"""A script that notes the collectives of real DeepSpeed as two of eight ranks, on torch's fake process group."""

import gc
import json
import multiprocessing
import os
import sys
import tempfile
from collections import deque
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rloom.algorithms.reference import Reference
from rloom.algorithms.rl.learner import Learner
from rloom.algorithms.rl.policy import Policy
from rloom.algorithms.rl.setup import prepare
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.config.roles import Hardware, resolve_roles
from rloom.config.schema import ModelSettings
from rloom.engine import engine, zero
from rloom.engine.dispatch import Dispatcher
from rloom.engine.ranks import Ranks
from rloom.models.loading import with_new_adapter
from rloom.records import SamplingSeed, TokenLogprobs
from tests import tiny
from tests.rloom.rollout.test_sampler import PROMPTS
from tests.training import logprobs_of, spread_over_tokens, train_step

SIZE, RANKS = 8, (0, 7)  # the last has no prompt to sample, and nothing in its last micro-batch
GROUPS = tiny.random_groups([(n, [2, 9, n, 4]) for n in (7, 1, 4, 9, 12)])
SHARDED = {"policy.zero_stage": 3, "reference.zero_stage": 3}
CASES = {
    "stage 1": {"policy.zero_stage": 1},
    "stage 2": {"policy.zero_stage": 2, "num_mini_batches": 2},
    "stage 3": SHARDED | {"gradient_checkpointing": True},
    "stage 3, LoRA": {"policy.zero_stage": 3, "use_peft": True},
}
PLANTED = "a rank that skips its empty micro-batches"


class Collectives(TorchDispatchMode):
    """Notes each collective. All ranks gather the same made-up weights."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
            self.calls.append([function.__name__, *(f"{x.numel()} of {x.dtype}" for x in tensors)])
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.c10d._allgather_base_.default:  # no other rank's shard has come
            args[0].normal_(std=0.2, generator=torch.Generator().manual_seed(0))
        return result


def collectives_of(base, changes, ranks):
    """From loading, through a step, to sending and exporting the weights."""
    setup, _ = prepare(load_config(RlooConfig, base, changes, {"dtype": "bfloat16", "max_tokens_per_microbatch": 16}))
    hardware = dict.fromkeys(("policy", "reference"), Hardware(SIZE, bfloat16=True))
    setup = setup.with_config(resolve_roles(setup.config, hardware))
    with Collectives() as seen, tempfile.TemporaryDirectory() as folder:
        policy = Policy(setup, ranks)
        assert policy.fallback_reason is None, policy.fallback_reason
        deque(policy.sample(PROMPTS, 2, SamplingSeed(0, 1), parts=2))
        reference = (
            logprobs_of(Reference(setup.for_reference(), ranks), GROUPS)
            if setup.reference
            else logprobs_of(policy, GROUPS, as_reference=True)
        )
        scores = np.random.default_rng(0).random((len(GROUPS), 4))
        others = spread_over_tokens(GROUPS, -scores)  # the shares of the ranks that are not there
        train_step(policy, GROUPS, scores, TokenLogprobs.join([others, reference]))
        deque(policy.weight_sender.tensors(), maxlen=0)
        policy.export(Path(folder))
    return seen.calls


def as_rank(base, rank):
    torch.set_num_threads(
        1
    )  # a fork lacks torch's thread pool, and the threads that load weights would race to make it
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(SIZE), LOCAL_RANK="0")
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=SIZE)
    ranks, planned = Ranks(rank, SIZE, torch.device("cpu")), Dispatcher.microbatches
    with (
        # The fake group brings nothing from the other ranks to compare with.
        mock.patch("deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks"),
        mock.patch("deepspeed.runtime.zero.stage3.assert_ints_same_as_other_ranks"),
        mock.patch.object(Learner, "_check_tokens"),
        mock.patch.object(engine, "overlaps_comm", lambda role, *_: role.zero_stage >= 2),  # as on GPUs
    ):
        found = {name: collectives_of(base, changes, ranks) for name, changes in CASES.items()}
        with mock.patch.object(
            Dispatcher, "microbatches", lambda *a: [[*filter(None, s)] or [[]] for s in planned(*a)]
        ):
            return found | {PLANTED: collectives_of(base, CASES["stage 2"], ranks)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    zero.import_deepspeed()
    with_new_adapter(tiny.causal(), ModelSettings(model_name_or_path="-", use_peft=True), 0)  # imports, before forking
    gc.freeze()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        by_rank = pool.starmap(as_rank, [(json.loads(sys.argv[1]), rank) for rank in RANKS], chunksize=1)
    Path(sys.argv[2]).write_text(json.dumps(by_rank))
