"""DPO in the coordinator: checking the config, reading the data, and evaluating."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rloom.algorithms.dpo.dataset import SetBuilder
from rloom.algorithms.dpo.objective import ResponseSums, dpo_metrics
from rloom.algorithms.dpo.trainer import DpoTrainer, Preference, Setup
from rloom.algorithms.preferences.dataset import PreferenceData, PreferenceDataset
from rloom.algorithms.preferences.evaluation import PreferenceReport, sets_by_prefix
from rloom.algorithms.preferences.pairs import Pairs, accuracy_interval, credit
from rloom.algorithms.reference import find_named_reference, find_reference
from rloom.algorithms.supervised import EvalStep, SupervisedAlgorithm
from rloom.config.dpo import DpoConfig
from rloom.data.reader import Reader
from rloom.data.rows import RowCounts
from rloom.data.splits import find_splits, steps_of_run
from rloom.data.tokenization import PromptEncoder, warn_of_bare_text
from rloom.errors import RunError
from rloom.models.spec import (
    ModelSpec,
    check_trainable,
    check_vocabulary,
    context_length,
    ensure_chat_template,
    find_causal,
    find_tokenizer,
    stop_ids_of,
    vocabulary_size,
    warn_of_long_rope,
    with_adapter_settings,
    with_router_loss,
)
from rloom.runs.model_card import CardText
from rloom.runs.paths import with_absolute_paths
from rloom.runs.state import BestMetric

log = logging.getLogger(__name__)

ROWS_PER_CALL = 1024


class Dpo(SupervisedAlgorithm):
    """The algorithm of `rloom dpo`."""

    trainer = DpoTrainer
    reader = Reader.of_responses
    card = CardText(
        "DPO policy",
        "text-generation",
        "A reward is `beta` times a response's log-probability minus the reference's.",
        ("max_steps", "batch_size", "learning_rate", "max_length", "beta", "loss_type", "loss_weights"),
        ("loss", "eval_loss", "eval_rewards/accuracies", "eval_rewards/margins", "eval_rewards/chosen"),
    )
    best_metric = BestMetric("eval_loss", -1)
    setup: Setup
    data: PreferenceData

    def __init__(self, config: DpoConfig, train_dataset: Any = None, eval_dataset: Any = None) -> None:
        self.setup, self.data = prepare(config, train_dataset, eval_dataset)
        self.evaluates_first = config.reference.model_name_or_path is not None  # or every margin is 0

    @property
    def models(self) -> tuple[ModelSpec | None, ...]:
        return self.setup.model, self.setup.reference

    def rows(self, numbers: NDArray[np.int64]) -> list[Preference]:
        return list(map(Preference, self.data.train.rankings(numbers)))

    def evaluate(self, step: int, eval_step: EvalStep) -> PreferenceReport:
        config, sets = self.setup.config, self.data.held_out
        tables, metrics = {name: _sums_of(rows, eval_step) for name, rows in sets.items()}, dict[str, float]()
        for prefix, names in sets_by_prefix(sets).items():
            pairs = Pairs.of(ranking for name in names for _, ranking in sets[name].entries())
            sums = ResponseSums(*np.hstack([tables[name] for name in names]))
            rewards = sums.rewards(config.beta)
            low, high = accuracy_interval((rewards[pairs.better] > rewards[pairs.worse]).astype(float), pairs.row)
            own = dpo_metrics(sums, pairs, config) | {"rewards/accuracies_low": low, "rewards/accuracies_high": high}
            own["longer_wins_accuracy"] = float(credit(sums.tokens[pairs.better] - sums.tokens[pairs.worse]).mean())
            metrics |= {prefix + name: value for name, value in own.items()}
        each = {name: ResponseSums(*table) for name, table in tables.items()}
        scores = {name: sums.rewards(config.beta) for name, sums in each.items()}
        lengths = {name: sums.tokens for name, sums in each.items()}
        return PreferenceReport(step, metrics, sets, scores, lengths, self.data.tokenizer.decode, _summary_line)


def prepare(
    config: DpoConfig, train_dataset: Iterable[Any] | None = None, eval_dataset: Any = None
) -> tuple[Setup, PreferenceData]:
    """Check and resolve the config, find the models, and tokenise the data, before any worker starts."""
    config = with_absolute_paths(config)
    model = find_causal(
        config.model_name_or_path, "model_name_or_path", config.model_revision, config.trust_remote_code
    )
    config = with_router_loss(with_adapter_settings(config, model), model)
    check_trainable(config, [config.policy, config.reference])
    tokenizer, _ = find_tokenizer(config, model)
    reference = (find_named_reference if config.precompute_ref_log_probs else find_reference)(config, model, tokenizer)
    contexts = [context_length(spec.config()) for spec in (model, reference or model)]
    limit = min(filter(None, (config.max_length, *contexts)), default=None)
    if config.max_length and limit != config.max_length:
        log.info("`max_length` is lowered to %s tokens, the most that the model takes.", limit)

    encoder = PromptEncoder(tokenizer, config.prompt_template, config.template_variables)
    builder = SetBuilder(config.overlong == "skip", vocabulary_size(model), tokenizer, encoder, limit)
    splits, row_counts = find_splits(config, train_dataset, eval_dataset), RowCounts(config.skip_bad_rows)
    examples = Reader.of_responses(config.columns).read(splits.train, row_counts)
    data = PreferenceData(*builder.build_all(examples, row_counts, splits, config), tokenizer)
    config = config.model_copy(update={"max_steps": steps_of_run(len(data.train), config), "max_length": limit})
    data.log_rows(config.max_steps, f"lose their end to the limit of {limit} tokens")

    conversational, largest_id = _survey(data)
    if conversational:
        ensure_chat_template(tokenizer)
    elif isinstance(prompt := next(data.train.entries([0]))[0].prompt, str) and prompt:
        warn_of_bare_text(tokenizer, encoder.render(prompt), data.train.row_counts)
    check_vocabulary(model, largest_id, ())
    warn_of_long_rope(model, data.longest_text)
    stop_ids = stop_ids_of(model, tokenizer, conversational)
    return Setup(
        config=config, model=model, reference=reference, longest_text=data.longest_text, stop_ids=stop_ids
    ), data


def _survey(data: PreferenceData) -> tuple[bool, int]:
    """Warn of what the rows hold that DPO reads otherwise than a user may think. Returns whether any is a conversation,
    and the largest token id.
    """
    conversational, largest_id, with_margins, with_replies = False, 0, 0, 0
    for example, ranking in (entry for rows in (data.train, *data.held_out.values()) for entry in rows.entries()):
        turns = [turn for response in example.responses if not isinstance(response, str) for turn in response]
        conversational |= bool(turns) or not isinstance(example.prompt, str)
        largest_id = max(largest_id, *(int(text.token_ids.max()) for text in ranking.texts))
        with_margins += bool(example.margin or example.apo)
        with_replies += any(turn["role"] != "assistant" for turn in turns)
    if with_margins:
        log.warning("%d rows have a `margin` or `type: apo`. Only `rloom reward` reads those.", with_margins)
    if with_replies:
        log.warning(
            "In %d rows a response holds a tool's or a user's turn. As in TRL, its tokens count as the policy's. To "
            "avoid that, move the turns up to the last one into the prompt.",
            with_replies,
        )
    return conversational, largest_id


def _sums_of(rows: PreferenceDataset, eval_step: EvalStep) -> NDArray[np.float64]:
    parts = (rows.rankings(slice(start, start + ROWS_PER_CALL)) for start in range(0, len(rows), ROWS_PER_CALL))
    table = np.hstack([eval_step(list(map(Preference, rankings))) for rankings in parts])
    if not np.isfinite(ResponseSums(*table).logps).all():
        raise RunError("The policy gives log-probs that are not finite. Lower `learning_rate`.")
    return table


def _summary_line(metrics: Mapping[str, float]) -> str:
    accuracy, low, high = (metrics[f"rewards/accuracies{end}"] for end in ("", "_low", "_high"))
    return (
        f"loss {metrics['loss']:.4f}  accuracy {accuracy:.3f} ({low:.3f} to {high:.3f}) on {metrics['pairs']} pairs; "
        f"margin {metrics['rewards/margins']:.3f}  chosen reward {metrics['rewards/chosen']:.3f}"
    )
