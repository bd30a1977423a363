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
from rloom.records import Group, Prompt, SamplingSeed, TokenIds
from rloom.rollout.decoders import Decoder, DecoderFactory
from rloom.rollout.drafts import GroupDraft, Rollout
from rloom.rollout.graphs import CudaGraphRunner
from rloom.rollout.stopping import StopCriteria, StopMatcher
from rloom.rollout.tool_client import Mailbox, ToolClient

_LEVELS = 3
_SKIPPED_AT_ONCE = 1024


class _Turns:
    """What the sampler has drawn of each completion's current turn, by the completion's number in its rollout."""

    def __init__(self, rollout: Rollout, stops: StopCriteria) -> None:
        self._rollout, self._stops, shape = rollout, stops, (rollout.size, rollout.most_tokens)
        self.tokens = np.zeros(shape, dtype=np.int32)  # what follows a turn's end means nothing
        self.logprobs = np.zeros(shape, dtype=np.float32)
        self.lengths, self.limits = np.zeros((2, rollout.size), dtype=np.int64)
        self.ended = np.zeros(rollout.size, dtype=bool)
        self.generators: dict[int, np.random.Generator] = {}
        self._matchers: dict[int, StopMatcher] = {}

    def begin(self, number: int, vocabulary: int) -> None:
        draft, sample = self._rollout.place(number)
        self.lengths[number], self.limits[number] = 0, draft.room(sample)
        self._matchers[number] = StopMatcher(self._stops, draft.turn_so_far(sample))
        if number not in self.generators:
            self.generators[number] = self._rollout.seed.generator(draft.position, sample)
            skip_draws(self.generators[number], draft.completions[sample].length, vocabulary)

    def end(self, number: int) -> bool:
        """Hand a turn to the rollout. Returns whether its completion waits for a reply."""
        drawn = np.s_[number, : self.lengths[number]]
        return self._rollout.add_turn(number, self.tokens[drawn], self.logprobs[drawn], bool(self.ended[number]))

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
        tools: ToolClient | None = None,
    ) -> None:
        self._model, self._tokenizer, self._config, self._device = model, tokenizer, config, device
        self._stops, self._tools = StopCriteria(tokenizer, stop_ids, config.stop_strings), tools
        # Looking for finished sequences makes the host wait for a GPU, so there it is done every few tokens. But
        # an episode goes on from its cache, which must hold nothing beyond its turn.
        self.tokens_between_checks = 1 if device.type == "cpu" or tools else 8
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
        config, mailbox = self._config, Mailbox(self._tools) if self._tools else None
        limits = config.max_completion_length, max_tokens
        rollout = Rollout(prompts, samples, seed, carried, *limits, self._tokenizer, mailbox, config.rollout.batch_size)
        while not rollout.is_complete:
            try:
                with self.decoders.open(*self._bounds(rollout)) as decoder:
                    yield from self._decode(decoder, rollout)
            except torch.OutOfMemoryError:
                rollout.restart()
                yield from rollout.finished()
                # The smaller batch also serves later rollouts, so it is sized for whole groups.
                left = [draft for draft in rollout.drafts if not draft.is_complete]
                rows = [Row(draft.prompt.token_ids, [c.token_ids for c in draft.completions]) for draft in left]
                if rows and not self.decoders.shrink(rows):
                    raise

    def _bounds(self, rollout: Rollout) -> tuple[list[Row], int]:
        """Return rows as large as those that are left, and the most tokens that one of their sequences may gain."""
        drafts = [draft for draft in rollout.drafts if not draft.is_complete]
        if self._tools is None:
            return list(map(_row, drafts)), max(draft.room(sample) for draft in drafts for sample in draft.generated)
        prompt = np.zeros(self._tools.longest_prompt, np.int32)
        return [Row(prompt, [prompt[:0]] * len(d.completions)) for d in drafts], self._config.max_completion_length

    def _decode(self, decoder: Decoder, rollout: Rollout) -> Iterator[Group]:
        """Draw all turns, and yield each group once it is done. A sequence that stops makes room for another."""
        turns, live, logits = _Turns(rollout, self._stops), np.empty(0, dtype=np.int64), list[Tensor]()
        replied: dict[int, TokenIds] = {}
        rows: dict[GroupDraft, Row] = {}
        is_idle = False
        while not rollout.is_complete:
            replies, joining = rollout.replies(wait=is_idle), list[int]()
            decoder.release(number for number, tokens in replies.items() if tokens is None)
            replied |= {number: tokens for number, tokens in replies.items() if tokens is not None}
            if replied and decoder.can_resume:
                logits.append(decoder.resume(replied))
                joining, replied = list(replied), {}
            waiting = [rows.get(draft) or rows.setdefault(draft, _row(draft)) for draft in rollout.waiting]
            if newcomers := rollout.take(decoder.room_for(waiting)):
                logits.append(decoder.admit(waiting[: len(newcomers)]))
                joining += [draft.first + sample for draft in newcomers for sample in draft.generated]
            for number in joining:
                turns.begin(number, logits[0].shape[-1])
            live = np.append(live, joining) if joining else live

            if not (is_idle := not len(live)):
                live = self._advance(decoder, turns, live, torch.cat(logits) if len(logits) > 1 else logits[0])
            yield from rollout.finished()
            last = turns.tokens[live, turns.lengths[live] - 1].astype(np.int64)
            logits = [decoder.step(to_device(last, self._device))] if len(live) else []

    def _advance(self, decoder: Decoder, turns: _Turns, live: NDArray[np.int64], logits: Tensor) -> NDArray[np.int64]:
        """Draw the next tokens of the live sequences, and return those whose turn goes on."""
        count = min(self.tokens_between_checks, (turns.limits[live] - turns.lengths[live]).min())
        noise = noise_for([turns.generators[number] for number in live.tolist()], count, logits.shape[-1], self._device)
        drawn = [self._draw(logits, noise[:, 0])]
        for offset in range(1, count):
            drawn.append(self._draw(decoder.step(drawn[-1][0]), noise[:, offset]))
        turns.extend(live, *(torch.stack(parts, dim=1).cpu().numpy() for parts in zip(*drawn, strict=True)))

        goes_on = ~turns.ended[live] & (turns.lengths[live] < turns.limits[live])
        if not goes_on.all():
            for line in np.flatnonzero(~goes_on).tolist():
                if turns.end(int(live[line])):
                    decoder.pause(int(live[line]), line)
            decoder.keep(np.flatnonzero(goes_on))
        return live[goes_on]

    def _draw(self, logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = logits.softmax(dim=-1)
        if self._config.temperature == 0:
            tokens = logits.argmax(dim=-1)
        else:
            tokens = draw(truncate(probabilities, self._config.top_k, self._config.top_p), noise)
        return tokens, probabilities.gather(1, tokens[:, None]).squeeze(1).log()


def _row(draft: GroupDraft) -> Row:
    return Row(draft.prompt.token_ids, list(draft.generated.values()))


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
