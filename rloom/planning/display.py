"""Printing an estimate as tables, for `rloom plan`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from rloom.config.generation import GeneratingConfig
from rloom.config.loading import as_flags
from rloom.config.schema import TrainingConfig
from rloom.planning.deployment import MemoryUse
from rloom.planning.estimate import Estimate
from rloom.planning.memory import RolePlan
from rloom.planning.supply import DEFAULT_GPU, Cluster, gib
from rloom.planning.timing import Timing
from rloom.runs.terminal import say, show_table


def show_estimate(estimate: Estimate) -> None:
    say(f"rloom {estimate.config.command} on {_describe_cluster(estimate.cluster)}", "bold")
    if not estimate.roles:
        say("The job loads no model.")
        return
    show_table([_placement(name, role) for name, role in estimate.roles.items()])
    say("GiB per worker. Passes and sampling take turns, so the peak is less than the sum.")
    columns = {name: _memory(role) for name, role in estimate.roles.items()}
    parts = next(iter(columns.values()))
    show_table([{"memory": part} | {name: gib(column[part]) for name, column in columns.items()} for part in parts])
    show_table([*_uses("GPU", estimate.gpus), *_uses("host memory of node", estimate.hosts)])
    if estimate.timing:
        _show_timing(estimate, estimate.timing)
    for note in _notes(estimate):
        say(note)


def _show_timing(estimate: Estimate, timing: Timing) -> None:
    unit = "step" if isinstance(estimate.config, TrainingConfig) else f"batch of {_counted(timing.rows, 'row')}"
    kind = estimate.cluster.gpu or DEFAULT_GPU
    assumed = "" if estimate.cluster.gpu else " (`--gpu` names another kind)"
    say(f"Estimated seconds per {unit}, at the speed of the {kind.name}{assumed}. Phases may overlap.")
    phases = {phase.replace("_", " "): seconds for phase, seconds in timing.phases.items() if seconds}
    show_table([{name: f"{seconds:.2f}" for name, seconds in (phases | {"step": timing.step}).items()}])
    say("Each role's estimated idle share of that time:")
    show_table([{name: f"{share:.0%}" for name, share in timing.idle.items()}])


def _describe_cluster(cluster: Cluster) -> str:
    nodes = _counted(len(cluster.nodes), "node")
    if not cluster.gpus:
        return f"{nodes} without GPUs"
    size = f" of {gib(cluster.gpu_memory)} GiB" if cluster.gpu_memory else ""
    return f"{nodes} with {_counted(cluster.gpus, 'GPU')}{size}"


def _placement(name: str, role: RolePlan) -> dict[str, str]:
    shape, settings = role.workload.shape, role.layout.role
    trained = f"\n{shape.trainable:,} trained" if 0 < shape.trainable < shape.parameters else ""
    gpus = [gpu for gpu in role.gpus if gpu is not None]
    return {
        "role": name,
        "parameters": f"{shape.parameters:,}{trained}",
        "workers": str(len(role.gpus)),
        "nodes": _ranges(role.nodes),
        "GPUs": _ranges(gpus) or "CPU",
        "ZeRO": f"{settings.zero_stage}"
        + ("" if settings.offload in ("none", "auto") else f", offload {settings.offload}"),
        "dtype": ", ".join(filter(None, (role.layout.dtype, role.workload.quantization))),
    }


def _memory(role: RolePlan) -> dict[str, int]:
    memory = role.memory
    return {
        "weights": memory.state.weights,
        "gradients": memory.state.gradients,
        "optimizer": memory.state.optimizer,
        "activations": memory.activations,
        "KV cache": memory.kv_cache,
        "gathered weights": memory.gathered,
        "buffers": memory.buffers,
        "peak": memory.peak,
        "host memory": memory.host,
    }


def _uses(place: str, uses: Sequence[MemoryUse]) -> Iterator[dict[str, str]]:
    """Yield the table's rows for GPUs or nodes. Neighbours that are alike share a row."""
    for (roles, need, available), alike in itertools.groupby(uses, lambda use: (use.roles, use.need, use.supply)):
        yield {
            "where": f"{place} {_ranges(use.number for use in alike)}",
            "roles": ", ".join(roles),
            "need, GiB": gib(need),
            "usable, GiB": "unknown" if available is None else gib(available),
        }


def _notes(estimate: Estimate) -> Iterator[str]:
    config, main = estimate.config, next(iter(estimate.roles.values()))
    load = main.workload.passes or main.workload.sampling[0]
    samples = isinstance(config, GeneratingConfig) and bool(load.completion)
    texts, key, tokens = (
        ("Prompts", "max_prompt_length", load.prompt) if samples else ("Texts", "max_length", load.longest)
    )
    unlimited = not (getattr(config, key, None) or getattr(config, "max_length", None))
    hint = f" Set `{key}` to plan for another length." if unlimited and hasattr(config, key) else ""
    yield f"{texts} are taken to have {tokens} tokens, since no data was read.{hint}"
    if samples and estimate.timing:
        yield f"Completions count for memory at {load.completion} tokens, and for time as spread evenly up to that."
    if getattr(config, "reward_funcs", None) or getattr(config, "eval_reward_funcs", None):
        yield "Reward functions run in CPU workers, whose memory and time are not counted."
    if estimate.gpus:
        yield "GPU memory and times are estimates that no GPU has checked."
    if estimate.sizes:
        yield f"Fitted to the GPUs' memory: {as_flags(estimate.sizes)}"
    if estimate.gpus and estimate.cluster.gpu_memory is None:
        yield "GPU memory is not checked, and no layout or size is chosen by it, since its size is unknown."
        yield "Give `--gpu_memory`, or `--gpu`."
    if any(use.supply is None for use in estimate.hosts):
        yield "Host memory is not checked, since its size is unknown. Give `--host_memory`."


def _ranges(numbers: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda entry: entry[1] - entry[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
