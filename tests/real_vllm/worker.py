"""What the tests do in vLLM's own environment. Each call runs in a fork, since a process can hold only one engine."""

import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection
from operator import attrgetter
from pickle import dumps, loads

import torch
import torch.distributed as dist

from rloom.records import SamplingSeed
from rloom.rollout import vllm_engine
from rloom.rollout.stopping import StopCriteria


def start(setup):
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return vllm_engine.VllmSampler(setup, torch.device("cpu"))


def sample(setup, prompts, manifest=None, tensors=None):
    """Two completions for each prompt, and their log-probs as a whole. Given weights arrive after a first rollout."""
    sampler, share = start(setup), list(enumerate(prompts))
    if manifest:
        sampler.set_manifest(manifest)
        list(
            sampler.generate(share, 1, SamplingSeed(0, 0))
        )  # so that the cache holds what the old weights made of them
        sampler.load_weights(lambda empty: (own.copy_(sent) for own, sent in zip(empty, tensors, strict=True)))
    groups = sorted(sampler.generate(share, 2, SamplingSeed(0, 1)), key=lambda group: group.position)
    return groups, sampler.logprobs([(g.prompt.token_ids, c.token_ids) for g in groups for c in g.completions])


def sample_with_and_without_stop_strings(setup, prompts, manifest, tensors):
    """For each, the completions and how many requests vLLM still held as each group came. Weights arrive between."""
    sampler, rollouts = start(setup), []
    sampler.set_manifest(manifest)
    for _ in range(2):
        sampler.load_weights(lambda empty: (own.copy_(sent) for own, sent in zip(empty, tensors, strict=True)))
        groups, held = [], []
        for group in sampler.generate(list(enumerate(prompts)), 3, SamplingSeed(0, 1)):
            groups.append(group)
            held.append(sampler._engine.get_num_unfinished_requests())
        rollouts.append(([c for g in sorted(groups, key=lambda group: group.position) for c in g.completions], held))
        sampler._setup = replace(setup, stop_strings=())
        sampler._stops = StopCriteria(sampler._tokenizer, setup.sampling["stop_token_ids"], ())
    return rollouts


def sample_whole_and_in_steps(setup, prompts, max_tokens):
    """The groups of one rollout, and those of the same prompts when they are carried from step to step."""
    sampler, share, finished, carried = start(setup), list(enumerate(prompts)), [], []
    whole = list(sampler.generate(share, 3, SamplingSeed(0, 1)))
    for step in range(1, 1 + math.ceil(setup.sampling["max_tokens"] / max_tokens)):
        sampler.start(share * (step == 1), 3, SamplingSeed(0, step), carried, max_tokens)
        finished += sampler.take(0, 1)
        carried = sampler.finish()
    return [sorted(groups, key=lambda group: group.prompt.row) for groups in (whole, finished)]


def configure(setup, names):
    """These dotted attributes of vLLM's config."""
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(setup.arguments["tensor_parallel_size"])}
    config = vllm_engine.engine_config(setup)
    return {name: attrgetter(name)(config) for name in names}


def accepted(settings):
    """For each set of sampling values, whether vLLM takes it as it is."""
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError

    def is_accepted(values):
        try:
            params = SamplingParams(**values)
        except VLLMValidationError:
            return False
        return all(getattr(params, name) == value for name, value in values.items())

    return [is_accepted(values) for values in settings]


def _answer(call):
    name, arguments = loads(call)
    return dumps(globals()[name](*arguments))


if __name__ == "__main__":
    vllm_engine._import_vllm()
    import vllm.v1.engine.llm_engine  # noqa: F401 (once, for all forks)

    torch.set_num_threads(1)
    tests = Connection(int(sys.argv[1]))
    while call := tests.recv_bytes():
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            answer = fork.submit(_answer, call)
            tests.send((answer.exception(), None if answer.exception() else answer.result()))
            if answer.exception():
                print(answer.exception().__cause__, file=sys.stderr)
