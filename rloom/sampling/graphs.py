"""Replaying a decoding step as a CUDA graph, which spares the host a launch for each of its kernels."""

import logging
from collections.abc import Callable, Hashable
from functools import cache

import torch
from torch import Tensor

from rloom.models.causal import CausalLM, Route

log = logging.getLogger(__name__)

# A graph is tied to its cache. A sampler keeps both between rollouts if the cache takes at most this share of its GPU.
KEPT_CACHE_SHARE = 0.1


class Replayer:
    """For a function whose inputs are tensors that keep their places for as long as `shapes` stays the same.

    Running it twice must be the same as running it once.
    """

    def __init__(self) -> None:
        self._shapes: Hashable = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._output: Tensor | None = None
        self._waits = False

    def run(self, function: Callable[[], Tensor], shapes: Hashable) -> Tensor:
        if self._waits:
            return function()
        if shapes != self._shapes:  # libraries set themselves up in a first call, which therefore cannot be recorded
            self._shapes, self._graph, self._output = shapes, None, None
            return self._rehearse(function)
        if self._graph is None or self._output is None:
            self._graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog goes on using CUDA meanwhile, in a thread of its own.
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._output = function()
        self._graph.replay()
        return self._output.clone()

    def _rehearse(self, function: Callable[[], Tensor]) -> Tensor:
        """A wait for the GPU within a recording would fail as a CUDA error, which passes for a lost device."""
        usual = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            return function()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
        finally:
            torch.cuda.set_sync_debug_mode(usual)
        self._waits = True
        _decline("the model waits for the GPU within a pass")
        return function()


def replayer_for(model: CausalLM, device: torch.device) -> Replayer | None:
    if device.type != "cuda":
        _decline("the policy is not on a GPU")
    elif model.route is not Route.PACKED:
        _decline("the model cannot be packed")
    elif getattr(model.pretrained.config.get_text_config(), "num_experts_per_tok", None):
        _decline("a recorded mixture of experts may copy an expert for each token")
    else:
        return Replayer()
    return None


@cache
def _decline(reason: str) -> None:
    log.warning("`rollout.cuda_graphs` has no effect, because %s.", reason)
