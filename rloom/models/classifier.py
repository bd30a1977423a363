"""A sequence classifier as a function from texts to scores, run in micro-batches and packed where that is exact."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from rloom.engine import microbatches
from rloom.engine.engine import Engine
from rloom.engine.microbatches import Footprint, MicrobatchSplitter
from rloom.models import attention
from rloom.models.attention import skip_all_but_first, skip_unread_positions
from rloom.models.attention_probe import AttentionProbe, keep_soft_cap
from rloom.models.causal import attention_layer_count, packing_obstacle
from rloom.models.loading import checkpoint_layers, without_peft_wrapper
from rloom.models.packing import PackedTexts, pack_texts, padded
from rloom.models.recurrent import RecurrenceProbe, accept_recurrence
from rloom.records import RewardInput, TokenIds, shared_length

# What rounding explains, as a share of the differences between texts. A wrong attention pattern gives about 1.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 1e-2, 0.3

# Encoders whose convolutions, pooling or approximate attention reach the padding, whatever the mask says.
_READS_PADDING = ("canine", "convbert", "fnet", "funnel", "mobilebert", "nystromformer", "yoso")

Rows = Sequence[Sequence[RewardInput]]
# The texts of one row that go through the model together: all of them, unless they exceed the budget.
Piece = list[int]


class Classifier(nn.Module):
    """A sequence classifier that maps texts to logits. It is the module that DeepSpeed wraps.

    It starts on padded batches, and `choose_forward_mode` tries packing.

    A causal model is read at each text's last token. Given a `skipped_id`, it is read as transformers reads a model
    with that pad id: at the last token that is another.
    """

    def __init__(self, model: nn.Module, checkpointing: bool = False, skipped_id: int | None = None) -> None:
        super().__init__()
        self.model, self.packs, self.skipped_id = model, False, skipped_id
        self.config = self.pretrained.config.get_text_config()
        self.config.use_cache = False
        self.layers: int = getattr(self.config, "num_hidden_layers", 0)
        keep_soft_cap(self.pretrained)
        self._original_attention = self.pretrained.config._attn_implementation
        if self.head is not None:
            skip_unread_positions(self.pretrained.base_model, self.layers)
            accept_recurrence(self.pretrained)
        if checkpointing:
            checkpoint_layers(self.pretrained)

    @property
    def pretrained(self) -> PreTrainedModel:
        return without_peft_wrapper(self.model)

    @property
    def head(self) -> Any:
        """The layer that a causal classifier applies to every position. Encoders have none."""
        return getattr(self.pretrained, "score", None)

    def set_packing(self, packs: bool) -> None:
        if packs != self.packs:
            self.pretrained.set_attn_implementation(attention.IMPLEMENTATION if packs else self._original_attention)
        self.packs = packs

    def forward(self, *, batch: PackedTexts | Sequence[RewardInput], device: torch.device) -> Tensor:
        """Return the [texts, outputs] logits, in fp32."""
        if isinstance(batch, PackedTexts):
            hidden = self.pretrained.base_model(**batch.inputs, use_cache=False)[0].flatten(0, 1)
            return self.head(hidden.index_select(0, batch.ends)).float()

        lines, original_pad_id = [text.token_ids for text in batch], self.config.pad_token_id
        pad_id = self._pad_id({int(line[-1]) for line in lines}) if self.skipped_id is None else self.skipped_id
        left = getattr(self.config, "summary_type", None) == "last"  # XLNet reads the last column, whatever it holds
        inputs = dict(zip(("input_ids", "attention_mask"), padded(lines, device, pad_id, left), strict=True))
        if batch[0].token_types is not None and getattr(self.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = padded([text.token_types for text in batch], device, left=left)[0]
        self.config.pad_token_id = pad_id
        try:
            return self.pretrained(**inputs).logits.float()
        finally:
            self.config.pad_token_id = original_pad_id

    def pack(self, rows: Sequence[Sequence[TokenIds]], device: torch.device) -> PackedTexts:
        return pack_texts([[text[: self.read_at(text) + 1] for text in row] for row in rows], device, self.layers)

    def read_at(self, text: TokenIds) -> int:
        """Return the position at which a causal model's score is read."""
        if self.skipped_id is None:
            return len(text) - 1
        return int(np.flatnonzero(text != self.skipped_id).max(initial=0))

    def _pad_id(self, endings: set[int]) -> int:
        """Choose a pad id in which no text ends.

        Causal classifiers read their score at the last token that is not the pad id. That is the last real token only
        if no text ends in the pad id, which is often also EOS, or is not set.
        """
        configured = [self.config.pad_token_id] * (
            self.config.pad_token_id in range(getattr(self.config, "vocab_size", 1))
        )
        return next(id_ for id_ in (*configured, *range(len(endings) + 1)) if id_ not in endings)


@dataclass(frozen=True)
class ScoringPlan:
    """The texts to score and their division into micro-batches. Texts are numbered through all rows."""

    texts: list[RewardInput]
    twins: NDArray[np.int64]  # for each text, the first in its row with the same tokens; only that one is run
    microbatches: list[list[Piece]]  # this rank's only
    split_rows: list[int]  # the rows that are cut into more than one piece


def first_output(logits: Tensor) -> Tensor:
    return logits[:, 0]


class ClassifierRunner:
    """A classifier on its engine, which it runs on this rank's share of the texts."""

    def __init__(
        self,
        module: Classifier,
        engine: Engine,
        budget: int,
        longest: int,
        read_out: Callable[[Tensor], Tensor] = first_output,
    ) -> None:
        self.module, self._engine, self._budget, self._read_out = module, engine, budget, read_out
        self._splitter = MicrobatchSplitter[Piece](microbatches.halves)
        self.fallback_reason = choose_forward_mode(module, engine, longest, engine.ranks.device)
        if module.config.model_type in _READS_PADDING:
            self._budget, self.fallback_reason = 1, "takes one text at a time, because padding changes its scores"

    def plan(self, rows: Rows, is_share: bool = False) -> ScoringPlan:
        """Divide the rows' distinct texts into micro-batches within the token budget, and take this rank's.

        With `is_share`, each rank has rows of its own, and takes them all.
        """
        texts = [text for row in rows for text in row]
        twins: list[int] = []
        pieces: list[Piece] = []
        split_rows = []
        for number, row in enumerate(rows):
            firsts: dict[bytes, int] = {}
            twins += [firsts.setdefault(text.identity(), text_index) for text_index, text in enumerate(row, len(twins))]
            distinct = list(firsts.values())
            runs = self._runs([texts[text_index].token_ids for text_index in distinct])
            pieces += [[distinct[index] for index in run] for run in runs]
            split_rows += [number] * (len(runs) > 1)
        footprints = [self._footprint([texts[text_index].token_ids for text_index in piece]) for piece in pieces]
        ranks = self._engine.ranks
        target_tokens = microbatches.target_tokens(self._budget, ranks.device.type)
        rank, size = (0, 1) if is_share else (ranks.rank, ranks.size)
        batches = microbatches.plan(footprints, target_tokens, size, padded=not self.module.packs)[rank]
        if is_share and self._engine.stage == 3:
            batches += [[]] * (ranks.max(len(batches)) - len(batches))
        return ScoringPlan(
            texts, np.array(twins), [[pieces[index] for index in batch] for batch in batches], split_rows
        )

    def forward(self, work: ScoringPlan, microbatch: list[Piece]) -> tuple[list[int], Tensor]:
        """Return the numbers of the micro-batch's texts, and their scores in double precision."""
        numbers, device = [text_index for piece in microbatch for text_index in piece], self._engine.ranks.device
        # A rank that has nothing left still runs a pass, to stay in step with the others. Its scores are dropped, but
        # a backward pass from the empty result reaches every parameter.
        pieces = [[work.texts[text_index] for text_index in piece] for piece in microbatch]
        pieces = pieces or [[min(work.texts, key=lambda text: len(text.token_ids))]]
        if self.module.packs:
            packed = self.module.pack([[text.token_ids for text in piece] for piece in pieces], device)
            logits = self._engine(batch=packed, device=device)
        else:
            logits = self._engine(batch=[text for piece in pieces for text in piece], device=device)
        return numbers, self._read_out(logits.double())[: len(numbers)]

    @torch.no_grad()
    def scores(self, rows: Rows, is_share: bool = False) -> NDArray[np.float64]:
        """Compute this rank's share of the texts' scores. The other entries are 0, so the shares add up."""
        work = self.plan(rows, is_share)
        scores = np.zeros(len(work.texts))

        def record(microbatch: list[Piece]) -> None:
            numbers, values = self.forward(work, microbatch)
            scores[numbers] = values.cpu().numpy()

        for microbatch in work.microbatches:
            self._splitter.run(microbatch, record, can_retry=self._engine.stage != 3)
        return scores[work.twins]

    def _runs(self, texts: list[TokenIds]) -> list[list[int]]:
        shared = shared_length(texts)
        branches = [len(text) - shared for text in texts]
        return microbatches.runs_of_branches(shared, branches, self._budget, self.module.packs)

    def _footprint(self, texts: list[TokenIds]) -> Footprint:
        if not self.module.packs:
            return Footprint(max(map(len, texts)), len(texts))
        return Footprint(sum(map(len, texts)) - shared_length(texts) * (len(texts) - 1))


@torch.no_grad()
def choose_forward_mode(
    model: Classifier, forward: Callable[..., Tensor], longest: int, device: torch.device
) -> str | None:
    """Switch packing on if it matches the model's own forward pass. If a causal model cannot pack, return why.

    `forward` calls the model through its engine, so sharded ranks must all be here together.
    """
    if model.head is None:
        _skip_unread_in_encoder(model, forward, longest, device)
        return None
    reason = packing_obstacle(model.pretrained, longest) or _packing_trial(model, forward, longest, device)
    model.set_packing(reason is None)
    return reason and f"uses padded batches, because {reason}"


def _skip_unread_in_encoder(
    model: Classifier, forward: Callable[..., Tensor], longest: int, device: torch.device
) -> None:
    # A model's own code may pool by tokens that a probe lacks. A short text ends BigBird's sparse attention for good.
    is_built_in = type(model.pretrained).__module__.startswith("transformers.")
    is_sparse = getattr(model.config, "attention_type", None) == "block_sparse"
    if not is_built_in or is_sparse or not hasattr(model.config, "vocab_size"):
        return
    texts = [RewardInput(text) for text in _probe_rows(model.config.vocab_size, longest)[0]]
    expected = forward(batch=texts, device=device)

    def agrees() -> bool:
        return bool((forward(batch=texts, device=device) - expected).norm() <= _tolerance(model) * expected.norm())

    skip_all_but_first(model.pretrained.base_model, model.layers, agrees)


def _tolerance(model: Classifier) -> float:
    rounded = model.pretrained.dtype != torch.float32 or getattr(model.pretrained, "is_loaded_in_8bit", False)
    return _ROUNDED_TOLERANCE if rounded else _EXACT_TOLERANCE


def _packing_trial(model: Classifier, forward: Callable[..., Tensor], longest: int, device: torch.device) -> str | None:
    """Return why the packed pass differs from the padded one, or None.

    It compares the head's input as well as its output, because a new head can be blind to a difference.
    """
    rows = _probe_rows(model.config.vocab_size, longest)
    if model.skipped_id is not None:  # a model's own code may read at the first such token, or at the very end
        text = rows[0][0].copy()
        text[[len(text) // 2, -1]] = model.skipped_id
        rows.append([text])
    texts = [RewardInput(text) for row in rows for text in row]
    batch = model.pack(rows, device)
    recurrent = RecurrenceProbe(model.pretrained)
    states: list[Tensor] = []
    with model.head.register_forward_pre_hook(lambda _, arguments: states.append(arguments[0].float())):
        with recurrent.recording():
            expected = forward(batch=texts, device=device)
        if [state.ndim for state in states] != [3]:
            return "its head does not read the last token"
        model.set_packing(True)
        with (
            AttentionProbe(model.pretrained, batch.inputs["shared_attention"], longest) as probe,
            recurrent.recording(),
        ):
            packed = forward(batch=replace(batch, inputs=batch.inputs | {"shared_attention": probe}), device=device)
    if objection := probe.objection(attention_layer_count(model.pretrained)) or recurrent.objection(batch.inputs):
        return objection

    ends = [model.read_at(text.token_ids) for text in texts]
    padded_states = torch.stack([line[end] for line, end in zip(states[0], ends, strict=True)])
    tolerance = _tolerance(model)
    if not (states[1] - padded_states).norm() <= tolerance * (padded_states - padded_states.mean(0)).norm():
        return "its hidden states differ when it is packed"
    return None if (packed - expected).norm() <= tolerance * expected.norm() else "its scores differ when it is packed"


def _probe_rows(vocabulary: int, longest: int) -> list[list[TokenIds]]:
    """Make two rows of uneven lengths, none longer than the run's own texts."""
    random, half = np.random.default_rng(0), max(1, longest // 2)

    def tokens(length: int) -> Any:
        return random.integers(vocabulary, size=min(length, half), dtype=np.int32)

    shapes = ((tokens(9), (7, 0, 10)), (tokens(4), (8, 1)))
    return [[np.concatenate([prompt, tokens(length)]) for length in lengths] for prompt, lengths in shapes]
