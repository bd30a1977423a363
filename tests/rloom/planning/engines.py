"""Real engines, with the bytes of their tensors beside the planner's figures. As a script, it is one rank."""

import gc
import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from jobs.plan import place
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.engine import zero
from rloom.engine.engine import Engine, TrainingEngine
from rloom.engine.ranks import Ranks
from rloom.models.causal import CausalLM
from rloom.models.loading import load_causal, load_policy, loading_causal
from rloom.models.packing import Row, pad
from rloom.models.spec import ModelSpec
from rloom.planning.estimate import Planner
from rloom.planning.footprint import model_state
from rloom.planning.supply import Cluster, Node
from tests import tiny

LORA = {"use_peft": True, "lora_r": 8, "lora_target_modules": "all-linear"}
_TENSORS = (torch.Tensor, torch.nn.Parameter)


def save_model(folder):
    return tiny.save(folder, tiny.causal(hidden_size=128, intermediate_size=192))


def _live_bytes():
    """Of every storage that a tensor made since `gc.freeze` holds, each once."""
    gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), _TENSORS)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    return sum({(storage := tensor.untyped_storage()).data_ptr(): storage.nbytes() for tensor in tensors}.values())


def on_a_copy(all_reduce):
    """Gloo's thread lets go of a tensor only after it has woken the caller, which on a busy machine may be long after.

    Stage 0 reduces a flat copy of all the gradients, which would then count. So gloo gets one that is emptied here.
    """

    def reduce(tensor, *args, **options):
        if options.get("async_op"):
            return all_reduce(tensor, *args, **options)
        copy = tensor.detach().clone()
        all_reduce(copy, *args, **options)
        tensor.detach().copy_(copy)
        copy.untyped_storage().resize_(0)
        return None

    return reduce


def compare(model, name, settings, ranks):
    """Planned and measured bytes of the role `name`: its state at its most, and what gathering it adds."""
    shared = {"model_name_or_path": model, "reward_funcs": "a:b", "max_completion_length": 8, "max_steps": 2}
    config = load_config(RlooConfig, shared, settings, {f"{name}.workers": ranks.size})
    estimate = Planner(config, place).estimate(Cluster((Node(0),)))
    plan = estimate.roles[name]
    device, host = model_state(plan.workload.shape, plan.layout, plan.workload.quantization)
    planned = {"state": device.total + host.total, "gathered": plan.memory.gathered}

    zero.import_deepspeed()
    gc.freeze()
    # The plan counts the bucket as a buffer. At its real size it would dwarf a small model's state.
    with (
        mock.patch.object(zero, "BUCKET_ELEMENTS", 64),
        mock.patch.object(dist, "all_reduce", on_a_copy(dist.all_reduce)),
    ):
        measured = _measure(estimate.config, name, ranks)
    return {part: (planned[part], size) for part, size in measured.items()}


def _measure(config, name, ranks):
    spec, role = ModelSpec(config.model_name_or_path), getattr(config, name)
    batch = pad([Row(np.ones(2, np.int32), [np.ones(2, np.int32)])], ranks.device)
    with loading_causal(spec, config, role, ranks):
        if name == "policy":
            module = CausalLM(load_policy(spec, config, ranks.device, 0, False), 1.0)
        else:
            module = CausalLM(load_causal(spec, config, ranks.device), 1.0)
    if name != "policy":
        engine = Engine(module, role, config.dtype, ranks)
        measured = {"state": _live_bytes()}
        engine.close()
        return measured

    engine, sizes = TrainingEngine(module, role, config.dtype, ranks, config), []
    optimizer = engine._deepspeed.optimizer
    getattr(optimizer, "optimizer", optimizer).register_step_pre_hook(lambda *_: sizes.append(_live_bytes()))
    for _ in range(2):  # the first update makes Adam's moments
        engine.backward(engine(batch=batch)[0].sum())
        sizes.append(_live_bytes())
        engine.step()
    measured = {"state": max(sizes)}
    if role.zero_stage == 3 and not config.quantization:
        idle = _live_bytes()
        with engine.gathered():
            measured["gathered"] = _live_bytes() - idle
    engine.close()
    return measured


if __name__ == "__main__":
    folder, rank, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0", GLOO_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"store-{size}"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    own, cases = Ranks(rank, size, torch.device("cpu")), json.loads((folder / "cases.json").read_text())
    results = {key: compare(str(folder / "model"), *case, own) for key, case in cases.items()}
    (folder / f"{rank}-of-{size}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
