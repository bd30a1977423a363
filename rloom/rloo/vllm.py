"""What the vLLM workers of an RLOO run are told."""

from typing import TYPE_CHECKING

from rloom.sampling.vllm_arguments import engine_arguments, sampling_arguments
from rloom.sampling.vllm_setup import VllmSetup

if TYPE_CHECKING:
    from rloom.rloo.setup import Setup


def vllm_setup(setup: "Setup", cuda: bool, sleeps: bool) -> VllmSetup:
    arguments = engine_arguments(setup.config, setup.policy, setup.longest_sequence, cuda, sleeps)
    return VllmSetup(arguments, sampling_arguments(setup.config, setup.stop_ids), setup.tokenizer_places, sleeps)
