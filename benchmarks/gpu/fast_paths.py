"""Times a training pass and a decoding step with each fast path on and off, in one process and without Ray.

Whole runs would take too long for that, and most of their time does not depend on any one path.
"""

import argparse
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu.results import write_json
from benchmarks.gpu.workloads import WORKLOADS, Workload, small
from rloom import fast_paths
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.errors import first_line
from rloom.models.causal import CausalLM, ForwardMode, choose_forward_mode
from rloom.models.packing import Row, pack, pad
from rloom.rollout.decoders import DecoderFactory

_PASSES = 3  # that are timed, after one that warms up
_STEPS_AT_ONCE = 8  # as many as the sampler takes on a GPU before it waits
_WARM_UP_ROUNDS, _ROUNDS = 5, 5  # of so many decoding steps. A CPU records its trace after 32.

Work = Literal["training pass", "decoding step"]


@dataclass(frozen=True)
class Switch:
    """A fast path, and the work that shows its gain."""

    path: str  # a name for `disabled_fast_paths`, or `cuda_graphs`
    workload: str
    work: Work
    device: str | None = "cuda"  # the only kind that has it
    without: tuple[str, ...] = ()  # paths that would take its place, and so are off in both timings


SWITCHES = (
    Switch("packing", "long", "training pass", None),
    Switch("head_kernels", "long", "training pass"),
    Switch("varlen_attention", "long", "training pass"),
    Switch("efficient_attention", "long", "training pass", without=("varlen_attention",)),
    Switch("packing", "long", "decoding step", None),
    Switch("paged_attention", "long", "decoding step"),
    Switch("cuda_graphs", "long", "decoding step"),
    Switch("traced_decoding", "long", "decoding step", "cpu"),
    Switch("packing", "hybrid", "training pass", None),
    Switch("recurrent_kernels", "hybrid", "training pass"),
    Switch("packing", "hybrid", "decoding step", None),
)


class Timer:
    """A workload's policy, and a step's worth of random tokens at that workload's lengths."""

    def __init__(self, workload: Workload, folder: Path, device: torch.device) -> None:
        self._config_file, self._device = folder / "config.yaml", device
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        policy: Any = AutoModelForCausalLM.from_pretrained(folder / "policy", dtype=dtype)
        # Without checkpointing, a padded group at full length would not fit.
        self._model = CausalLM(policy.to(device), temperature=1.0, checkpointing=True)
        self._rows = random_rows(workload)
        self._longest = max(workload.prompt_lengths) + workload.max_completion_length
        self.seconds = cache(self._seconds)

    def _seconds(self, work: Work, off: tuple[Any, ...]) -> float:
        fast_paths.set_disabled(path for path in off if path != "cuda_graphs")
        fallback = choose_forward_mode(self._model, self._model, self._longest, self._device)
        if fallback and "packing" not in off:
            raise RuntimeError(f"The model {fallback}.")
        return self._training_pass() if work == "training pass" else self._decoding_step("cuda_graphs" not in off)

    def _training_pass(self) -> float:
        """Time the forward and backward pass of the first group."""
        model, rows = self._model, self._rows[:1]

        def run() -> None:
            is_packed = model.mode is ForwardMode.PACKED
            batch = pack(rows, self._device, model.last_layer) if is_packed else pad(rows, self._device)
            model(batch=batch)[0].sum().backward()
            model.zero_grad()

        return self._median(run, 1, _PASSES)

    @torch.no_grad()
    def _decoding_step(self, graphs: bool) -> float:
        """Time one more token of all the completions."""
        config = load_config(RlooConfig, self._config_file, {"rollout.cuda_graphs": None if graphs else False})
        decoders = DecoderFactory(self._model, config, self._device)
        with decoders.open(self._rows, _STEPS_AT_ONCE * (_WARM_UP_ROUNDS + _ROUNDS)) as decoder:
            tokens = decoder.admit(self._rows).argmax(dim=-1)

            def run() -> None:
                for _ in range(_STEPS_AT_ONCE):
                    decoder.step(tokens)

            return self._median(run, _WARM_UP_ROUNDS, _ROUNDS) / _STEPS_AT_ONCE

    def _median(self, run: Callable[[], None], warm_ups: int, repeats: int) -> float:
        ends = []
        for _ in range(warm_ups + repeats):
            run()
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())
        return statistics.median(np.diff(ends[warm_ups - 1 :]).tolist())


def random_rows(workload: Workload) -> list[Row]:
    random, vocabulary = np.random.default_rng(0), workload.architecture["vocab_size"]

    def tokens(length: int) -> Any:
        return random.integers(vocabulary, size=length, dtype=np.int32)

    prompts = random.integers(*workload.prompt_lengths, size=workload.prompts_per_step, endpoint=True)
    shape = workload.prompts_per_step, workload.num_generations
    completions = random.geometric(1 / (workload.tokens_per_stop_token or vocabulary), shape)
    return [
        Row(tokens(prompt), [tokens(min(length, workload.max_completion_length)) for length in lengths])
        for prompt, lengths in zip(prompts, completions, strict=True)
    ]


def timings(workload: Workload, folder: Path, device: torch.device) -> Iterator[dict[str, Any]]:
    """Yield, for each of the workload's fast paths that this device has, its seconds on and off, or else an error."""
    switches = [s for s in SWITCHES if s.workload == workload.name and s.device in (None, device.type)]
    if not switches:
        return
    timer = Timer(workload, folder, device)
    for switch in switches:
        timing: dict[str, Any] = {"path": switch.path, "workload": workload.name, "work": switch.work}
        try:
            timing["on"] = timer.seconds(switch.work, switch.without)
            timing["off"] = timer.seconds(switch.work, tuple(sorted([switch.path, *switch.without])))
        except Exception as error:  # the other paths can still be timed
            timing["error"] = f"{type(error).__name__}: {first_line(error)}"
        yield timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--small", action="store_true")
    flags = parser.parse_args()
    device, done = torch.device("cpu") if flags.small else torch.device("cuda", 0), []
    # A path that fails its start-up trial says so in a warning, and is then off in both of its timings.
    logging.getLogger("rloom").addHandler(warnings := BufferingHandler(capacity=2**20))
    for name in flags.workloads:
        for timing in timings(small(WORKLOADS[name]) if flags.small else WORKLOADS[name], flags.folder / name, device):
            done.append(timing)
            messages = list(dict.fromkeys(record.getMessage() for record in warnings.buffer))
            write_json(flags.folder / "fast_paths.json", {"timings": done, "warnings": messages})


if __name__ == "__main__":
    main()
