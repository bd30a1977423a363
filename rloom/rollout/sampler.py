"""The native sampler. Each draw depends only on its completion's own seed.

It obeys the run's settings alone: a model's generation config has no say.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from rloom.config.generation import GeneratingConfig
from rloom.data.detokenization import sampled_completion
from rloom.engine.ranks import to_device
from rloom.errors import RunError
from rloom.models.causal import CausalLM
from rloom.models.packing import Row
from rloom.records import Completion, Group, Prompt, SamplingSeed
from rloom.rollout.decoders import Decoder, DecoderFactory
from rloom.rollout.graphs import CudaGraphRunner
from rloom.rollout.stopping import StopCriteria, StopMatcher

_LEVELS = 3


class _Drafts:
    """The completions so far. Sequence n is sample n % `samples` of prompt n // `samples`."""

    def __init__(self, sequences: int, limit: int, stops: StopCriteria) -> None:
        self.tokens = np.zeros((sequences, limit), dtype=np.int32)  # what follows a completion's end means nothing
        self.logprobs = np.zeros((sequences, limit), dtype=np.float32)
        self.lengths = np.zeros(sequences, dtype=np.int64)
        self.ended = np.zeros(sequences, dtype=bool)
        self._matchers = [StopMatcher(stops) for _ in range(sequences)]

    def extend(self, live: NDArray[np.int64], tokens: NDArray[np.int64], logprobs: NDArray[np.float32]) -> None:
        index = live[:, None], self.lengths[live, None] + np.arange(tokens.shape[1])
        self.tokens[index], self.logprobs[index] = tokens, logprobs
        for sequence, drawn in zip(live.tolist(), tokens.tolist(), strict=True):
            matcher = self._matchers[sequence]
            self.ended[sequence] = matcher.read(drawn)
            self.lengths[sequence] = matcher.length


class Sampler:
    """The native sampler, which generates groups of completions from a `CausalLM` in this process."""

    def __init__(
        self,
        model: CausalLM,
        tokenizer: PreTrainedTokenizerBase,
        config: GeneratingConfig,
        stop_ids: Sequence[int],
        device: torch.device,
    ) -> None:
        self._model, self._tokenizer, self._config, self._device = model, tokenizer, config, device
        self._stops = StopCriteria(tokenizer, stop_ids, config.stop_strings)
        # Looking for finished sequences makes the host wait for a GPU, so there it is done every few tokens.
        self.tokens_between_checks = 1 if device.type == "cpu" else 8
        self.decoders = DecoderFactory(model, config, device)

    @property
    def graphs(self) -> CudaGraphRunner | None:
        return self.decoders.graphs

    def sample(self, prompts: Sequence[tuple[int, Prompt]], samples: int, seed: SamplingSeed) -> list[Group]:
        """Return one group for each (position in the step, prompt), in the order of their positions."""
        return sorted(self.generate(prompts, samples, seed), key=lambda group: group.position)

    @torch.no_grad()
    def generate(self, prompts: Sequence[tuple[int, Prompt]], samples: int, seed: SamplingSeed) -> Iterator[Group]:
        """Yield the groups of `sample`, each as soon as its last completion ends.

        If memory runs out, the unfinished ones start again in a smaller batch, with the same seeds.
        """
        unfinished = dict(enumerate(sorted(prompts, key=lambda entry: -len(entry[1].token_ids))))
        while keys := list(unfinished):
            try:
                for number, group in self._groups(list(unfinished.values()), samples, seed):
                    del unfinished[keys[number]]
                    yield group
            except torch.OutOfMemoryError:
                if not self.decoders.shrink([_row(prompt, samples) for _, prompt in unfinished.values()]):
                    raise

    def _groups(
        self, prompts: Sequence[tuple[int, Prompt]], samples: int, seed: SamplingSeed
    ) -> Iterator[tuple[int, Group]]:
        """Yield each finished group with its number in `prompts`."""
        generators = [seed.generator(position, sample) for position, _ in prompts for sample in range(samples)]
        drafts = _Drafts(len(generators), self._config.max_completion_length, self._stops)
        rows = [_row(prompt, samples) for _, prompt in prompts]
        with self.decoders.open(rows, self._config.max_completion_length) as decoder:
            for number in self._decode(decoder, rows, samples, generators, drafts):
                (position, prompt), sequences = prompts[number], range(number * samples, (number + 1) * samples)
                completions = (self._completion(prompt, drafts, n) for n in sequences)
                yield number, Group(position, prompt, tuple(completions))

    def _decode(
        self,
        decoder: Decoder,
        rows: list[Row],
        samples: int,
        generators: list[np.random.Generator],
        drafts: _Drafts,
    ) -> Iterator[int]:
        """Fill the drafts, and yield each prompt's number once its samples have ended. Another takes its place."""
        limit = self._config.max_completion_length
        live, admitted, logits = np.empty(0, dtype=np.int64), 0, list[Tensor]()
        while len(live) or admitted < len(rows):
            if newcomers := rows[admitted : admitted + decoder.room_for(rows[admitted:])]:
                logits.append(decoder.admit(newcomers))
                live = np.append(live, np.arange(admitted * samples, (admitted + len(newcomers)) * samples))
                admitted += len(newcomers)

            count = min(self.tokens_between_checks, limit - drafts.lengths[live].max())
            noise = noise_for([generators[n] for n in live], count, logits[0].shape[-1], self._device)
            drawn = [self._draw(torch.cat(logits) if len(logits) > 1 else logits[0], noise[:, 0])]
            for offset in range(1, count):
                drawn.append(self._draw(decoder.step(drawn[-1][0]), noise[:, offset]))
            tokens, logprobs = (torch.stack(parts, dim=1).cpu().numpy() for parts in zip(*drawn, strict=True))
            drafts.extend(live, tokens, logprobs)

            survivors = np.flatnonzero(~drafts.ended[live] & (drafts.lengths[live] < limit))
            if len(survivors) < len(live):
                decoder.keep(survivors)
                yield from np.setdiff1d(live // samples, live[survivors] // samples).tolist()
                live = live[survivors]
            logits = [decoder.step(to_device(tokens[survivors, -1], self._device))] if len(live) else []

    def _draw(self, logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = logits.softmax(dim=-1)
        if self._config.temperature == 0:
            tokens = logits.argmax(dim=-1)
        else:
            tokens = draw(truncate(probabilities, self._config.top_k, self._config.top_p), noise)
        return tokens, probabilities.gather(1, tokens[:, None]).squeeze(1).log()

    def _completion(self, prompt: Prompt, drafts: _Drafts, sequence: int) -> Completion:
        length = drafts.lengths[sequence]
        tokens, logprobs = drafts.tokens[sequence, :length].copy(), drafts.logprobs[sequence, :length].copy()
        if not np.isfinite(logprobs).all():
            raise RunError(f"The policy's logits are not finite on row {prompt.row}. Lower `learning_rate`.")
        return sampled_completion(self._tokenizer, prompt, tokens, bool(drafts.ended[sequence]), logprobs)


def _row(prompt: Prompt, samples: int) -> Row:
    return Row(prompt.token_ids, [prompt.token_ids[:0]] * samples)


def noise_for(generators: Sequence[np.random.Generator], tokens: int, vocabulary: int, device: torch.device) -> Tensor:
    """Return the noise for each generator's next `tokens` draws: [sequences, tokens, levels, children]."""
    shape = (tokens, _LEVELS, math.ceil(vocabulary ** (1 / _LEVELS)))
    # Drawn in double precision. A float32 draw is exactly 0 once in 2^23, and would win for the unlikeliest token.
    noise = np.stack([generator.standard_exponential(shape) for generator in generators]).astype(np.float32)
    return to_device(np.maximum(noise, 1e-30), device)


def draw(weights: Tensor, noise: Tensor) -> Tensor:
    """Draw [sequences] token ids from [sequences, vocabulary] weights, which need not sum to 1.

    `noise` is [sequences, levels, children].

    Inverting the cumulative distribution would be simplest, but a rounding error in one probability moves every later
    boundary, and with a large vocabulary two layouts would soon draw different tokens. An exponential race (argmax p /
    noise) changes its winner only on a near-tie, but needs one random number per vocabulary entry. Three races down a
    tree keep that stability with about 3 * vocabulary^(1/3) numbers.
    """
    sequences, vocabulary = weights.shape
    children = noise.shape[-1]
    rows = torch.arange(sequences, device=weights.device)
    subtree = torch.nn.functional.pad(weights, (0, children**_LEVELS - vocabulary))
    tokens = torch.zeros_like(rows)
    for level in range(_LEVELS):
        subtrees = subtree.view(sequences, children, -1)
        winner = (subtrees.sum(dim=-1) / noise[:, level]).argmax(dim=-1)
        subtree, tokens = subtrees[rows, winner], tokens * children + winner
    return tokens


def truncate(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zero all but the `top_k` likeliest tokens, then all but the fewest that hold `top_p` of what is left."""
    if not top_k and top_p == 1:
        return probabilities
    vocabulary = probabilities.shape[-1]
    ranked, ids = probabilities.topk(min(top_k or vocabulary, vocabulary), dim=-1)
    if top_p < 1:
        ranked = ranked * (ranked.cumsum(dim=-1) - ranked < top_p * ranked.sum(dim=-1, keepdim=True))
    return torch.zeros_like(probabilities).scatter_(1, ids, ranked)
