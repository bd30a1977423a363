"""A causal model as a function from completions to their tokens' log-probs."""

from enum import Enum

from torch import Tensor, nn
from transformers import PreTrainedModel

from rloom.models import attention
from rloom.models.head import ChunkedHead, LogitRule, keep_logits_in_fp32, pick
from rloom.models.last_layer import spare_unread_positions
from rloom.models.loading import checkpoint_layers, without_peft_wrapper
from rloom.models.packing import TokenBatch


class Route(Enum):
    PACKED = "packed rows that share their prompt"
    PADDED = "padded batches"
    PLAIN = "padded batches and the model's own full logits"


def _say_nothing(*_: object) -> None:
    pass


class CausalLM(nn.Module):
    """The module that DeepSpeed wraps. It starts on the plain route; `routing.choose_route` finds a faster one."""

    def __init__(self, model: nn.Module, temperature: float, checkpointing: bool = False) -> None:
        super().__init__()
        self.model = model
        self.temperature = temperature
        self.route = Route.PLAIN
        self._own_attention = self.pretrained.config._attn_implementation
        output = self.pretrained.get_output_embeddings()
        if output is not None:
            keep_logits_in_fp32(output)
        # A subclass or a wrapper (LoRA, quantisation) computes more than its `weight` says.
        chunkable = type(output) is nn.Linear and self.backbone is not self.pretrained
        self.head = ChunkedHead(output, LogitRule.of(self.pretrained.config, temperature)) if chunkable else None
        layers = getattr(self.pretrained.config.get_text_config(), "num_hidden_layers", 0)
        self.last_layer: int | None = layers - 1  # None if it cannot pass over the positions that predict nothing
        spare_unread_positions(self.backbone, layers)
        # GPT-2 would look for its pad id in each input without a mask, and so wait for the GPU at every token.
        vars(self.backbone)["warn_if_padding_and_no_attention_mask"] = _say_nothing
        if checkpointing:
            checkpoint_layers(self.pretrained)

    @property
    def pretrained(self) -> PreTrainedModel:
        return without_peft_wrapper(self.model)

    @property
    def backbone(self) -> nn.Module:
        return self.pretrained.base_model

    def take(self, route: Route) -> None:
        if (route is Route.PACKED) != (self.route is Route.PACKED):
            packed = route is Route.PACKED
            self.pretrained.set_attn_implementation(attention.IMPLEMENTATION if packed else self._own_attention)
        self.route = route

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, vocabulary], in fp32 and after temperature. For a few tokens, in decoding."""
        assert self.head is not None
        return self.head.rule.logits(self.pretrained.get_output_embeddings()(hidden.to(self.head.weight.dtype)))

    def forward(self, *, batch: TokenBatch, entropy: bool = False) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies, [targets] each, in fp32 and after temperature."""
        if self.route is Route.PLAIN or self.head is None:
            logits = self.pretrained(**batch.inputs, use_cache=False).logits.flatten(0, 1)
            return pick(logits.index_select(0, batch.predictors).float() / self.temperature, batch.targets, entropy)
        hidden = self.backbone(**batch.inputs, use_cache=False)[0].flatten(0, 1)
        return self.head(hidden.index_select(0, batch.predictors), batch.targets, entropy=entropy)
