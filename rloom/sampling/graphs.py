"""Replaying a decoding step as a CUDA graph, which spares the host a launch for each of its kernels."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class Replayer:
    """For a function whose inputs are tensors that keep their places for as long as `shapes` stays the same.

    It must not wait for the GPU, and running it twice must be the same as running it once.
    """

    def __init__(self) -> None:
        self._shapes: Hashable = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._output: Tensor | None = None

    def run(self, function: Callable[[], Tensor], shapes: Hashable) -> Tensor:
        if shapes != self._shapes:  # libraries set themselves up in a first call, which therefore cannot be recorded
            self._shapes, self._graph, self._output = shapes, None, None
            return function()
        if self._graph is None or self._output is None:
            self._graph = torch.cuda.CUDAGraph()
            # Other threads go on using CUDA meanwhile: NCCL's watchdog, and the one that writes a checkpoint.
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._output = function()
        self._graph.replay()
        return self._output.clone()
