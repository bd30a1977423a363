"""Reward-model training in the coordinator: checking the config, reading the data, and saving the record."""

import itertools
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from rloom import storage
from rloom.algorithms.reward_model.dataset import Data, SetBuilder, choose_format, choose_pad_token
from rloom.algorithms.reward_model.evaluation import Evaluator
from rloom.algorithms.reward_model.trainer import RewardTrainer
from rloom.algorithms.supervised import EvalStep, SupervisedAlgorithm, SupervisedSetup
from rloom.checkpoints.folder import CheckpointFolder
from rloom.config.reward import RewardConfig
from rloom.data.reader import Reader
from rloom.data.rows import RowCounts
from rloom.data.splits import find_splits, steps_of_run
from rloom.errors import UserError
from rloom.models.spec import (
    ModelSpec,
    check_trainable,
    find_model,
    find_tokenizer,
    warn_of_long_rope,
    with_adapter_settings,
)
from rloom.records import Ranking
from rloom.rewards.formatting import InputFormat, RewardFormatter, RewardRecord, read_record
from rloom.rewards.lookup import find_function, pin_name
from rloom.rewards.spec import as_in_its_own_code, check_embeddings, head_labels
from rloom.runs.export_record import ExportRecord
from rloom.runs.folder import TRAINING_RECORD, RunFolder
from rloom.runs.model_card import CardText
from rloom.runs.paths import with_absolute_paths
from rloom.runs.reports import Report
from rloom.runs.resuming import outside_checkpoint
from rloom.runs.state import BestMetric

log = logging.getLogger(__name__)

_ROWS_TO_DETECT_FORMAT = 100


@dataclass(frozen=True, kw_only=True)
class Setup(SupervisedSetup):
    """The setup of the workers of `rloom reward`."""

    config: RewardConfig
    format: InputFormat
    has_head: bool  # it is a reward model already


class RewardModelling(SupervisedAlgorithm):
    """The algorithm of `rloom reward`."""

    trainer = RewardTrainer
    reader = Reader.of_responses
    card = CardText(
        "Reward model",
        "text-classification",
        "`reward_model.json` says how its input is formatted, and how its scores are spread.",
        ("max_steps", "batch_size", "learning_rate", "max_length", "reward_input", "center_rewards_coefficient"),
        ("eval_accuracy", "eval_accuracy_low", "eval_accuracy_high", "eval_longer_wins_accuracy", "eval_ece"),
    )
    best_metric = BestMetric("eval_accuracy")
    setup: Setup
    data: Data

    def __init__(self, config: RewardConfig, train_dataset: Any = None, eval_dataset: Any = None) -> None:
        self.setup, self.data = prepare(config, train_dataset, eval_dataset)
        self.evaluates_first = self.setup.has_head
        self._evaluator = Evaluator(self.data, self.setup.config)

    def rows(self, numbers: NDArray[np.int64]) -> list[Ranking]:
        return self.data.train.rankings(numbers)

    def evaluate(self, step: int, eval_step: EvalStep) -> Report:
        return self._evaluator.evaluate(step, eval_step)

    def save_extras(self, folder: Path, step: int, eval_step: EvalStep) -> dict[str, float]:
        spread = self._evaluator.spread(step, eval_step)
        self._record().model_copy(update={"scores": spread}).save(folder)
        return {"score_mean": spread.mean, "score_std": spread.std}

    def export_record(self) -> ExportRecord:
        return super().export_record().model_copy(update={"reward": self._record()})

    def _record(self) -> RewardRecord:
        return RewardRecord(input=self.setup.format, quantization=self.setup.config.quantization)


def prepare(
    config: RewardConfig, train_dataset: Iterable[Any] | None = None, eval_dataset: Any = None
) -> tuple[Setup, Data]:
    """Check and resolve the config, find the model, and tokenise the data, before any worker starts."""
    config = with_absolute_paths(config)
    compute_metrics = config.compute_metrics
    if isinstance(compute_metrics, str):
        name = pin_name(compute_metrics, "compute_metrics")
        config = config.model_copy(update={"compute_metrics": name})
        compute_metrics = find_function(name, "compute_metrics")
    model, has_head = _find_backbone(config)
    config = with_adapter_settings(config, model)
    check_trainable(config, [config.reward])
    tokenizer, _ = find_tokenizer(config, model)
    vocabulary = check_embeddings(model, tokenizer)

    splits, reader = find_splits(config, train_dataset, eval_dataset), Reader.of_responses(config.columns)
    row_counts = RowCounts(config.skip_bad_rows)
    examples = reader.read(splits.train, row_counts)
    first = list(itertools.islice(examples, _ROWS_TO_DETECT_FORMAT))
    input_format = choose_format(config, model, tokenizer, first, has_head)
    if record := read_record(model):
        input_format = input_format.model_copy(update={"skipped_token_id": record.input.skipped_token_id})
    elif has_head:
        config, input_format = _with_original_reading(config, input_format, model, tokenizer, vocabulary)
    with_variables = input_format.model_copy(update={"row_variables": True})
    formatter = RewardFormatter(tokenizer, with_variables, config.chat_template_date)
    builder = SetBuilder(config.overlong == "skip", vocabulary, formatter)
    train, held_out = builder.build_all(itertools.chain(first, examples), row_counts, splits, config)

    if input_format.style == "chat" and train.index["variables"].any():  # else later jobs give it none either
        input_format = with_variables
    steps = steps_of_run(len(train), config)
    resolved = {"max_steps": steps, "max_length": input_format.max_length, "reward_input": input_format.style}
    config = config.model_copy(update=resolved)
    data = Data(train, held_out, tokenizer, compute_metrics)
    warn_of_long_rope(model, data.longest_text)
    _log_setup(config, data)
    if (pad_id := input_format.skipped_token_id) is None:
        pad_id = choose_pad_token(tokenizer, input_format, vocabulary)
    else:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
        log.info("The head goes on reading the last token that is not its pad token, %s.", tokenizer.pad_token)
    setup = Setup(
        config=config,
        model=model,
        longest_text=data.longest_text,
        saved_pad_id=pad_id,
        skipped_id=input_format.skipped_token_id,
        format=input_format,
        has_head=has_head,
    )
    return setup, data


def _find_backbone(config: RewardConfig) -> tuple[ModelSpec, bool]:
    """Find the model, and say whether it has a reward head already."""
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


def _with_original_reading(
    config: RewardConfig, rlooms: InputFormat, model: ModelSpec, tokenizer: PreTrainedTokenizerBase, vocabulary: int
) -> tuple[RewardConfig, InputFormat]:
    """Choose the format for a head that another library trained, and resolve `keep_score_position` if it matters."""
    original = as_in_its_own_code(rlooms, model, tokenizer)
    if original.skipped_token_id == choose_pad_token(tokenizer, rlooms, vocabulary):  # no text ends in that one
        original = original.model_copy(update={"skipped_token_id": None})
    keeps = config.keep_score_position
    if original == rlooms or keeps is False or (keeps is None and _began_without_the_key(config)):
        return config, rlooms
    return config.model_copy(update={"keep_score_position": True}), original


def _began_without_the_key(config: RewardConfig) -> bool:
    """Whether the job resumes a run from before `keep_score_position`, which has trained the head at the last token."""
    earlier = outside.state if (outside := outside_checkpoint(config)) else None
    if config.output_dir:
        folder = RunFolder(storage.location(config.output_dir))
        if CheckpointFolder(folder.path).complete() or folder.read_json("summary.json"):
            earlier = folder.read_json(TRAINING_RECORD)
    return earlier is not None and "keep_score_position" not in earlier.get("identity", {})


def _log_setup(config: RewardConfig, data: Data) -> None:
    data.log_rows(config.max_steps, f"lose their start to the limit of {config.max_length} tokens")
    log.info("The model reads its input as `%s`.", config.reward_input)
    if config.reward_input != "chat" and (turns := int(data.train.index["turns"].sum())):
        log.warning("%d training rows are conversations, but get no chat template: see `reward_input`.", turns)
    if config.compute_metrics is not None and not data.held_out:
        log.warning("`compute_metrics` has no effect without held-out data. Set `eval_dataset_size`.")
