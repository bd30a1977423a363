"""How the native sampler's time and memory grow with the samples of a prompt, and what a lone survivor's token costs.

    python -m benchmarks.decoding WORKLOAD.yaml [--samples 4 8 16 32] [--steps 3] [--survivor-at 4096]

It samples the workload's first steps in this process, on a GPU if there is one. The survivor is the last of a whole
group that has reached that length. It is compared with a sequence that never had siblings, in the same decoder and in
transformers' own cache.
"""

import argparse
import statistics
import time
from collections.abc import Sequence

import numpy as np
import torch

from rloom.algorithms.rl.setup import prepare
from rloom.allocator import keep_freed_memory
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.config.roles import Hardware, resolve_trained
from rloom.data.splits import prompts_for_step
from rloom.models.causal import CausalLM, ForwardMode, choose_forward_mode
from rloom.models.loading import load_policy
from rloom.models.packing import Row
from rloom.records import Prompt, SamplingSeed
from rloom.rollout.decoders import DecoderFactory
from rloom.rollout.sampler import Sampler

_TIMED_TOKENS = 200


def measure_steps(
    model: CausalLM, sampler: Sampler, steps: Sequence[Sequence[Prompt]], samples: int
) -> tuple[float, float, float]:
    """Return the means over the steps of the seconds, the generated tokens, and the peak bytes of the cache."""
    results, sizes, output_layer = [], [], model.pretrained.get_output_embeddings()
    with output_layer.register_forward_hook(lambda *_: sizes.append(sampler.decoders.cache_bytes)):
        for step, prompts in enumerate(steps, 1):
            start = time.perf_counter()
            groups = sampler.sample(list(enumerate(prompts)), samples, SamplingSeed(0, step))
            tokens = sum(len(completion.token_ids) for group in groups for completion in group.completions)
            results.append((time.perf_counter() - start, tokens, max(sizes)))
            sizes.clear()
    return tuple(np.mean(results, axis=0))


@torch.no_grad()
def survivor_seconds(decoders: DecoderFactory, prompt: Prompt, samples: int, length: int) -> float:
    """Return the median time of a token of the last of so many samples, which have all reached this length."""
    rows, times = [Row(prompt.token_ids, [np.resize(prompt.token_ids, length)] * samples)], []
    with decoders.open(rows, _TIMED_TOKENS + 1) as decoder:
        logits = decoder.admit(rows)[-1:]
        decoder.keep(np.array([samples - 1]))
        for _ in range(_TIMED_TOKENS):
            start = time.perf_counter()
            logits = decoder.step(logits.argmax(dim=1))
            logits[0, 0].item()
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", help="a config of `rloom rloo`")
    parser.add_argument("--samples", type=int, nargs="*", default=[4, 8, 16, 32])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--survivor-at", type=int, default=4096, help="0 leaves the survivor out")
    flags = parser.parse_args()

    keep_freed_memory()  # as a worker does
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    setup, data = prepare(load_config(RlooConfig, flags.workload))
    on_gpu = device.type == "cuda"
    config = resolve_trained(setup.config, "policy", Hardware(1, on_gpu, on_gpu))
    weights = load_policy(setup.policy, config, device, config.seed, keeps_initial_adapter=False)
    model = CausalLM(weights, config.temperature).to(device)
    longest = max(setup.longest_sequence, flags.survivor_at + _TIMED_TOKENS)
    if reason := choose_forward_mode(model, model, longest, device):
        parser.error(f"This measures the paged cache, but the model {reason}.")
    sampler = Sampler(model, setup.tokenizer(), config, setup.stop_ids, device)
    steps = [prompts_for_step(data.train.prompts, step + 1, config) for step in range(flags.steps)]

    print(f"{'K':>4} {'tokens':>8} {'seconds':>8} {'per sample':>11} {'cache, MiB':>11} {'per sample':>11}")
    for samples in flags.samples:
        seconds, tokens, peak = measure_steps(model, sampler, steps, samples)
        sequences, peak = samples * len(steps[0]), peak / 2**20
        times = f"{seconds:8.2f} {seconds / sequences:11.3f}"
        print(f"{samples:4} {tokens:8.0f} {times} {peak:11.1f} {peak / sequences:11.2f}", flush=True)

    if flags.survivor_at:
        survivor, alone = (
            survivor_seconds(sampler.decoders, steps[0][0], samples, flags.survivor_at)
            for samples in (config.num_generations, 1)
        )
        model.set_mode(ForwardMode.PADDED)
        plain = survivor_seconds(sampler.decoders, steps[0][0], 1, flags.survivor_at)
        print(f"At token {flags.survivor_at}, the last of {config.num_generations} takes {1e3 * survivor:.2f} ms.")
        for name, seconds in (("An unshared sequence", alone), ("One in transformers' cache", plain)):
            print(f"{name} takes {1e3 * seconds:.2f} ms, so the survivor takes {survivor / seconds:.2f}x that.")


if __name__ == "__main__":
    main()
