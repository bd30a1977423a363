"""Everything about training a reward model that can be checked and settled before a worker starts."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from rloom.config.reward import RewardConfig
from rloom.data.order import steps_of_run
from rloom.data.reader import Reader
from rloom.data.rows import Tally
from rloom.data.splits import choose_held_out, find_splits
from rloom.errors import UserError
from rloom.models.spec import ModelSpec, find_model
from rloom.ranking.dataset import RankingSet, SetBuilder
from rloom.ranking.input_format import choose_format, choose_pad_token
from rloom.records import checksum_of
from rloom.rewards.formatting import RewardFormatter
from rloom.rewards.lookup import find_function, pin_name
from rloom.rewards.record import InputFormat, RewardRecord, ScoreSpread
from rloom.rewards.spec import check_embeddings, head_labels
from rloom.runs.paths import with_absolute_paths
from rloom.sampling.spec import find_tokenizer
from rloom.training.preparation import check_trainable, following_adapter, warn_of_long_rope

log = logging.getLogger(__name__)

_ROWS_THAT_SHOW_THE_KIND = 100


@dataclass(frozen=True)
class Setup:
    """What workers are told. It is small, and holds no data."""

    config: RewardConfig
    model: ModelSpec
    format: InputFormat
    has_head: bool  # it is a reward model already
    longest_text: int  # in tokens
    saved_pad_id: int | None

    def record(self, spread: ScoreSpread) -> RewardRecord:
        return RewardRecord(input=self.format, quantization=self.config.quantization, scores=spread)


@dataclass(frozen=True)
class Data:
    """What stays with the coordinator."""

    train: RankingSet
    held_out: dict[str, RankingSet]
    tokenizer: PreTrainedTokenizerBase
    compute_metrics: Callable[..., Any] | None

    @cached_property
    def checksum(self) -> str:
        return _checksum([self.train])

    @cached_property
    def held_out_checksum(self) -> str:
        return _checksum(self.held_out.values())

    def accounts(self) -> dict[str, Any]:
        accounts = _accounts([self.train], "")
        return accounts | _accounts(list(self.held_out.values()), "eval_") if self.held_out else accounts


def _checksum(sets: Iterable[RankingSet]) -> str:
    rows = (row for own in sets for _, row in own.entries())
    return checksum_of([*(text.token_ids for text in row.texts), [*row.scores, row.margin, row.apo]] for row in rows)


def prepare(
    config: RewardConfig, train_dataset: Iterable[Any] | None = None, eval_dataset: Any = None
) -> tuple[Setup, Data]:
    config = with_absolute_paths(config)
    compute_metrics = config.compute_metrics
    if isinstance(compute_metrics, str):
        name = pin_name(compute_metrics, "compute_metrics")
        config = config.model_copy(update={"compute_metrics": name})
        compute_metrics = find_function(name, "compute_metrics")
    model, has_head = _find_backbone(config)
    config = following_adapter(config, model)
    check_trainable(config, [config.reward])
    tokenizer, _ = find_tokenizer(config, model)
    vocabulary = check_embeddings(model, tokenizer)

    splits, reader = find_splits(config, train_dataset, eval_dataset), Reader.of_responses(config.columns)
    tally = Tally(config.skip_bad_rows)
    examples = reader.read(splits.train, tally)
    first = list(itertools.islice(examples, _ROWS_THAT_SHOW_THE_KIND))
    input_format = choose_format(config, model, tokenizer, first, has_head)
    builder = SetBuilder(RewardFormatter(tokenizer, input_format), config.overlong == "skip", vocabulary)
    train, held_out = builder.build(itertools.chain(first, examples), tally, splits.name), {}
    for name, parts in splits.held_out.items():
        tally = Tally(config.skip_bad_rows)
        held_out[name] = builder.build(reader.read(parts, tally), tally, f"The held-out data `{name}`")
    if splits.carves:
        chosen = choose_held_out(train.index["prompt"], config)
        train, held_out["held_out"] = train.split(chosen)

    steps = steps_of_run(len(train), config)
    settled = {"max_steps": steps, "max_length": input_format.max_length, "reward_input": input_format.style}
    config = config.model_copy(update=settled)
    longest = max(int(rows.index["longest"].max()) for rows in (train, *held_out.values()))
    warn_of_long_rope(model, longest)
    data = Data(train, held_out, tokenizer, compute_metrics)
    _announce(config, data)
    pad_id = choose_pad_token(tokenizer, input_format, vocabulary)
    return Setup(config, model, input_format, has_head, longest, pad_id), data


def _find_backbone(config: RewardConfig) -> tuple[ModelSpec, bool]:
    model = find_model(config.model_name_or_path, "model_name_or_path", config.model_revision, config.trust_remote_code)
    architecture, labels = model.config(), head_labels(model)
    known = architecture.model_type in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    if not (known or hasattr(architecture, "auto_map")) or architecture.is_encoder_decoder:
        raise UserError(
            f"`model_name_or_path`: {model.name} is a {architecture.model_type} model. A reward model needs a causal "
            "model or an encoder for which transformers has a sequence-classification class."
        )
    if labels is not None and len(labels) > 1:
        if model.adapter:
            raise UserError(f"The adapter {model.name} has a head of {len(labels)} classes. Merge it into its base.")
        log.info("A new head with one output replaces that of %d classes.", len(labels))
    return model, labels is not None and len(labels) == 1


def _accounts(sets: list[RankingSet], prefix: str) -> dict[str, Any]:
    tally = Tally(read=sum(s.tally.read for s in sets), skipped=sum((s.tally.skipped for s in sets), Counter[str]()))
    truncated = sum(int((s.index["rows"] * s.index["truncated"]).sum()) for s in sets)
    return tally.accounts(sum(s.rows for s in sets), prefix) | {f"{prefix}rows_truncated": truncated}


def _announce(config: RewardConfig, data: Data) -> None:
    accounts = data.accounts()
    held_out = accounts.get("eval_rows_used", 0)
    log.info("%d rows to train on, %d held out; %s steps.", accounts["rows_used"], held_out, config.max_steps)
    log.info("The model reads its input as `%s`.", config.reward_input)
    for prefix, name in (("", "training"), ("eval_", "held-out")):
        skipped = Counter(accounts.get(f"{prefix}rows_skipped", {}))
        if reasons := [f"{count} {reason}" for reason, count in skipped.items() if reason != "held_out"]:
            log.warning("Skipped %s rows: %s.", name, ", ".join(reasons))
        if truncated := accounts.get(f"{prefix}rows_truncated"):
            log.warning("%d %s rows lose their start to the limit of %s tokens.", truncated, name, config.max_length)
    if blank := int(data.train.index["blank"].sum()):
        log.warning("%d training rows have an empty response, and are used. Remove those where it is missing.", blank)
    if config.reward_input != "chat" and (turns := int(data.train.index["turns"].sum())):
        log.warning("%d training rows are conversations, but get no chat template: see `reward_input`.", turns)
    if config.compute_metrics is not None and not data.held_out:
        log.warning("`compute_metrics` has no effect without held-out data. Set `eval_dataset_size`.")
