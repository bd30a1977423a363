"""The list of the doctor's checks, and the command line that chooses among them."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from rloom.config.files import parse_yaml
from rloom.errors import UserError, suggest

PURPOSE = "Test this machine or cluster: devices, kernels, collectives and a small real job."

Settings = dict[str, Any]  # a job's settings, by dotted key


@dataclass(frozen=True)
class Check:
    """One of the doctor's checks: what it tests, what it builds on, and how to avoid its failure."""

    name: str
    purpose: str
    avoided_by: Settings = field(default_factory=dict)
    advice: str = ""  # for a failure, besides any setting
    builds_on: tuple[str, ...] = ()  # the checks whose faults would fail this one too
    device: Literal["GPU", "CPU"] | None = None  # the only kind that has its path


def _without(path: str) -> Settings:
    return {"disabled_fast_paths": [path]}


def _of_kernel(name: str, purpose: str, builds_on: tuple[str, ...]) -> Check:
    return Check(name, purpose, _without(name), builds_on=builds_on, device="GPU")


_HEAD = ("fused_head", "head_kernels")
_TRAINING_PASS = (*_HEAD, "attention", "efficient_attention", "varlen_attention")
_ROLLOUT = (*_TRAINING_PASS, "decoding", "paged_attention", "traced_decoding")
_NETWORK = (
    "Check that the nodes reach each other at any port, and NCCL_SOCKET_IFNAME. Within a node, try NCCL_P2P_DISABLE=1, "
    "and give a container more shared memory. NCCL_DEBUG=INFO shows more."
)
CHECKS = {
    check.name: check
    for check in (
        Check("nodes", "each node's driver, devices and versions"),
        Check("fused_head", "log-probs without the full logits", _without("fused_head")),
        _of_kernel("head_kernels", "the output layer's Triton kernels", ("fused_head",)),
        Check("attention", "packed rows, with windows, sinks and soft caps", _without("packing"), builds_on=_HEAD),
        _of_kernel("efficient_attention", "torch's memory-efficient kernel", (*_HEAD, "attention")),
        _of_kernel("varlen_attention", "FlashAttention's variable-length kernel", (*_HEAD, "attention")),
        Check("decoding", "the native sampler and its paged cache", _without("packing"), builds_on=_TRAINING_PASS),
        _of_kernel("paged_attention", "the paged cache's Triton kernels", (*_TRAINING_PASS, "decoding")),
        Check(
            "traced_decoding",
            "decoding steps replayed from a trace on a CPU",
            _without("traced_decoding"),
            builds_on=(*_TRAINING_PASS, "decoding"),
            device="CPU",
        ),
        Check(
            "recurrent_layers",
            "recurrent and convolutional layers that share a prompt",
            _without("packing"),
            "Models without such layers need no change.",
            builds_on=(*_TRAINING_PASS, "decoding"),
        ),
        _of_kernel(
            "recurrent_kernels",
            "their kernels, from flash-linear-attention and causal-conv1d",
            (*_TRAINING_PASS, "decoding", "recurrent_layers"),
        ),
        Check(
            "cuda_graphs",
            "decoding steps replayed as CUDA graphs",
            {"rollout.cuda_graphs": False},
            builds_on=(*_ROLLOUT, "recurrent_layers", "recurrent_kernels"),
            device="GPU",
        ),
        Check(
            "quantization",
            "LoRA over NF4 and int8 weights",
            advice="Install a bitsandbytes that is built for torch's CUDA.",
            builds_on=(*_ROLLOUT, "cuda_graphs"),
        ),
        Check(
            "zero",
            "the gradient that DeepSpeed ZeRO applies",
            advice="If only some stages or kinds of offloading fail, choose another `policy.zero_stage` or `.offload`.",
            builds_on=(*_TRAINING_PASS, "all_reduce"),
        ),
        Check("all_reduce", "the sum over all devices, and its bandwidth", advice=_NETWORK),
        Check("weight_sync", "weights sent to dedicated samplers, and their bandwidth", {"rollout.workers": 0}),
        Check(
            "job",
            "a small RLOO run with partial rollouts, in which a worker is killed",
            builds_on=(*_ROLLOUT, "cuda_graphs", "zero", "all_reduce"),
        ),
        Check(
            "vllm",
            "vLLM's samples, before and after it gets new weights",
            {"rollout.engine": "native"},
            builds_on=(*_TRAINING_PASS, "zero", "weight_sync"),
        ),
    )
}


@dataclass(frozen=True)
class DoctorConfig:
    """The options of `rloom doctor`."""

    checks: Sequence[str] = tuple(CHECKS)
    output_dir: str | None = None
    timeout: float = 180
    gpus: int | None = None
    vllm_settings: Settings = field(default_factory=dict)

    def __post_init__(self) -> None:
        if unknown := [name for name in self.checks if name not in CHECKS]:
            hint = suggest(unknown[0], CHECKS) or f" The checks are {', '.join(CHECKS)}."
            raise UserError(f"There is no check `{unknown[0]}`.{hint}")
        if not 0 < self.timeout < math.inf:
            raise UserError(f"`timeout` is {self.timeout:g}. Give a number of seconds above 0.")
        if self.gpus is not None and self.gpus < 1:
            raise UserError(f"`gpus` is {self.gpus}. Give at least 1, or leave it out to test all that are free.")
        for key, value in self.vllm_settings.items():
            if not isinstance(value, dict):
                raise UserError(f"`{key}` takes a mapping, such as '{{name: value}}'.")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse_doctor_flags(arguments: Sequence[str]) -> list[Any]:
    """Parse the command line into the job's arguments, of which the config is the only one."""
    parser = _Parser(
        "rloom doctor",
        description=PURPOSE,
        epilog="checks:\n" + "\n".join(f"  {check.name:<21}{check.purpose}" for check in CHECKS.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--checks", nargs="+", metavar="NAME", help="Run only these. [all]")
    parser.add_argument(
        "--output_dir",
        "--output-dir",
        metavar="DIR",
        help="Where doctor.json goes. On a cluster, a folder that all nodes share, which lets the job span them.",
    )
    limit = f"The limit on one check; the two jobs get twice as long. [{DoctorConfig.timeout}]"
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help=limit)
    parser.add_argument("--gpus", type=int, metavar="N", help="Test so many GPUs, and wait for them. [all free ones]")
    parser.add_argument("--rollout.runtime_env", metavar="YAML", help="vLLM's own environment, as in `rloom rloo`.")
    parser.add_argument("--rollout.engine_kwargs", metavar="YAML", help="More arguments for `vllm.LLM`.")
    flags = vars(parser.parse_args(arguments))
    vllm = {key: parse_yaml(flags.pop(key), f"`--{key}`") for key in list(flags) if key.startswith("rollout.")}
    return [DoctorConfig(**flags, vllm_settings=vllm)]
