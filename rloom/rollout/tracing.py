"""Replaying a decoding step from a trace on a CPU, where Python can take as long as a small model's arithmetic."""

import itertools
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rloom import fast_paths
from rloom.errors import first_line
from rloom.rollout.graphs import Step

log = logging.getLogger(__name__)

# Tracing costs about what this many replays save. A rollout must have run so long, and be able to run as long again.
_STEPS_BEFORE_TRACING = 32


class TraceRunner:
    """One trace of a rollout's decoding step, for all its shapes. The step must be harmless to run twice.

    A trace calls the same kernels in the same order, so it changes no bit of a result. The first replay, and the first
    with another number of sequences, are trials of that. A model whose Python reads a tensor's value or size is not
    traced, since the trace would keep that one answer. `obstacle` then says why, and all later steps are plain.
    """

    def __init__(self) -> None:
        enabled = fast_paths.is_enabled("traced_decoding")
        self.obstacle = None if enabled else "`disabled_fast_paths` names `traced_decoding`"
        self.replays = 0
        self.end_rollout()

    def start_rollout(self, model: nn.Module, max_new_tokens: int) -> None:
        self._weights = list(itertools.chain(model.parameters(), model.buffers()))
        self._is_wanted = max_new_tokens > 2 * _STEPS_BEFORE_TRACING

    def end_rollout(self) -> None:
        """Drop the trace. The next rollout may use another adapter."""
        self._trace: Any = None
        self._steps, self._is_wanted = 0, False
        self._tried: set[int] = set()

    def run(self, step: Step, inputs: Sequence[Tensor]) -> Tensor:
        """Run the step. `inputs` are all tensors that it reads but the model's, in the same order each time."""
        self._steps += 1
        if self.obstacle is not None or not self._is_wanted or self._steps <= _STEPS_BEFORE_TRACING:
            return step()
        sequences = len(inputs[0])
        if self._trace is not None and (len(self._tried) == 2 or sequences in self._tried):
            return self._replay(inputs)
        try:
            self._trace = self._trace or self._record(step, inputs)
            replayed = self._replay(inputs)
        except Exception as error:  # an error of the step itself is raised again below
            self._disable(f"tracing failed: {first_line(error)}")
            return step()
        self._tried.add(sequences)
        plain = step()  # this overwrites what the replay wrote
        if not torch.equal(replayed, plain):
            self._disable("a replayed step differed from a plain one")
        return plain

    def _record(self, step: Step, inputs: Sequence[Tensor]) -> Any:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", torch.jit.TracerWarning)
            torch.jit.TracerWarning.ignore_lib_warnings()
            # The tracer knows its inputs by identity, wherever the step finds them.
            trace = torch.jit.trace(lambda *_: step(), (*inputs, *self._weights), check_trace=False)
        for warning in caught:
            if issubclass(warning.category, torch.jit.TracerWarning):
                raise RuntimeError(f"{warning.filename}:{warning.lineno} reads a tensor's value or size.")
        # Each layer works out the same sizes and views. Torch's own optimiser would drop the repeats too, but it may
        # also fuse kernels, which changes their rounding.
        for name in ("inline", "constant_propagation", "constant_pooling", "cse", "dce"):
            getattr(torch._C, f"_jit_pass_{name}")(trace.graph)
        return trace

    def _replay(self, inputs: Sequence[Tensor]) -> Tensor:
        self.replays += 1
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            return self._trace(*inputs, *self._weights)

    def _disable(self, obstacle: str) -> None:
        self.obstacle, self._trace = obstacle, None
        log.debug("Decoding continues without a trace, because %s.", obstacle.rstrip("."))
