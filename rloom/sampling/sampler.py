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
from rloom.models.causal import CausalLM, Route
from rloom.records import Completion, Group, Prompt, TokenIds
from rloom.sampling.draw import draw, noise_for, truncate
from rloom.sampling.padded_decoder import PaddedDecoder
from rloom.sampling.shared_decoder import SharedPromptDecoder
from rloom.sampling.stream import Stream
from rloom.text.codec import decode_completion


class Decoder(Protocol):
    """Gives the next token's logits, [sequences, vocabulary], in fp32 and after temperature."""

    def prefill(self, prompts: Sequence[TokenIds]) -> Tensor:
        """Start all samples of these prompts, prompt by prompt."""

    def step(self, tokens: Tensor) -> Tensor: ...

    def keep(self, survivors: NDArray[np.int64]) -> None:
        """Go on with only these of the current sequences."""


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

    def sample(self, prompts: Sequence[tuple[int, Prompt]], samples: int, stream: Stream) -> list[Group]:
        """One group for each (position in the step, prompt)."""
        return sorted(self.finishing(prompts, samples, stream), key=lambda group: group.position)

    @torch.no_grad()
    def finishing(self, prompts: Sequence[tuple[int, Prompt]], samples: int, stream: Stream) -> Iterator[Group]:
        """The same groups, each as soon as its last completion ends."""
        by_length = sorted(prompts, key=lambda entry: -len(entry[1].token_ids))
        per_batch = max(1, self._config.rollout.max_batch_size // samples)
        for start in range(0, len(by_length), per_batch):
            batch = by_length[start : start + per_batch]
            generators = [stream.generator(position, sample) for position, _ in batch for sample in range(samples)]
            unfinished = np.arange(len(batch))
            for tokens, logprobs, live in self._decode([prompt.token_ids for _, prompt in batch], samples, generators):
                done, unfinished = np.setdiff1d(unfinished, live // samples), np.unique(live // samples)
                for number in done:
                    (position, prompt), own = batch[number], range(number * samples, (number + 1) * samples)
                    yield Group(position, prompt, tuple(self._completion(prompt, tokens[n], logprobs[n]) for n in own))

    def _decode(
        self, prompts: list[TokenIds], samples: int, generators: list[np.random.Generator]
    ) -> Iterator[tuple[TokenIds, NDArray[np.float32], NDArray[np.int64]]]:
        """Whenever sequences end: tokens and log-probs, [sequences, limit] each, and the sequences that go on.

        What follows a stop token means nothing.
        """
        limit = self._config.max_completion_length
        tokens = np.zeros((len(generators), limit), dtype=np.int32)
        logprobs = np.zeros(tokens.shape, dtype=np.float32)
        live = np.arange(len(generators))
        decoder = self._decoder(samples)
        logits = decoder.prefill(prompts)
        for start in range(0, limit, self.tokens_between_checks):
            end = min(start + self.tokens_between_checks, limit)
            noise = noise_for([generators[line] for line in live], end - start, logits.shape[-1], self._device)
            drawn = [self._draw(logits, noise[:, 0])]
            for offset in range(1, end - start):
                drawn.append(self._draw(decoder.step(drawn[-1][0]), noise[:, offset]))
            new_tokens, new_logprobs = (torch.stack(parts, dim=1) for parts in zip(*drawn, strict=True))
            tokens[live, start:end], logprobs[live, start:end] = new_tokens.cpu().numpy(), new_logprobs.cpu().numpy()

            survivors = np.flatnonzero(~np.isin(tokens[live, start:end], self._stop_ids).any(axis=1))
            if end == limit or len(survivors) == 0:
                break
            last = new_tokens[:, -1]
            if len(survivors) < len(live):
                decoder.keep(survivors)
                live, last = live[survivors], last[torch.from_numpy(survivors).to(self._device)]
                yield tokens, logprobs, live
            logits = decoder.step(last)
        yield tokens, logprobs, live[:0]

    def _decoder(self, samples: int) -> Decoder:
        if self._model.route is not Route.PACKED:
            return PaddedDecoder(self._model, samples, self._device)
        limit, budget = self._config.max_completion_length, self._config.max_tokens_per_microbatch
        return SharedPromptDecoder(self._model, samples, limit, budget, self._device)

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
