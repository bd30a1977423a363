"""The coordinator's handle on the roles of the jobs that train nothing: `score`, `sample` and `evaluate`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from actors.reward import FunctionActor, RewardActor, Rewards
from actors.roles import ModelRoles
from actors.sampler import GeneratorActor, VllmGeneratorActor
from actors.starting import Workers, start_roles
from actors.tools import ToolWorkers
from cluster.checks import check_shared_folder
from cluster.group import WorkerGroup, shared
from rloom.config.inference import InferenceConfig, SamplingJobConfig
from rloom.config.roles import resolve_frozen
from rloom.data.detokenization import sampled_completion
from rloom.episodes.metrics import EnvironmentCheck
from rloom.evaluation.comparison import Answer
from rloom.evaluation.items import Item
from rloom.records import Group, PerSample, Prompt, SamplingPurpose, SamplingSeed, join_shards
from rloom.rewards.functions import TRUNCATED, Scores, TrainerState

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from rloom.evaluation.setup import PolicySetup, Setup

log = logging.getLogger("rloom.roles")


def start_workers(setup: Setup, rows: int) -> Workers:
    """Start the actors that the job needs, as yet without models. `rows` is the size of the data set."""
    needed = {"policy": setup.policies, "reward": setup.reward_model, "reward_funcs": setup.config.reward_funcs}
    generator = VllmGeneratorActor if _uses_vllm(setup.config) else GeneratorActor
    actors = {"policy": generator, "reward": RewardActor, "reward_funcs": FunctionActor}
    wanted = {role: kind for role, kind in actors.items() if needed[role]}
    return start_roles(setup.config, wanted, rows, _longest_sequence(setup))


class InferenceRoles(ModelRoles):
    """The policy and the rewards of an inference job. The workers hold one policy at a time."""

    config: InferenceConfig

    def __init__(
        self, setup: Setup, groups: Mapping[str, WorkerGroup], tools: Sequence[ToolWorkers | None] = ()
    ) -> None:
        """Resolve the config for the devices that the workers got, and import the reward functions."""
        super().__init__(setup.config, groups, _longest_sequence(setup))
        self.config = resolve_frozen(self.config, self.hardware)
        policies = [replace(policy, tools=client) for policy, client in zip_longest(setup.policies, tools)]
        self.setup, self.tools = replace(setup, config=self.config, policies=policies), next(iter(tools), None)
        scorers = groups.get("reward"), groups.get("reward_funcs")
        self._rewards = Rewards(self.config, setup.columns, *scorers, setup.toolbox)
        self._environments = EnvironmentCheck()
        self._loaded = self._has_warned = self._holds_vllm = self._has_scored = False
        self._tokenizers: dict[int, PreTrainedTokenizerBase] = {}

    def check_folder(self, run_file: Path) -> None:
        """Check that all workers can see this file of the run's folder."""
        check_shared_folder(self._groups.values(), run_file)

    def load(self, policy: int | None) -> None:
        """Load the policy with this index in place of the one before. The first call also loads the reward model."""
        setups: dict[str, object] = {}
        if not self._loaded:
            self._announce()
            setups |= {"reward": self.setup} if "reward" in self._models else {}
        if policy is not None:
            policy_setup = self.setup.policies[policy]
            resolved = {
                key: getattr(self.config, key) for key in ("dtype", "policy", "rollout", "max_tokens_per_microbatch")
            }
            policy_setup = replace(policy_setup, config=policy_setup.config.model_copy(update=resolved))
            self._seed = policy_setup.config.seed
            if _uses_vllm(self.config):
                self._load_vllm(policy_setup)
            else:
                setups["policy"] = policy_setup
        self._load(setups)
        self._loaded = True

    def _load_vllm(self, policy: PolicySetup) -> None:
        """Load the policy while no other role loads, since vLLM measures its GPU's free memory as it starts."""
        setup, workers = policy.for_vllm(self.hardware["policy"].cuda), self._models["policy"]
        if self._holds_vllm:  # shutting an engine down would destroy the process group, so new workers take the next
            workers.pool.start(["policy"])
        self._holds_vllm = True
        self._load({"policy": setup})

    def tokenizer(self, policy: int) -> PreTrainedTokenizerBase:
        """Return the tokenizer of the policy with this index."""
        from rloom.data.tokenization import load_tokenizer  # it imports torch

        if policy not in self._tokenizers:
            setup = self.setup.policies[policy]
            self._tokenizers[policy] = load_tokenizer(setup.spec.tokenizer_places, setup.config.trust_remote_code)
        return self._tokenizers[policy]

    def sample(self, prompts: Sequence[Prompt], samples: int, purpose: SamplingPurpose) -> list[Group]:
        seed = SamplingSeed(self._seed, 0, purpose)
        groups = join_shards(self._models["policy"].call(GeneratorActor.sample, shared(prompts), samples, seed).get())
        self._environments.check(groups, is_first=not self._has_scored)
        return groups

    def logprobs(self, groups: Sequence[Group]) -> PerSample:
        return np.sum(self._models["policy"].call(GeneratorActor.logprobs, shared(groups)).get(), axis=0)

    def score(self, groups: Sequence[Group]) -> Scores:
        scores = self._rewards.score(groups, TrainerState(0, 1, 0.0))
        if scores.metrics.get(TRUNCATED) and not self._has_warned:
            log.warning("Some inputs lose their start to the reward model's length limit.")
            self._has_warned = True
        if not self._has_scored and np.isnan(scores.total).all():  # a long job should not say so only at its end
            log.warning("No response of the first batch has a score: every reward gave None or NaN.")
        self._has_scored = True
        return scores

    def score_given(self, groups: Sequence[Group]) -> list[list[float]]:
        """Score completions that the data set holds. Returns each group's scores; a group may be empty."""
        filled = [group for group in groups if group.completions]
        totals = iter(self.score(filled).total if filled else ())
        return [next(totals)[: len(group.completions)].tolist() if group.completions else [] for group in groups]


class AnswerCollector:
    """Collects a batch's answers for `rloom evaluate` from the roles, with their scores and log-probs."""

    def __init__(self, roles: InferenceRoles, items: list[Item], tokenizer: PreTrainedTokenizerBase | None) -> None:
        """`tokenizer` is the baseline's."""
        self._roles, self._items, self._tokenizer = roles, items, tokenizer

    def drawn(self, policy: int, samples: int) -> list[list[Answer]]:
        """Sample and score answers for each item. `policy` is the index of the policy that is loaded."""
        prompts = [item.prompt(policy) for item in self._items]
        groups = self._roles.sample(prompts, samples, SamplingPurpose.EVALUATION)
        answers = self._scored([list(map(Answer.of, group.completions)) for group in groups], groups)
        if policy == 0 or not self._roles.setup.policies[policy].has_kl:
            return answers
        # The log-probs are recomputed, and not the sampler's, so that both sides of the KL are rounded alike.
        logprobs = self._roles.logprobs(groups)
        return _updated(answers, lambda index: {"logprob": logprobs[index]})

    def with_baseline_logprobs(self, policy: int, answers: list[list[Answer]]) -> list[list[Answer]]:
        """Add the baseline's log-probs to another policy's answers. The baseline must be loaded.

        Each answer follows the prompt as the baseline reads it.
        """
        if any(own[0].with_special_tokens is None and own[0].episode is None for own in answers):
            answers = self._scored_again(policy, answers)
        if not self._roles.setup.policies[policy].has_kl:
            return answers
        groups = [item.group(map(Answer.completion, own), 0) for item, own in zip(self._items, answers, strict=True)]
        logprobs = self._roles.logprobs(groups)
        return _updated(answers, lambda index: {"baseline_logprob": logprobs[index]})

    def gold_answers(self, column: str) -> list[list[Answer]]:
        """Return each item's scored gold answer of `column`, as a list that is empty where a row has none."""
        with_gold = [item for item in self._items if column in item.gold_answers]
        answers = [
            [Answer(item.gold_answers[column], token_ids=self._tokens(item.gold_answers[column]))] for item in with_gold
        ]
        groups = [item.group([answer.completion()]) for item, [answer] in zip(with_gold, answers, strict=True)]
        scored = iter(self._scored(answers, groups) if with_gold else ())
        return [next(scored) if column in item.gold_answers else [] for item in self._items]

    def _scored_again(self, policy: int, answers: list[list[Answer]]) -> list[list[Answer]]:
        """Decode and score the answers that an older release stored, or they would not compare with the baseline's."""
        tokenizer, groups, decoded = self._roles.tokenizer(policy), [], []
        for item, [answer] in zip(self._items, answers, strict=True):
            old = answer.completion()
            new = sampled_completion(tokenizer, item.prompt(policy), old.token_ids, old.ended, old.sampler_logprobs)
            groups.append(item.group([new], policy))
            decoded.append([replace(Answer.of(new), logprob=answer.logprob)])
        return self._scored(decoded, groups)

    def _tokens(self, text: str) -> list[int] | None:
        return (
            None if self._tokenizer is None else self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        )

    def _scored(self, answers: list[list[Answer]], groups: Sequence[Group]) -> list[list[Answer]]:
        if not self._roles.setup.has_rewards:
            return answers
        scores = self._roles.score(groups)
        return _updated(
            answers,
            lambda index: {
                "score": scores.total[index],
                "rewards": {name: values[index] for name, values in scores.by_reward.items()},
            },
        )


def _updated(answers: list[list[Answer]], fields: Callable[[tuple[int, int]], dict[str, Any]]) -> list[list[Answer]]:
    """Give each answer the `fields` of its index: that of its item, and its own among that item's."""
    return [[replace(answer, **fields((row, n))) for n, answer in enumerate(own)] for row, own in enumerate(answers)]


def _uses_vllm(config: InferenceConfig) -> bool:
    return isinstance(config, SamplingJobConfig) and config.rollout.engine == "vllm"


def _longest_sequence(setup: Setup) -> int | None:
    return max((policy.longest_sequence for policy in setup.policies), default=None)
