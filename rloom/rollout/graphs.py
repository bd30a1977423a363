"""Replaying a decoding step as a CUDA graph, which spares the host a launch for each of its kernels."""

import itertools
import logging
from collections.abc import Callable, Hashable
from functools import cached_property

import torch
from torch import Tensor, nn

from rloom.errors import first_line
from rloom.models.causal import CausalLM, ForwardMode

log = logging.getLogger(__name__)

# A graph is tied to its cache. A sampler keeps both between rollouts if the cache takes at most this share of its GPU.
KEPT_CACHE_SHARE = 0.1
_MOST_GRAPHS = 256  # kept between rollouts, which may each bring shapes of their own
_TRIAL_TOLERANCE = 0.01  # of the norm. The kernels are the same, and another token's result differs by about 1.

Step = Callable[[], Tensor]


class CudaGraphRunner:
    """One CUDA graph for each shape of a step whose inputs stay in place, and which can be run twice without harm.

    Each graph's first replay, and each rollout's, is a trial against the plain step. After a failed trial or capture,
    all steps are plain, and `obstacle` says why.
    """

    def __init__(self, device: torch.device, obstacle: str | None = None) -> None:
        self._device, self.obstacle = device, obstacle
        self.captures = self.replays = 0
        self._graphs: dict[Hashable, Step] = {}
        self._untried: set[Hashable] = set()
        self._addresses: list[int] = []
        self._is_new_rollout = True

    def start_rollout(self, model: nn.Module) -> None:
        """Begin a rollout, and drop the graphs if the model's tensors have moved.

        A graph follows weights that change in place, but not ones that have moved, as ZeRO-3's do when gathered.
        """
        addresses = [tensor.data_ptr() for tensor in itertools.chain(model.parameters(), model.buffers())]
        if addresses != self._addresses or len(self._graphs) > _MOST_GRAPHS:
            self.clear()
        self._addresses, self._is_new_rollout = addresses, True

    def can_keep(self, cache_bytes: int) -> bool:
        """Whether the graphs and a KV cache of this size may be kept until the next rollout."""
        return self.obstacle is None and cache_bytes <= KEPT_CACHE_SHARE * self._memory()

    def clear(self) -> None:
        self._graphs.clear()

    def run(self, step: Step, shapes: Hashable) -> Tensor:
        """Run the step, as a graph where possible. The result is valid only until the next call."""
        if self.obstacle is not None:
            return step()
        if shapes not in self._graphs:
            return self._capture(step, shapes)
        result = self._graphs[shapes]()
        self.replays += 1
        if shapes not in self._untried and not self._is_new_rollout:
            return result
        self._untried.discard(shapes)
        self._is_new_rollout = False
        replayed, plain = result.to(torch.float32, copy=True), step()  # this overwrites what the replay wrote
        if plain.isfinite().all() and not (replayed - plain).norm() <= _TRIAL_TOLERANCE * plain.float().norm():
            self._disable("a replayed step differed from a plain one")
        return plain

    def _capture(self, step: Step, shapes: Hashable) -> Tensor:
        try:
            result = self._warm_up(step)
            self._graphs[shapes] = self._record(step)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # an error of the step itself is raised again below
            waits = "synchronizing" in str(error)
            fault = "the model waits for the GPU within a pass" if waits else f"capture failed: {first_line(error)}"
        else:
            self.captures += 1
            self._untried.add(shapes)
            return result
        self._disable(fault)
        return step()

    def _disable(self, obstacle: str) -> None:
        self.obstacle = obstacle
        self.clear()
        log.warning("Decoding continues without CUDA graphs, because %s.", obstacle.rstrip("."))

    def _memory(self) -> int:
        return torch.cuda.get_device_properties(self._device).total_memory

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def _warm_up(self, step: Step) -> Tensor:
        """Run the step once on the capture's stream.

        Libraries set themselves up in a stream's first call, which therefore cannot be captured. A wait for the GPU
        raises here. Within a capture it would be a CUDA error.
        """
        previous_mode, previous_stream = torch.cuda.get_sync_debug_mode(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(previous_stream)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self._stream):
                return step()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
            previous_stream.wait_stream(self._stream)

    def _record(self, step: Step) -> Step:
        if not self._graphs:  # a pool ends with its last graph
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # The graphs can share their memory, since each result is read before the next replay. NCCL's watchdog keeps
        # using CUDA in a thread of its own. Torch would stay on the capture's stream if that failed.
        with (
            torch.cuda.stream(self._stream),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def graphs_for(model: CausalLM, device: torch.device, wanted: bool | None) -> CudaGraphRunner | None:
    """Return the graph runner that `rollout.cuda_graphs` asks for, or None if graphs are off or there is no GPU.

    The model's forward mode must have been chosen.
    """
    if wanted is False:
        return None
    obstacle = None
    if device.type != "cuda":
        obstacle = "the policy is not on a GPU"
    elif model.mode is not ForwardMode.PACKED:
        obstacle = "the model cannot be packed"
    elif getattr(model.pretrained.config.get_text_config(), "num_experts_per_tok", None):
        obstacle = "a captured mixture of experts may copy an expert for each token"
    if obstacle and wanted:
        log.warning("`rollout.cuda_graphs` has no effect, because %s.", obstacle)
    return CudaGraphRunner(device, obstacle) if device.type == "cuda" else None
