"""A model whose sizes no worker count divides, and checkpoints as the safetensors library reads them."""

from collections import defaultdict

import torch
from safetensors.torch import load
from torch import nn

from rloom.checkpoints.folder import CheckpointFolder
from rloom.checkpoints.shards import write_shard
from rloom.checkpoints.state import snapshot
from rloom.config.schema import Role, TrainingSettings
from rloom.engine.engine import TrainingEngine
from rloom.engine.zero import full_copy

SETTINGS = {"learning_rate": 0.01, "weight_decay": 0.1, "warmup_steps": 1, "max_steps": 12, "max_grad_norm": 1.0}
LAYOUTS = [
    (0, "none"),
    *((stage, offload) for stage in (1, 2) for offload in ("none", "optimizer")),
    *((3, offload) for offload in ("none", "optimizer", "parameters", "all")),
]


class Odd(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.frozen, self.last = nn.Linear(7, width), nn.Linear(width, 7), nn.Linear(7, 1)
        self.frozen.requires_grad_(False)

    def forward(self, *, seed):
        x = torch.randn(3, 7, generator=torch.Generator().manual_seed(seed)).to(self.first.weight.dtype)
        return (self.last(self.frozen(self.first(x).tanh())).float() - 1).square().sum()


def engine_of(module, ranks, stage, offload="none", dtype="float32", **changes):
    role = Role(zero_stage=stage, offload=offload)
    return TrainingEngine(module, role, dtype, ranks, TrainingSettings(**SETTINGS | changes))


def train(engine, updates):
    results = []
    for _ in range(updates):
        engine.backward(engine(seed=engine.updates))
        results.append(engine.step())
    return results


def write(engine, folder, file_bytes):
    return write_shard(snapshot(engine), folder, engine.ranks.rank, file_bytes)


def save(engine, run, file_bytes=400):
    checkpoints, step = CheckpointFolder(run), engine.updates
    checkpoints.commit(step, write(engine, checkpoints.begin(step), file_bytes), {})
    return checkpoints.complete()[0]


def contents(folder):
    """Each `kind/name` as one flat tensor."""
    pieces = defaultdict(dict)
    for file in folder.glob("*.safetensors"):
        for key, values in load(file.read_bytes()).items():
            name, _, start = key.rpartition("/")
            assert int(start) not in pieces[name]
            pieces[name][int(start)] = values
    return {name: torch.cat([own[start] for start in sorted(own)]) for name, own in pieces.items()}


def held(engine):
    """What a snapshot of this rank holds, in a form that compares bit for bit."""
    shard = snapshot(engine)
    return shard.counts, {(piece.kind, piece.name, piece.start): piece.values.tobytes() for piece in shard.pieces}


def working_weights(engine):
    return {name: full_copy(parameter, True).flatten() for name, parameter in engine.trained.items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
