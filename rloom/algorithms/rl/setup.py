"""Preparing an RL run: all that can be checked and resolved before a worker starts or a weight loads."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase

from rloom.algorithms.reference import ReferenceSetup, find_reference
from rloom.algorithms.rl.advantages import AdvantageFunction
from rloom.algorithms.rl.distill import check_distillation, find_teacher, teacher_top_k
from rloom.algorithms.rl.grpo import DIVISORS  # with the losses that it registers
from rloom.config.distill import DistillConfig
from rloom.config.grpo import GrpoConfig
from rloom.config.rloo import RlooConfig
from rloom.config.scoring import ScoringConfig, eval_reward_config
from rloom.data import tokenization
from rloom.data.prompts import PromptSet, PromptTokenizer, load_prompts
from rloom.data.tokenization import PromptEncoder
from rloom.engine.ranks import Ranks
from rloom.episodes.setup import EpisodeSetup, load_toolbox
from rloom.episodes.toolbox import with_pinned_tools
from rloom.errors import UserError
from rloom.models.spec import (
    ModelSpec,
    PolicySpec,
    check_trainable,
    check_vocabulary,
    ensure_chat_template,
    find_causal,
    find_tokenizer,
    prompt_limit,
    stop_ids_of,
    warn_of_long_rope,
    with_adapter_settings,
    with_router_loss,
)
from rloom.records import checksum_of
from rloom.rewards.dropped import RewardDropFinder
from rloom.rewards.lookup import load_function, pin, pin_name, sources_of
from rloom.rewards.spec import RewardModelSpec, find_reward_model
from rloom.rollout.tool_client import ToolClient
from rloom.rollout.vllm_arguments import check_vllm, engine_arguments, sampling_arguments
from rloom.rollout.vllm_setup import VllmSetup
from rloom.runs.paths import with_absolute_paths

if TYPE_CHECKING:
    from rloom.algorithms.rl.policy import Policy

log = logging.getLogger(__name__)

_FEW_EVAL_COMPLETIONS = 64


@dataclass(frozen=True)
class EvalRewardSetup:
    """The setup of the held-out reward model's workers."""

    config: ScoringConfig
    reward_model: RewardModelSpec | None


@dataclass(frozen=True)
class Setup:
    """The resolved config and model specs that RL workers are built from. It is small, and holds no data."""

    config: RlooConfig
    policy: ModelSpec
    reference: ModelSpec | None  # or the teacher; None if there is none, or if the policy stands in
    reward_model: RewardModelSpec | None
    tokenizer_places: list[tuple[str, str | None]]
    stop_ids: tuple[int, ...]
    longest_sequence: int  # prompt and completion, in tokens
    columns: dict[str, bool]  # the data's other columns, and whether training and held-out data both have each
    eval_reward_model: RewardModelSpec | None
    held_out_columns: tuple[str, ...]
    loss_sources: Mapping[str, bytes] | None = None  # the text of a `loss_func`, for workers that lack its files
    episodes: EpisodeSetup | None = None
    tools: ToolClient | None = None  # once the tool workers have started

    @property
    def shares_reference(self) -> bool:
        """Whether the policy also serves as the reference, so that no reference workers are needed."""
        return self.config.has_reference and self.reference is None

    def for_reference(self) -> ReferenceSetup:
        config, model = self.config, self.reference
        assert model is not None
        setup = ReferenceSetup(
            model, config, config.reference, config.token_budget, self.longest_sequence, config.temperature
        )
        if isinstance(config, DistillConfig):
            return replace(setup, weights=config.teacher_weights, top_k=teacher_top_k(config, self.policy, model))
        return setup

    def for_eval_reward_model(self) -> EvalRewardSetup:
        return EvalRewardSetup(eval_reward_config(self.config), self.eval_reward_model)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return tokenization.load_tokenizer(self.tokenizer_places, self.config.trust_remote_code)

    def load_trainer(self, ranks: Ranks) -> "Policy":
        from rloom.algorithms.rl.policy import Policy  # it imports this module

        return Policy(self, ranks)

    def with_config(self, config: RlooConfig) -> "Setup":
        return replace(self, config=config)


@dataclass(frozen=True)
class Data:
    """The tokenised prompts of an RL run, and their tokenizer. They stay with the coordinator."""

    train: PromptSet
    held_out: PromptSet
    tokenizer: PreTrainedTokenizerBase  # with the chat template that the run uses

    @cached_property
    def checksum(self) -> str:
        return _checksum(self.train)

    @cached_property
    def held_out_checksum(self) -> str:
        return _checksum(self.held_out)

    @property
    def conversational(self) -> bool:
        return self.train.statistics.conversational


def prepare(
    config: RlooConfig, train_dataset: Iterable[Any] | None = None, eval_dataset: Iterable[Any] | None = None
) -> tuple[Setup, Data]:
    """Check and resolve the config, find the models, and load the prompts."""
    config = with_pinned_tools(with_absolute_paths(_with_checked_objective(config)))
    keys = ("reward_funcs", "eval_reward_funcs")
    config = config.model_copy(update={key: [pin(entry, key) for entry in getattr(config, key)] for key in keys})
    policy = find_causal(
        config.model_name_or_path, "model_name_or_path", config.model_revision, config.trust_remote_code
    )
    config = with_router_loss(with_adapter_settings(config, policy), policy)
    check_trainable(config, [config.policy, *[config.reference] * (not isinstance(config, DistillConfig))])
    tokenizer, places = find_tokenizer(config, policy)
    toolbox = load_toolbox(config, needs_reward=not isinstance(config, DistillConfig))
    reference: ModelSpec | None
    if isinstance(config, DistillConfig):
        reference = find_teacher(config, policy, tokenizer)
        check_distillation(config, policy, reference, bool(toolbox and toolbox.reward_names))
    else:
        reference = find_reference(config, policy, tokenizer)

    encoder = PromptEncoder(tokenizer, config.prompt_template, config.template_variables)
    limit = prompt_limit(config, [policy, reference or policy])
    episodes = None
    if toolbox:
        ensure_chat_template(tokenizer)
        stop_ids = stop_ids_of(policy, tokenizer, True, config.stop_token, config.stop_token_id)
        episodes = EpisodeSetup.of(config, toolbox, tokenizer, places, stop_ids)
    prompt_tokenizer = PromptTokenizer(encoder, limit, toolbox.with_tools if toolbox else None)
    train, held_out = load_prompts(config, prompt_tokenizer, train_dataset, eval_dataset)
    if config.dataset_weights:
        _check_sources(config.dataset_weights, train)
    parts = [part.statistics for part in (train, held_out) if part.prompts]
    conversational = any(part.conversational for part in parts)
    stop_ids = stop_ids_of(policy, tokenizer, conversational, config.stop_token, config.stop_token_id)
    longest_prompt = max(part.longest for part in parts)
    if episodes:
        episodes = episodes.for_prompts(longest_prompt, limit)
        stop_ids, longest_prompt = episodes.stop_ids, episodes.longest_prompt
    check_vocabulary(policy, max(part.highest_token_id for part in parts), stop_ids)
    if config.rollout.engine == "vllm":
        check_vllm(config, policy, stop_ids)
    if conversational:
        ensure_chat_template(tokenizer)

    epochs_in_steps = math.ceil(config.num_train_epochs * len(train.prompts) / config.prompts_per_step)
    config = config.model_copy(update={"max_steps": config.max_steps or epochs_in_steps})
    longest = longest_prompt + config.max_completion_length
    warn_of_long_rope(policy, longest)
    reward, eval_reward = (
        find_reward_model(scoring, conversational, PolicySpec(policy, places))
        if scoring.reward_model_name_or_path
        else None
        for scoring in (config, eval_reward_config(config))
    )
    if config.has_eval_rewards:
        _check_eval_rewards(config, held_out)
    for part in (train, held_out):
        _report_dropped_parts(part, reward)
    _log_setup(config, train, held_out, limit, stop_ids, reward, eval_reward)
    first, last = parts[0].columns, parts[-1].columns
    columns = {name: name in first and name in last for name in sorted(first | last)}
    if "messages" in columns and not conversational:
        log.warning("`prompt` is read, as plain text. For the chat template, set `columns: {messages: messages}`.")
    elif not conversational:
        tokenization.warn_of_bare_text(tokenizer, encoder.render(train.prompts[0].content), train.row_counts)
    setup = Setup(
        config, policy, reference, reward, places, stop_ids, longest, columns, eval_reward, tuple(sorted(last))
    )
    setup = replace(setup, episodes=episodes)
    if isinstance(config, GrpoConfig) and isinstance(config.loss_func, str):
        setup = replace(setup, loss_sources=sources_of([config.loss_func]))
    return setup, Data(train, held_out, tokenizer)


def vllm_setup(setup: "Setup", cuda: bool, sleeps: bool) -> VllmSetup:
    """Build the setup of the run's vLLM workers."""
    arguments = engine_arguments(setup.config, setup.policy, setup.longest_sequence, cuda, sleeps)
    sampling = sampling_arguments(setup.config, setup.stop_ids)
    return VllmSetup(arguments, sampling, setup.tokenizer_places, sleeps, None, setup.config.stop_strings, setup.tools)


def _with_checked_objective(config: RlooConfig) -> RlooConfig:
    """Check that the loss exists and that the user's own functions load, and make the paths of those absolute."""
    is_grpo = isinstance(config, GrpoConfig)
    losses = [name for name, divisor in DIVISORS.items() if (divisor != "sequences") == is_grpo]
    if config.loss_type not in losses:
        elsewhere = " `rloom grpo` has it." * (config.loss_type in DIVISORS and not is_grpo)
        raise UserError(f"`loss_type` is {config.loss_type!r}, and the losses are: {', '.join(losses)}.{elsewhere}")
    if not isinstance(config, GrpoConfig):
        return config
    named = {key: name for key in ("advantage_func", "loss_func") if isinstance(name := getattr(config, key), str)}
    config = config.model_copy(update={key: pin_name(name, key) for key, name in named.items()})
    AdvantageFunction(config)
    if config.loss_func:
        load_function(config.loss_func, key="loss_func")
    return config


def _check_sources(weights: list[float], train: PromptSet) -> None:
    sources = train.by_source()
    if len(sources) != len(weights):
        raise UserError(f"`dataset_weights` has {len(weights)} entries, and the data has {len(sources)} sources.")
    if empty := [name for name, prompts in sources.items() if not prompts]:
        raise UserError(f"`dataset_weights` gives {empty[0]} a share, but it has no prompts to train on.")


def _check_eval_rewards(config: RlooConfig, held_out: PromptSet) -> None:
    key = "eval_reward_model_name_or_path" if config.eval_reward_model_name_or_path else "eval_reward_funcs"
    if not held_out.prompts:
        raise UserError(
            f"`{key}` names a held-out reward, but there are no held-out prompts for it to score. "
            "Set `eval_steps`, which holds some out, or `eval_dataset_name`."
        )
    models = [
        (scoring.reward_model_name_or_path, scoring.reward_label) for scoring in (config, eval_reward_config(config))
    ]
    if (models[0][0] and models[0] == models[1]) or any(
        func in config.reward_funcs for func in config.eval_reward_funcs
    ):
        log.warning("A held-out reward is also a training reward, so it cannot tell whether that reward is gamed.")
    if config.eval_steps is None:
        log.info("Held-out rewards score only the start and the end of the run. Set `eval_steps` for more.")
    if (completions := len(held_out.prompts) * config.num_generations_eval) < _FEW_EVAL_COMPLETIONS:
        log.info(
            "With %d held-out completions, a gamed reward may pass for noise. Raise `num_generations_eval`.",
            completions,
        )


def _report_dropped_parts(part: PromptSet, reward: RewardModelSpec | None) -> None:
    """Warn of the parts of prompts that the policy or the reward model does not read."""
    if reward is not None:
        finder = RewardDropFinder(reward.formatter())
        for prompt in part.prompts:
            part.row_counts.parts_dropped.update(finder.dropped(prompt.content, ["A completion."], prompt.variables))
    part.row_counts.warn_of_dropped_parts()


def _log_setup(
    config: RlooConfig,
    train: PromptSet,
    held_out: PromptSet,
    limit: int | None,
    stop_ids: tuple[int, ...],
    reward: RewardModelSpec | None,
    eval_reward: RewardModelSpec | None,
) -> None:
    log.info(
        "%d prompts to train on, %d held out; steps: %s.", len(train.prompts), len(held_out.prompts), config.max_steps
    )
    skipped = train.row_counts.skipped + held_out.row_counts.skipped
    if skipped["prompt_too_long"]:
        log.warning("Skipped %d prompts of more than %s tokens.", skipped["prompt_too_long"], limit)
    if skipped["empty_prompt"]:
        log.warning("Skipped %d rows with an empty prompt.", skipped["empty_prompt"])
    if skipped["bad_row"]:
        log.warning("Skipped %d bad rows.", skipped["bad_row"])
    if config.retire_pass_rate and config.reward_count > 1 and config.pass_threshold == 1:
        log.warning(
            "`retire_pass_rate` retires a prompt by the sum of all %d rewards, which counts as right from 1. If a "
            "wrong answer can score that, or a right one less, set `pass_threshold`.",
            config.reward_count,
        )
    if config.top_k or config.top_p < 1:
        log.warning(
            "With `top_k` or `top_p`, samples no longer follow the policy: the gradient is biased, and KL can go "
            "negative. Prefer a lower `temperature`."
        )
    if not (stop_ids or config.stop_strings):
        log.warning("There is no stop token, so every completion runs to `max_completion_length`.")
    if reward is not None:
        log.info("The reward model reads its input as `%s`.", reward.format.style)
    if eval_reward is not None:
        log.info("The held-out reward model reads its input as `%s`.", eval_reward.format.style)


def _checksum(part: PromptSet) -> str:
    written = part.row_counts.written_columns
    return checksum_of((prompt.token_ids, [prompt.content, written(prompt.columns)]) for prompt in part.prompts)
