"""Everything about scoring, sampling or evaluating that can be checked and resolved before a worker starts."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from rloom.config.inference import EvaluateConfig, InferenceConfig, Policy, SamplingJobConfig
from rloom.data.prompts import PromptTokenizer
from rloom.data.rows import RowCounts
from rloom.data.splits import find_split
from rloom.data.tokenization import PromptEncoder, warn_of_bare_text
from rloom.episodes.setup import EpisodeSetup, load_toolbox
from rloom.episodes.toolbox import Toolbox, with_pinned_tools
from rloom.evaluation.items import ItemReader, ItemSet
from rloom.evaluation.sets import Sets
from rloom.models.quantization import check_quantization
from rloom.models.spec import (
    PolicySpec,
    check_vocabulary,
    ensure_chat_template,
    find_causal,
    find_tokenizer,
    prompt_limit,
    stop_ids_of,
    vocabulary_size,
)
from rloom.rewards.dropped import RewardDropFinder
from rloom.rewards.lookup import pin
from rloom.rewards.spec import RewardModelSpec, find_reward_model
from rloom.rollout.tool_client import ToolClient
from rloom.rollout.vllm_arguments import check_vllm, engine_arguments, sampling_arguments
from rloom.rollout.vllm_setup import VllmSetup
from rloom.runs.fingerprint import Fingerprint, fingerprint_of
from rloom.runs.paths import with_absolute_paths

log = logging.getLogger(__name__)

_SOURCE_KEYS = {"dataset_name": None, "dataset_config": None, "dataset_split": None}


@dataclass(frozen=True)
class PolicySetup:
    """One policy to sample from, with its settings resolved."""

    name: str
    config: SamplingJobConfig  # with the policy's own settings
    spec: PolicySpec
    stop_ids: tuple[int, ...] = ()
    longest_sequence: int = 0  # prompt and completion, in tokens
    has_first_vocabulary: bool = True  # so that the first policy can give log-probs to its completions
    episodes: EpisodeSetup | None = None
    tools: ToolClient | None = None  # once the tool workers have started

    @property
    def has_kl(self) -> bool:
        """Whether its KL to the first policy is measured. An episode's tokens hold its own template's replies."""
        return self.has_first_vocabulary and self.episodes is None

    def for_vllm(self, cuda: bool) -> VllmSetup:
        model = self.spec.model
        return VllmSetup(
            engine_arguments(self.config, model, self.longest_sequence, cuda),
            sampling_arguments(self.config, self.stop_ids),
            self.spec.tokenizer_places,
            adapter=(model.adapter, model.adapter_revision) if model.adapter else None,
            stop_strings=self.config.stop_strings,
            tools=self.tools,
        )


@dataclass(frozen=True)
class Setup:
    """The resolved settings that workers are given. It is small, and holds no data."""

    config: InferenceConfig
    policies: Sequence[PolicySetup]
    reward_model: RewardModelSpec | None
    columns: dict[str, bool]  # the data's other columns
    toolbox: Toolbox | None = None

    @property
    def has_rewards(self) -> bool:
        return bool(self.config.reward_count or (self.toolbox and self.toolbox.reward_names))


@dataclass(frozen=True)
class Data:
    """The job's items, fingerprint and tokenizer, which stay with the coordinator."""

    items: ItemSet
    run_fingerprint: Fingerprint
    tokenizer: PreTrainedTokenizerBase | None  # the first policy's
    sets: Sets


def prepare(config: InferenceConfig, reading: ItemReader, dataset: Iterable[Any] | None = None) -> tuple[Setup, Data]:
    """Find the models, read the data and check both, before any worker starts."""
    config = with_absolute_paths(config)
    config = config.model_copy(update={"reward_funcs": [pin(entry) for entry in config.reward_funcs]})
    policies_and_tokenizers, toolbox = [], None
    if isinstance(config, SamplingJobConfig):
        config = with_pinned_tools(config)
        toolbox = load_toolbox(config, needs_reward=not (isinstance(config, EvaluateConfig) and config.judge.url))
        policies_and_tokenizers = [_find_policy(config, entry, toolbox) for entry in config.sampled_policies()]
        reading = replace(reading, reader=reading.reader.for_episodes(config))
    tokenizers = [
        PromptTokenizer(
            PromptEncoder(tokenizer, policy.config.prompt_template, config.template_variables),
            prompt_limit(policy.config, [policy.spec.model]),
            toolbox.with_tools if toolbox else None,
        )
        for policy, tokenizer in policies_and_tokenizers
    ]
    parts = find_split(config, reading.default_splits, dataset)
    row_counts, sets = RowCounts(config.skip_bad_rows), Sets()
    if isinstance(config, EvaluateConfig) and dataset is None:
        parts = sets.watching(parts, config, reading.default_splits, row_counts)
    items = reading.items(parts, tokenizers, row_counts, config.max_rows)

    policies = []
    for number, (policy, tokenizer) in enumerate(policies_and_tokenizers):
        policy_config, model, (first, first_tokenizer) = policy.config, policy.spec.model, policies_and_tokenizers[0]
        stop_ids = stop_ids_of(
            model, tokenizer, items.conversational, policy_config.stop_token, policy_config.stop_token_id
        )
        longest, episodes = items.longest[number], policy.episodes
        if episodes:
            episodes = episodes.for_prompts(longest, tokenizers[number].limit)
            stop_ids, longest = episodes.stop_ids, episodes.longest_prompt
        check_vocabulary(model, items.largest_id[number], stop_ids)
        if policy_config.rollout.engine == "vllm":
            check_vllm(policy_config, model, stop_ids)
        if not items.conversational:
            warn_of_bare_text(tokenizer, tokenizers[number].render(next(iter(items)).example), items.row_counts)
        same_vocabulary = tokenizer.get_vocab() == first_tokenizer.get_vocab()
        policies.append(
            replace(
                policy,
                stop_ids=stop_ids,
                longest_sequence=longest + policy_config.max_completion_length,
                episodes=episodes,
                has_first_vocabulary=same_vocabulary and vocabulary_size(model) <= vocabulary_size(first.spec.model),
            )
        )
    reward = None
    if config.reward_model_name_or_path:
        reward = find_reward_model(config, items.conversational, policies[0].spec if policies else None)
        log.info("The reward model reads its input as `%s`.", reward.format.style)
        finder = RewardDropFinder(reward.formatter())
        for item in items:
            example, responses = item.example, [given.content for given in item.given] or ["A completion."]
            dropped = finder.dropped(example.prompt, responses, example.variables)
            items.row_counts.parts_dropped.update(dict.fromkeys(dropped, example.rows))
    items.row_counts.warn_of_dropped_parts()
    # The rows themselves stand for their source, which may be in memory or on the Hub.
    run_fingerprint = fingerprint_of(config.model_copy(update=_SOURCE_KEYS)) | {
        "command": config.command,
        "data": items.checksum,
    }
    setup = Setup(config, policies, reward, dict.fromkeys(items.columns, True), toolbox)
    return setup, Data(items, run_fingerprint, policies_and_tokenizers[0][1] if policies_and_tokenizers else None, sets)


def _find_policy(
    config: SamplingJobConfig, entry: Policy, toolbox: Toolbox | None
) -> tuple[PolicySetup, PreTrainedTokenizerBase]:
    policy_config = config.model_copy(update=entry.overrides)
    key = "model_name_or_path" if config.command == "sample" else f"policies.{entry.name}"
    model = find_causal(entry.model_name_or_path, key, entry.model_revision, config.trust_remote_code)
    check_quantization(policy_config.quantization, [config.policy])
    tokenizer, places = find_tokenizer(policy_config, model)
    episodes = None
    if toolbox:
        ensure_chat_template(tokenizer)
        stop_ids = stop_ids_of(model, tokenizer, True, policy_config.stop_token, policy_config.stop_token_id)
        episodes = EpisodeSetup.of(policy_config, toolbox, tokenizer, places, stop_ids)
    return PolicySetup(entry.name, policy_config, PolicySpec(model, places), episodes=episodes), tokenizer
