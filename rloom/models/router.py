"""The load-balancing loss of a mixture of experts, for each sequence by itself.

Transformers takes it over a whole micro-batch, so its gradient would depend on the layout. This equals that loss for a
micro-batch of one sequence: its prompt and its completion.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rloom.errors import UserError
from rloom.models.causal import CausalLM, Forward, ForwardMode
from rloom.models.packing import TokenBatch

_TRIAL_TOLERANCE = 0.02  # relative. Transformers takes the softmax in the model's own precision.


def load_balancing_losses(router_logits: Sequence[Tensor], members: Tensor, top_k: int) -> Tensor:
    """Return each sequence's loss: E times the sum, over the E experts, of f times P (Fedus et al. 2022).

    f is the share of its tokens and layers that choose an expert, and P the expert's mean probability. Each layer's
    logits are [tokens, experts]. `members` is [sequences, tokens], and true on each sequence's own tokens.
    """
    experts = router_logits[0].shape[-1]
    probabilities, chosen = members.new_zeros(2, members.shape[1], experts, dtype=torch.float32).unbind()
    for logits in router_logits:
        layer = logits.reshape(-1, experts).float().softmax(dim=-1)
        probabilities = probabilities + layer
        chosen = chosen + torch.zeros_like(chosen).scatter_(1, layer.topk(top_k).indices, 1.0)
    means = members / (members.sum(dim=1, keepdim=True) * len(router_logits))
    return experts * ((means @ chosen) * (means @ probabilities)).sum(dim=1)


class RouterLoss:
    """The load-balancing loss of one model, from the router logits that its backbone returns."""

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._top_k = getattr(model.pretrained.config.get_text_config(), "num_experts_per_tok", 1)

    def forward(self, forward: Forward, batch: TokenBatch, members: Tensor, entropy: bool) -> tuple[Tensor, ...]:
        """Run a pass, and return its log-probs, its entropies, and each sequence's loss."""
        batch = replace(batch, inputs=batch.inputs | {"output_router_logits": True})
        with _output_of(self._model.backbone, "router_logits") as recorded:
            outputs = forward(batch=batch, entropy=entropy)
        if not recorded[0]:
            raise UserError("The model does not return its router's logits. Set `router_aux_loss_coef: 0`.")
        return *outputs, load_balancing_losses(recorded[0], members, self._top_k)

    @torch.no_grad()
    def check(self, forward: Forward, device: torch.device) -> None:
        """Refuse a model whose own load-balancing loss is another. Sharded ranks must all be here together."""
        model, mode = self._model, self._model.mode
        tokens = torch.arange(12, device=device)
        batch = TokenBatch({"input_ids": tokens[None], "attention_mask": torch.ones_like(tokens)[None]}, tokens, tokens)
        model.set_mode(ForwardMode.PLAIN)
        with _output_of(model.pretrained, "aux_loss") as own:
            loss = self.forward(forward, batch, batch.inputs["attention_mask"].bool(), entropy=False)[2]
        model.set_mode(mode)
        if own[0] is None or not (loss - own[0]).abs() <= _TRIAL_TOLERANCE * loss:
            raise UserError(
                f"The load-balancing loss of {type(model.pretrained).__name__} is not the usual one, which rloom "
                "computes. Set `router_aux_loss_coef: 0` to train without it."
            )


@contextmanager
def _output_of(module: torch.nn.Module, name: str) -> Iterator[list[Any]]:
    recorded: list[Any] = []
    with module.register_forward_hook(lambda _, __, output: recorded.append(getattr(output, name, None))):
        yield recorded
