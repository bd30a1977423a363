"""The sampler. It obeys the run's settings alone: a model's generation config has no say."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from rloom.config.generating import GeneratingConfig
from rloom.errors import RunError
from rloom.models.arrays import to_device
from rloom.models.causal import CausalLM, Route
from rloom.records import Completion, Group, Prompt, TokenIds
from rloom.sampling.draw import draw, noise_for, truncate
from rloom.sampling.graphs import graphs_for
from rloom.sampling.padded_decoder import PaddedDecoder
from rloom.sampling.shared_decoder import SharedPromptDecoder
from rloom.sampling.stream import Stream
from rloom.text.codec import decode_completion

log = logging.getLogger(__name__)


class Decoder(Protocol):
    """Gives the next token's logits, [sequences, vocabulary], in fp32 and after temperature."""

    @property
    def room(self) -> int:
        """How many prompts it would admit now."""

    def admit(self, prompts: Sequence[TokenIds]) -> Tensor:
        """Start all samples of these prompts, prompt by prompt. They follow the current sequences."""

    def step(self, tokens: Tensor) -> Tensor: ...

    def keep(self, survivors: NDArray[np.int64], more_to_come: bool) -> None:
        """Go on with only these of the current sequences."""


class _Drafts:
    """The completions so far. Sequence n is sample n % `samples` of prompt n // `samples`."""

    def __init__(self, sequences: int, limit: int) -> None:
        self.tokens = np.zeros((sequences, limit), dtype=np.int32)  # what follows a stop token means nothing
        self.logprobs = np.zeros((sequences, limit), dtype=np.float32)
        self.lengths = np.zeros(sequences, dtype=np.int64)

    def extend(self, live: NDArray[np.int64], tokens: NDArray[np.int64], logprobs: NDArray[np.float32]) -> None:
        at = live[:, None], self.lengths[live, None] + np.arange(tokens.shape[1])
        self.tokens[at], self.logprobs[at] = tokens, logprobs
        self.lengths[live] += tokens.shape[1]


class Sampler:
    def __init__(
        self,
        model: CausalLM,
        tokenizer: PreTrainedTokenizerBase,
        config: GeneratingConfig,
        stop_ids: Sequence[int],
        device: torch.device,
    ) -> None:
        self._model, self._tokenizer, self._config, self._device = model, tokenizer, config, device
        self._stop_ids = np.array(stop_ids, dtype=np.int64)
        # Looking for finished sequences makes the host wait for a GPU, so there it is done every few tokens.
        self.tokens_between_checks = 1 if device.type == "cpu" else 8
        self.static_shapes = device.type != "cpu"  # a CPU pays for each spare sequence
        self.graphs = graphs_for(model, device, config.rollout.cuda_graphs)
        self._kept: SharedPromptDecoder | None = None  # the last rollout's, which the graphs read and write
        self._batch_size, self._budget = config.rollout.batch_size, config.token_budget

    def sample(self, prompts: Sequence[tuple[int, Prompt]], samples: int, stream: Stream) -> list[Group]:
        """One group for each (position in the step, prompt)."""
        return sorted(self.finishing(prompts, samples, stream), key=lambda group: group.position)

    @torch.no_grad()
    def finishing(self, prompts: Sequence[tuple[int, Prompt]], samples: int, stream: Stream) -> Iterator[Group]:
        """The same groups, each as soon as its last completion ends.

        If memory runs out, the unfinished ones start again in a smaller batch, with the same random streams.
        """
        left = dict(enumerate(sorted(prompts, key=lambda entry: -len(entry[1].token_ids))))
        while keys := list(left):
            try:
                for number, group in self._groups(list(left.values()), samples, stream):
                    del left[keys[number]]
                    yield group
            except torch.OutOfMemoryError:
                if not self._shrink([len(prompt.token_ids) for _, prompt in left.values()], samples):
                    raise

    def _groups(
        self, prompts: Sequence[tuple[int, Prompt]], samples: int, stream: Stream
    ) -> Iterator[tuple[int, Group]]:
        """Each with its number in `prompts`."""
        generators = [stream.generator(position, sample) for position, _ in prompts for sample in range(samples)]
        drafts = _Drafts(len(generators), self._config.max_completion_length)
        token_ids = [prompt.token_ids for _, prompt in prompts]
        with self._decoder(token_ids, samples) as decoder:
            for number in self._decode(decoder, token_ids, samples, generators, drafts):
                (position, prompt), own = prompts[number], range(number * samples, (number + 1) * samples)
                completions = (self._completion(prompt, drafts.tokens[n], drafts.logprobs[n]) for n in own)
                yield number, Group(position, prompt, tuple(completions))

    def _shrink(self, prompt_lengths: list[int], samples: int) -> bool:
        """Halve the batch and the prefill, for good. False if it is down to one group."""
        lines = self._lines(len(prompt_lengths), samples)
        if lines == 1:
            return False
        self._batch_size, self._budget = lines // 2 * samples, max(1, min(self._budget, sum(prompt_lengths)) // 2)
        log.warning("Sampling ran out of memory, and goes on with %d sequences at a time.", self._batch_size)
        return True

    def _decode(
        self,
        decoder: Decoder,
        prompts: list[TokenIds],
        samples: int,
        generators: list[np.random.Generator],
        drafts: _Drafts,
    ) -> Iterator[int]:
        """Fills the drafts, and yields each prompt's number once its samples have ended. Another takes its place."""
        limit = self._config.max_completion_length
        live, admitted, logits = np.empty(0, dtype=np.int64), 0, list[Tensor]()
        while len(live) or admitted < len(prompts):
            if newcomers := prompts[admitted : admitted + decoder.room]:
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

            survivors = np.flatnonzero(~np.isin(tokens, self._stop_ids).any(axis=1) & (drafts.lengths[live] < limit))
            if len(survivors) < len(live):
                decoder.keep(survivors, more_to_come=admitted < len(prompts))
                yield from np.setdiff1d(live // samples, live[survivors] // samples).tolist()
                live = live[survivors]
            logits = [decoder.step(to_device(tokens[survivors, -1], self._device))] if len(live) else []

    def _lines(self, prompts: int, samples: int) -> int:
        return min(prompts, max(1, self._batch_size // samples))

    @contextmanager
    def _decoder(self, prompts: list[TokenIds], samples: int) -> Iterator[Decoder]:
        """The decoder of one rollout. It outlives that, with its graphs, if its cache leaves room for training."""
        lines, longest, graphs = self._lines(len(prompts), samples), max(map(len, prompts)), self.graphs
        if self._model.route is not Route.PACKED:
            yield PaddedDecoder(self._model, lines, samples, self._device)
            return
        if self._kept is not None and self._kept.holds(lines, samples, longest):
            self._kept.start(lines, longest, self._budget)
        else:
            self._drop_cache()
            sizes = lines, samples, longest, self._config.max_completion_length, self._budget
            self._kept = SharedPromptDecoder(self._model, *sizes, self._device, self.static_shapes, graphs)
        if graphs is not None:
            graphs.start_rollout(self._model)
        try:
            yield self._kept
        except Exception:
            self._drop_cache()
            raise
        finally:
            if self._kept is not None and not (graphs is not None and graphs.can_keep(self._kept.cache_bytes)):
                self._drop_cache()

    def _drop_cache(self) -> None:
        self._kept = None
        if self.graphs is not None:
            self.graphs.clear()

    def _draw(self, logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = logits.softmax(dim=-1)
        if self._config.temperature == 0:
            tokens = logits.argmax(dim=-1)
        else:
            tokens = draw(truncate(probabilities, self._config.top_k, self._config.top_p), noise)
        return tokens, probabilities.gather(1, tokens[:, None]).squeeze(1).log()

    def _completion(self, prompt: Prompt, tokens: TokenIds, logprobs: NDArray[np.float32]) -> Completion:
        stops = np.flatnonzero(np.isin(tokens, self._stop_ids))
        length = stops[0] + 1 if len(stops) else len(tokens)
        tokens, logprobs = tokens[:length].copy(), logprobs[:length].copy()
        if not np.isfinite(logprobs).all():
            raise RunError(f"The policy's logits are not finite on row {prompt.row}. Lower `learning_rate`.")
        return Completion(tokens, decode_completion(self._tokenizer, prompt, tokens), len(stops) > 0, logprobs)
