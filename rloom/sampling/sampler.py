"""The sampler. It obeys the run's settings alone: a model's generation config has no say."""

from collections.abc import Iterator, Sequence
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
from rloom.sampling.graphs import Replayer, replayer_for
from rloom.sampling.padded_decoder import PaddedDecoder
from rloom.sampling.shared_decoder import SharedPromptDecoder
from rloom.sampling.stream import Stream
from rloom.text.codec import decode_completion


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

    def sample(self, prompts: Sequence[tuple[int, Prompt]], samples: int, stream: Stream) -> list[Group]:
        """One group for each (position in the step, prompt)."""
        return sorted(self.finishing(prompts, samples, stream), key=lambda group: group.position)

    @torch.no_grad()
    def finishing(self, prompts: Sequence[tuple[int, Prompt]], samples: int, stream: Stream) -> Iterator[Group]:
        """The same groups, each as soon as its last completion ends."""
        if not prompts:
            return
        prompts = sorted(prompts, key=lambda entry: -len(entry[1].token_ids))
        generators = [stream.generator(position, sample) for position, _ in prompts for sample in range(samples)]
        drafts = _Drafts(len(generators), self._config.max_completion_length)
        for number in self._decode([prompt.token_ids for _, prompt in prompts], samples, generators, drafts):
            (position, prompt), own = prompts[number], range(number * samples, (number + 1) * samples)
            completions = (self._completion(prompt, drafts.tokens[n], drafts.logprobs[n]) for n in own)
            yield Group(position, prompt, tuple(completions))

    def _decode(
        self, prompts: list[TokenIds], samples: int, generators: list[np.random.Generator], drafts: _Drafts
    ) -> Iterator[int]:
        """Fills the drafts, and yields each prompt's number once its samples have ended. Another takes its place."""
        decoder, limit = self._decoder(prompts, samples), self._config.max_completion_length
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

    def _decoder(self, prompts: list[TokenIds], samples: int) -> Decoder:
        config, replayer = self._config, self._replayer()
        lines = min(len(prompts), max(1, config.rollout.batch_size // samples))
        if self._model.route is not Route.PACKED:
            return PaddedDecoder(self._model, lines, samples, self._device)
        sizes = lines, samples, max(map(len, prompts)), config.max_completion_length, config.token_budget
        return SharedPromptDecoder(self._model, *sizes, self._device, self.static_shapes, replayer)

    def _replayer(self) -> Replayer | None:
        return replayer_for(self._model, self._device) if self._config.rollout.cuda_graphs else None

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
