"""Runs that change their layout at every leg. As a script, it forks the ranks of one leg after another."""

import gc
import importlib
import json
import math
import multiprocessing
import os
import sys
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from upath import UPath

from rloom.checkpoints.folder import CheckpointFolder
from rloom.checkpoints.shards import Stored
from rloom.checkpoints.state import restore
from rloom.config.reward import RewardConfig
from rloom.config.schema import Role
from rloom.engine import zero
from rloom.engine.engine import TrainingEngine
from rloom.engine.ranks import Ranks
from rloom.models.causal import CausalLM, ForwardMode
from rloom.models.classifier import Classifier
from rloom.models.loading import load_policy, load_trainable_classifier, loading_causal
from rloom.models.packing import Row, pad
from rloom.models.quantization import import_bitsandbytes
from rloom.models.spec import ModelSpec
from rloom.records import RewardInput
from tests import tiny
from tests.rloom.checkpoints import saving

SIZES = (2, 1, 2, 3, 1)  # the worker count of each leg
UPDATES = 2  # in each leg
SKIPPED = (0, 4, 6)  # in these updates, the last rank alone has a gradient that is not finite
ROWS = 3
LORA = {"use_peft": True, "lora_r": 3, "lora_target_modules": "all-linear"}


@dataclass(frozen=True)
class Case:
    model: str
    layouts: list[tuple[int, str]]
    settings: dict = field(default_factory=dict)
    # Stage 3 as with a large model on GPUs: small parameters stay whole, and a group has several masters.
    at_scale: bool = False

    @property
    def dtype(self):
        return self.settings.get("dtype", "float32")


def _stages(*stages):
    return [(stage, "none") for stage in stages]


def _rotation(layouts, first):
    return [layouts[(first + 2 * leg) % len(layouts)] for leg in range(len(SIZES))]


_BFLOAT16 = {"dtype": "bfloat16"}
_OPTIMIZERS = ({}, {"optim": "adamw_torch", "weight_decay": 0, "max_grad_norm": 0}, {"optim": "sgd"})
CASES = {
    "full": Case("causal", _stages(3, 2, 3, 1, 0)),
    "lora": Case("causal", _stages(3, 2, 3, 0, 1), LORA),
    "qlora": Case("causal", _stages(2, 3, 3, 2, 0), LORA | {"load_in_4bit": True}),
    "reward": Case("classifier", _stages(0, 3, 2, 3, 2), {"max_grad_norm": 0}),
    "reward-lora": Case("classifier", _stages(3, 0, 1, 2, 3), LORA),
    "full-bfloat16": Case("causal", _stages(3, 2, 3, 1, 2), _BFLOAT16, at_scale=True),
    "at-scale": Case("odd", _stages(3, 3, 3, 3, 3), at_scale=True),
    # Every layout comes to every leg.
    **{f"odd-{n}": Case("odd", _rotation(saving.LAYOUTS, n), _OPTIMIZERS[n % 4 % 3]) for n in range(9)},
    **{f"odd-bfloat16-{n}": Case("odd", _rotation(saving.LAYOUTS[1:], n), _BFLOAT16) for n in range(8)},
}


def save_models(folder):
    tiny.save(str(folder / "causal"), tiny.causal(tie_word_embeddings=True, num_hidden_layers=1))
    tiny.save(str(folder / "classifier"), tiny.classifier("llama", num_hidden_layers=1))


def config_of(case, **changes):
    return RewardConfig(model_name_or_path="m", **{"dtype": "float32"} | saving.SETTINGS | case.settings | changes)


def module_of(case, folder, config, role, ranks):
    spec = ModelSpec(str(folder / case.model))
    if case.model == "odd":
        return saving.Odd()
    if case.model == "classifier":
        return Classifier(
            load_trainable_classifier(spec, config, role, ranks.device), bool(config.gradient_checkpointing)
        )
    with loading_causal(spec, config, role, ranks):
        module = CausalLM(load_policy(spec, config, ranks.device, 0, False), 1.0)
    module.set_mode(ForwardMode.PADDED)
    return module


def loss_of(case, forward, update, row):
    seed, device = update * ROWS + row, torch.device("cpu")
    if case.model == "odd":
        return forward(seed=seed)
    [group] = tiny.random_groups([(4, [5])], seed)
    if case.model == "classifier":
        return (forward(batch=[RewardInput(group.prompt.token_ids)], device=device) - 1).square().sum()
    return -forward(batch=pad([Row(group.prompt.token_ids, [group.completions[0].token_ids])], device))[0].sum()


def _update(case, engine):
    rank, size = engine.ranks.rank, engine.ranks.size
    for row in range(rank, size * math.ceil(ROWS / size), size):
        weight = math.nan if engine.updates in SKIPPED and row == size - 1 else float(row < ROWS)
        engine.backward(weight * loss_of(case, engine, engine.updates, row))
    return asdict(engine.step())


def _engine(case, folder, leg, ranks):
    stage, offload = case.layouts[leg]
    role, usual = Role(zero_stage=stage, offload=offload), zero.zero_config
    config = config_of(case, gradient_checkpointing=bool(leg % 2))

    def zero_config(*arguments):
        settings = usual(*arguments)
        if case.at_scale:
            settings["zero_optimization"] |= {"stage3_param_persistence_threshold": 32, "sub_group_size": 2}
        return settings

    with mock.patch.object(zero, "zero_config", zero_config):
        return TrainingEngine(module_of(case, folder, config, role, ranks), role, case.dtype, ranks, config)


def _leg(name, folder, leg, ranks):
    case, report = CASES[name], {}
    engine, checkpoints = _engine(case, folder, leg, ranks), CheckpointFolder(folder / name)
    if leg:
        with mock.patch.object(Stored, "read", autospec=True, side_effect=Stored.read) as read:
            restore(engine, checkpoints.complete()[0])
        report["read"] = sum(call.args[0].stop - call.args[0].start for call in read.call_args_list)
        (echo := folder / name / f"restored-{leg}").mkdir(exist_ok=True)
        saving.write(engine, echo, 2**20)
        saved = saving.contents(checkpoints.complete()[0].folder)
        report["follow_masters"] = all(
            torch.equal(own, saved[f"weight/{key}"].to(own.dtype))
            for key, own in saving.working_weights(engine).items()
        )
    report["updates"] = [_update(case, engine) for _ in range(UPDATES)]

    places, files = [checkpoints.begin(engine.updates) if ranks.rank == 0 else None], [None] * ranks.size
    dist.broadcast_object_list(places)
    dist.all_gather_object(files, saving.write(engine, places[0], 400 if case.model == "odd" else 2**15))
    if ranks.rank == 0:
        checkpoints.commit(engine.updates, [entry for own in files for entry in own], {})
    engine.close()
    return report


class _Branching(torch.nn.Module):
    """Like an expert that gets tokens on one rank only."""

    def __init__(self):
        super().__init__()
        self.shared, self.rare = torch.nn.Parameter(torch.ones(4)), torch.nn.Parameter(torch.ones(4))

    def forward(self, *, rare):
        return self.shared.float().sum() + (0 if rare is None else rare * self.rare.float().sum())


def _norms_with_a_rare_parameter(ranks):
    engine, norms = saving.engine_of(_Branching(), ranks, 1, dtype="bfloat16"), []
    for rare in (2.0, math.nan, 2.0):
        engine.backward(engine(rare=rare if ranks.rank == 0 else None))
        norms.append(engine.step().grad_norm)
    return norms


def _rank(folder, leg, rank):
    torch.set_num_threads(1)  # a fork lacks torch's thread pool, and the threads that load weights would race for it
    size, loopback = SIZES[leg], "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0", GLOO_SOCKET_IFNAME=loopback)
    store = dist.FileStore(str(folder / f"store-{leg}"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60))
    ranks = Ranks(rank, size, torch.device("cpu"))
    reports = {name: _leg(name, folder, leg, ranks) for name in CASES}
    if leg == 0:
        reports["rare"] = _norms_with_a_rare_parameter(ranks)
    (folder / f"{leg}-{rank}.json").write_text(json.dumps(reports))
    dist.destroy_process_group()


if __name__ == "__main__":
    zero.import_deepspeed()
    import_bitsandbytes()
    for library in ("peft", "trl.trainer.utils", "transformers.models.llama.modeling_llama"):
        importlib.import_module(library)  # once, and not in every fork
    zero.BUCKET_ELEMENTS = 4096
    gc.collect = lambda *_: 0  # DeepSpeed calls it for each line of its memory log
    for leg, size in enumerate(SIZES):
        process = partial(multiprocessing.get_context("fork").Process, target=_rank, daemon=True)
        processes = [process(args=(UPath(sys.argv[1]), leg, rank)) for rank in range(size)]
        for own in processes:
            own.start()
        for own in processes:
            own.join()
            assert own.exitcode == 0
