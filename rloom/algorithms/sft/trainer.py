"""Supervised fine-tuning on one rank, without Ray."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rloom.algorithms.supervised import SupervisedSetup
from rloom.config.sft import SftConfig
from rloom.engine import microbatches
from rloom.engine.engine import TrainingEngine
from rloom.engine.microbatches import Footprint
from rloom.engine.ranks import Ranks
from rloom.models.causal import CausalLM, ForwardMode, choose_forward_mode
from rloom.models.dropout import LoraDropout
from rloom.models.embeddings import untrained_tokens
from rloom.models.export import export
from rloom.models.loading import load_policy, loading_causal
from rloom.models.packing import pack_sft_samples
from rloom.models.spec import find_tokenizer
from rloom.records import SftSample

# What a rank runs, at zero weight, to stay in step with the others.
_FILLER = SftSample(np.zeros(3, np.int32), np.array([False, True, True]))


class SftTrainer:
    """One rank's share of the model that is fine-tuned."""

    def __init__(self, setup: SupervisedSetup, ranks: Ranks) -> None:
        config = setup.config
        assert isinstance(config, SftConfig)
        self._setup, self._ranks = setup, ranks
        with loading_causal(setup.model, config, config.policy, ranks):
            self._weights = load_policy(setup.model, config, ranks.device, config.seed, keeps_initial_adapter=False)
        self._dropout = LoraDropout(self._weights, config.lora_dropout, config.seed, setup.longest_text)
        self.module = CausalLM(self._weights, temperature=1.0, checkpointing=bool(config.gradient_checkpointing))
        self.engine = TrainingEngine(self.module, config.policy, config.dtype, ranks, config)
        self.fallback_reason = choose_forward_mode(self.module, self.engine, setup.longest_text, ranks.device)
        self.warnings: Sequence[str] = self._unteachable_stop_tokens()

    def token_loss(self, logprobs: Tensor) -> Tensor:
        """Return each token's loss: its negative log-likelihood."""
        return -logprobs

    def train_step(self, rows: Sequence[SftSample]) -> dict[str, float]:
        """Make one update on the mean loss of all tokens in the loss masks, whichever rank or micro-batch has them."""
        tokens, losses = sum(int(sample.loss_mask.sum()) for sample in rows), []
        with self._dropout.in_step(self.engine.updates):
            for logprobs in self._logprobs(rows):
                loss = self.token_loss(logprobs).sum()
                self.engine.backward((loss / tokens).float())
                losses.append(loss.detach())
        update = self.engine.step()
        return {
            "loss": float(self._ranks.sum(np.array([torch.stack(losses).sum().item()]))[0]) / tokens,
            "grad_norm": update.grad_norm,
            "learning_rate": update.learning_rate,
            "tokens": sum(len(sample.token_ids) for sample in rows),
            "learned_tokens": tokens,
        }

    @torch.no_grad()
    def eval_step(self, rows: Sequence[SftSample]) -> float:
        """Return this rank's share of the summed negative log-likelihood."""
        return -torch.cat(list(self._logprobs(rows))).sum().item()

    def export(self, folder: Path) -> None:
        export(self._weights, self._setup.model, folder, self._ranks.rank == 0, self._setup.stop_ids)

    def _unteachable_stop_tokens(self) -> list[str]:
        """Return a warning for each stop token that the frozen output layer keeps the model from learning."""
        setup, model = self._setup, self.module.pretrained
        if not (untrained := untrained_tokens(model, setup.stop_ids)):
            return []
        tokenizer, _ = find_tokenizer(setup.config, setup.model)
        output = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
        fix = "Merge the adapter (`merge_lora`) and train a new one with" if setup.model.adapter else "Set"
        return [
            f"LoRA cannot teach the model to end with {tokenizer.convert_ids_to_tokens(token)}: the base was never "
            f"trained on that token, and its frozen output layer has nearly the same row for {twins} others. "
            f"{fix} `lora_modules_to_save: {output}`, or train all weights."
            for token, twins in untrained.items()
        ]

    def _logprobs(self, samples: Sequence[SftSample]) -> Iterator[Tensor]:
        """Yield, for each of this rank's micro-batches, the log-probs of the tokens in its loss masks, in float64."""
        packed, ranks = self.module.mode is ForwardMode.PACKED, self._ranks
        footprints = [Footprint(len(sample.token_ids) - 1) for sample in samples]
        target_tokens = microbatches.target_tokens(self._setup.config.token_budget, ranks.device.type)
        for numbers in microbatches.plan(footprints, target_tokens, ranks.size, not packed)[ranks.rank]:
            batch = pack_sft_samples([samples[number] for number in numbers] or [_FILLER], ranks.device, packed)
            logprobs, _ = self.engine(batch=batch)
            yield (logprobs if numbers else logprobs[:0]).double()
