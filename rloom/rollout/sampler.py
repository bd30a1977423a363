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
from rloom.engine.ranks import to_device
from rloom.models.causal import CausalLM
from rloom.models.packing import Row
from rloom.records import Group, Prompt, SamplingSeed
from rloom.rollout.decoders import Decoder, DecoderFactory
from rloom.rollout.graphs import CudaGraphRunner
from rloom.rollout.partial import GroupDraft, start_drafts
from rloom.rollout.stopping import StopCriteria, StopMatcher

_LEVELS = 3
_SKIPPED_AT_ONCE = 1024


class _Sequences:
    """What a rollout has drawn so far for each unfinished completion of its groups, group by group."""

    def __init__(self, drafts: Sequence[GroupDraft], seed: SamplingSeed, stops: StopCriteria) -> None:
        places = [(draft, sample) for draft in drafts for sample in draft.generated]
        sizes = [len(draft.generated) for draft in drafts]
        self.starts = np.cumsum([0, *sizes])  # each group's first sequence
        self.groups = np.repeat(np.arange(len(drafts)), sizes)  # each sequence's group
        self.generators = [seed.generator(draft.position, sample) for draft, sample in places]
        self.earlier_lengths = [draft.length for draft, _ in places]
        self.limits = np.array([draft.max_tokens for draft, _ in places])
        shape = len(places), self.limits.max()
        self.tokens = np.zeros(shape, dtype=np.int32)  # what follows a completion's end means nothing
        self.logprobs = np.zeros(shape, dtype=np.float32)
        self.lengths = np.zeros(len(places), dtype=np.int64)
        self.ended = np.zeros(len(places), dtype=bool)
        self._matchers = [StopMatcher(stops, draft.generated[sample]) for draft, sample in places]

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
    def generate(
        self,
        prompts: Sequence[tuple[int, Prompt]],
        samples: int,
        seed: SamplingSeed,
        carried: Sequence[Group] = (),
        max_tokens: int | None = None,
    ) -> Iterator[Group]:
        """Yield the groups of `sample` and the `carried` ones, each as soon as its last completion stops.

        A completion stops at its end, or once it has drawn `max_tokens` here, which leaves its group partial. If memory
        runs out, the groups that are left start again in a smaller batch, and draw the same tokens.
        """
        drafts = start_drafts(prompts, samples, carried, self._config.max_completion_length, max_tokens)
        while drafts := [draft for draft in drafts if not draft.is_complete]:
            rows = [Row(draft.prompt.token_ids, list(draft.generated.values())) for draft in drafts]
            try:
                yield from self._groups(drafts, rows, seed)
            except torch.OutOfMemoryError:
                left = [row for row, draft in zip(rows, drafts, strict=True) if not draft.is_complete]
                if not self.decoders.shrink(left):
                    raise

    def _groups(self, drafts: Sequence[GroupDraft], rows: list[Row], seed: SamplingSeed) -> Iterator[Group]:
        sequences = _Sequences(drafts, seed, self._stops)
        with self.decoders.open(rows, int(sequences.limits.max())) as decoder:
            for number in self._decode(decoder, rows, sequences):
                draft = drafts[number]
                for sequence, sample in enumerate(draft.generated, sequences.starts[number]):
                    drawn, ended = np.s_[sequence, : sequences.lengths[sequence]], bool(sequences.ended[sequence])
                    draft.extend(sample, sequences.tokens[drawn], sequences.logprobs[drawn], ended, self._tokenizer)
                yield draft.group()

    def _decode(self, decoder: Decoder, rows: list[Row], sequences: _Sequences) -> Iterator[int]:
        """Fill the sequences, and yield each row's number once all of its own have stopped. Another takes its place."""
        generators, limits, lengths = sequences.generators, sequences.limits, sequences.lengths
        live, admitted, logits = np.empty(0, dtype=np.int64), 0, list[Tensor]()
        while len(live) or admitted < len(rows):
            if newcomers := rows[admitted : admitted + decoder.room_for(rows[admitted:])]:
                logits.append(decoder.admit(newcomers))
                joining = np.arange(sequences.starts[admitted], sequences.starts[admitted + len(newcomers)])
                for sequence in joining:
                    skip_draws(generators[sequence], sequences.earlier_lengths[sequence], logits[0].shape[-1])
                live, admitted = np.append(live, joining), admitted + len(newcomers)

            count = min(self.tokens_between_checks, (limits[live] - lengths[live]).min())
            noise = noise_for([generators[n] for n in live], count, logits[0].shape[-1], self._device)
            drawn = [self._draw(torch.cat(logits) if len(logits) > 1 else logits[0], noise[:, 0])]
            for offset in range(1, count):
                drawn.append(self._draw(decoder.step(drawn[-1][0]), noise[:, offset]))
            tokens, logprobs = (torch.stack(parts, dim=1).cpu().numpy() for parts in zip(*drawn, strict=True))
            sequences.extend(live, tokens, logprobs)

            survivors = np.flatnonzero(~sequences.ended[live] & (lengths[live] < limits[live]))
            if len(survivors) < len(live):
                decoder.keep(survivors)
                yield from np.setdiff1d(sequences.groups[live], sequences.groups[live[survivors]]).tolist()
                live = live[survivors]
            logits = [decoder.step(to_device(tokens[survivors, -1], self._device))] if len(live) else []

    def _draw(self, logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = logits.softmax(dim=-1)
        if self._config.temperature == 0:
            tokens = logits.argmax(dim=-1)
        else:
            tokens = draw(truncate(probabilities, self._config.top_k, self._config.top_p), noise)
        return tokens, probabilities.gather(1, tokens[:, None]).squeeze(1).log()


def noise_for(generators: Sequence[np.random.Generator], tokens: int, vocabulary: int, device: torch.device) -> Tensor:
    """Return the noise for each generator's next `tokens` draws: [sequences, tokens, levels, children]."""
    # Drawn in double precision. A float32 draw is exactly 0 once in 2^23, and would win for the unlikeliest token.
    noise = np.stack([_noise(generator, tokens, vocabulary) for generator in generators]).astype(np.float32)
    return to_device(np.maximum(noise, 1e-30), device)


def skip_draws(generator: np.random.Generator, tokens: int, vocabulary: int) -> None:
    """Move a generator past its first `tokens` draws. It cannot jump, since a draw takes a varying count of bits."""
    for start in range(0, tokens, _SKIPPED_AT_ONCE):
        _noise(generator, min(_SKIPPED_AT_ONCE, tokens - start), vocabulary)


def _noise(generator: np.random.Generator, tokens: int, vocabulary: int) -> NDArray[np.float64]:
    return generator.standard_exponential((tokens, _LEVELS, math.ceil(vocabulary ** (1 / _LEVELS))))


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
