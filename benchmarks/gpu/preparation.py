"""Writes the GPU benchmark's inputs. It runs as a process of its own, so that the benchmark holds no GPU memory."""

import argparse
import itertools
import json
import platform
import statistics
import string
import sys
import traceback
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)

from benchmarks import floor
from benchmarks.gpu.results import write_json
from benchmarks.gpu.workloads import WORKLOADS, Workload, small
from cluster.placement import place
from rloom import gpus
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.planning.choice import choose
from rloom.planning.estimate import Estimate, Planner
from rloom.planning.models import forward_flops, training_factor
from rloom.planning.supply import DEFAULT_GPU, GIB, Cluster, Node, find_gpu

_SPACE = "\u0120"  # as a byte-level tokenizer writes it
_PIECES = ("<|endoftext|>", "<|padding|>", _SPACE, *string.ascii_lowercase)
_EOS, _PAD = 0, 1


def model_config(workload: Workload, **changes: Any) -> PreTrainedConfig:
    special = {"bos_token_id": _EOS, "eos_token_id": _EOS, "pad_token_id": _PAD}
    return AutoConfig.for_model(**workload.architecture, **special, **changes)


def stop_ids(workload: Workload) -> list[int]:
    every, size = workload.tokens_per_stop_token, workload.architecture["vocab_size"]
    return list(range(_EOS, size, every or size))


def word_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Nearly every token is a word with its leading space, so a reward model reads as many tokens as were sampled.

    It is a byte-level BPE, since transformers loads any tokenizer of a Qwen2 model as one.
    """
    words = list(itertools.islice(_words(), size - len(_PIECES)))
    vocabulary = {token: id_ for id_, token in enumerate([*_PIECES, *words])}
    core = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_PIECES[_EOS], pad_token=_PIECES[_PAD])


def _words() -> Iterator[str]:
    for length in itertools.count(1):
        yield from (_SPACE + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=length))


def write_workload(workload: Workload, folder: Path, device: torch.device) -> Path:
    """Write the models and the prompts. Returns the config, which states the work and leaves all else at default."""
    tokenizer = word_tokenizer(workload.architecture["vocab_size"])
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:  # a CPU takes ten seconds to draw a billion weights
        policy = AutoModelForCausalLM.from_config(model_config(workload), dtype=dtype)
    policy.generation_config.eos_token_id = stop_ids(workload)
    built, reward = {"policy": policy}, {"reward_funcs": ["benchmarks.gpu.workloads:distinct_words"]}
    if workload.has_reward_model:
        with device:
            architecture = model_config(workload, num_labels=1)
            built["reward"] = AutoModelForSequenceClassification.from_config(architecture, dtype=dtype)
        reward = {"reward_model_name_or_path": str(folder / "reward")}
    for name, model in built.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    random, count = np.random.default_rng(0), workload.steps * workload.prompts_per_step
    words = np.setdiff1d(np.arange(len(_PIECES), len(tokenizer)), stop_ids(workload))
    lengths = random.integers(*workload.prompt_lengths, size=count, endpoint=True)
    prompts = (tokenizer.decode(random.choice(words, length).tolist()) for length in lengths)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))

    settings = {
        "model_name_or_path": str(folder / "policy"),
        "dataset_name": str(folder / "prompts.jsonl"),
        **reward,
        "prompts_per_step": workload.prompts_per_step,
        "num_generations": workload.num_generations,
        "max_completion_length": workload.max_completion_length,
        "max_steps": workload.steps,
        "shuffle_dataset": False,  # so that both systems have the same prompts in each step
        "save_strategy": "no",
    }
    (config := folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return config


def describe_machine(device: torch.device) -> dict[str, Any]:
    """The peak is the maker's figure. For a device that the planner does not know, a large product stands in."""
    cuda = device.type == "cuda"
    name, dtype = (torch.cuda.get_device_name(), "bfloat16") if cuda else ("CPU", "float32")
    kind, measured = find_gpu(name), floor.product_rate(device, getattr(torch, dtype), seconds=0.5)
    return {
        "device": name,
        "driver": gpus.probe_node().driver,
        "gpu_memory": torch.cuda.get_device_properties(0).total_memory if cuda else None,
        "cpu_cores": psutil.cpu_count(),
        "peak_flops": kind.peak_flops(dtype) if kind else measured,
        "matmul_flops": measured,
        "versions": {"python": platform.python_version(), "torch": torch.__version__}
        | {package: version(package) for package in ("transformers", "trl", "deepspeed", "ray")},
    }


def plan(workload: Workload, config: Path, machine: dict[str, Any]) -> dict[str, Any]:
    """The planner's estimates, and the work's FLOPs by its count. On a CPU the estimates are those for an H100."""
    kind = find_gpu(machine["device"]) or DEFAULT_GPU
    cluster = Cluster((Node(1),), gpu_memory=machine["gpu_memory"] or int(kind.gib * GIB), gpu=kind)

    def estimate(prompt_length: int) -> Estimate:
        longest = prompt_length + workload.max_completion_length
        planner = Planner(load_config(RlooConfig, config), place, longest, workload.mean_completion_length)
        return choose(planner, cluster).estimate

    # The planner takes all prompts to be the longest, which is right only for memory.
    prompt_length = round(statistics.mean(workload.prompt_lengths))
    usual, largest = estimate(prompt_length), estimate(max(workload.prompt_lengths))
    assert usual.timing is not None
    return {
        "estimate": {
            "device": kind.name,
            "step_time": usual.timing.step,
            "phases": usual.timing.phases,
            "peak_gpu_memory": largest.gpus[0].need,
        },
        "flops_per_token": _flops_per_token(usual, prompt_length, workload),
    }


def _flops_per_token(estimate: Estimate, prompt_length: int, workload: Workload) -> dict[str, float]:
    """In all passes together, at the mean lengths. Padding, recomputation and a prompt's copies are no work."""
    shapes = {name: role.workload.shape for name, role in estimate.roles.items()}
    passes = dict.fromkeys(shapes, 1.0) | {"policy": 1 + training_factor(shapes["policy"])}  # it also samples
    samples, length = workload.num_generations, workload.mean_completion_length
    shortest, usual = (
        sum(passes[name] * forward_flops(shape, prompt_length, tokens, samples) for name, shape in shapes.items())
        for tokens in (1, length)
    )
    completion = (usual - shortest) / (samples * (length - 1))
    return {"prompt": (shortest - samples * completion) / prompt_length, "completion": completion}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--small", action="store_true")
    flags = parser.parse_args()
    if not flags.small and (error := gpus.torch_cuda_error()):
        sys.exit(f"Torch cannot use the GPU. The machine has {gpus.probe_node()}. The error is: {error}")
    device = torch.device("cpu" if flags.small else "cuda")
    write_json(flags.folder / "machine.json", machine := describe_machine(device))
    for name in flags.workloads:
        workload, folder = small(WORKLOADS[name]) if flags.small else WORKLOADS[name], flags.folder / name
        try:
            write_json(folder / "plan.json", plan(workload, write_workload(workload, folder, device), machine))
        except Exception:  # a workload can run without its estimates, and the other one without this one
            traceback.print_exc()


if __name__ == "__main__":
    main()
