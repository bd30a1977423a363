"""Getting a batch's answers for `rloom evaluate`, with their scores and log-probs, from the roles."""

from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from actors.inference import InferenceRoles
from actors.rollout import Rollout
from rloom.comparison.systems import Answer
from rloom.inference.items import Item
from rloom.sampling.stream import Purpose


class Answerer:
    def __init__(self, roles: InferenceRoles, items: list[Item], tokenizer: PreTrainedTokenizerBase | None) -> None:
        """`tokenizer` is the baseline's."""
        self._roles, self._items, self._tokenizer = roles, items, tokenizer

    def drawn(self, policy: int) -> list[Answer]:
        """From the policy that is loaded."""
        rollout = self._roles.sample([item.prompt(policy) for item in self._items], 1, Purpose.EVALUATION)
        completions = [group.completions[0] for group in rollout.groups]
        answers = self._scored([Answer(c.text, c.ended, c.token_ids.tolist()) for c in completions], rollout)
        if policy == 0 or not self._roles.setup.policies[policy].has_first_vocabulary:
            return answers
        # Not the sampler's own, so that both sides of the KL are rounded alike.
        logprobs = self._roles.logprobs(rollout)[:, 0]
        return [replace(answer, logprob=own) for answer, own in zip(answers, logprobs, strict=True)]

    def under_baseline(self, policy: int, answers: list[Answer]) -> list[Answer]:
        """Another policy's answers, each after the prompt as the baseline reads it. The baseline is loaded."""
        if not self._roles.setup.policies[policy].has_first_vocabulary:
            return answers
        groups = [item.group([answer.completion()], 0) for item, answer in zip(self._items, answers, strict=True)]
        logprobs = self._roles.logprobs(Rollout.of(groups))[:, 0]
        return [replace(answer, baseline_logprob=own) for answer, own in zip(answers, logprobs, strict=True)]

    def references(self, column: str) -> list[Answer | None]:
        """None where a row has none."""
        having = [item for item in self._items if column in item.references]
        answers = [Answer(item.references[column], token_ids=self._tokens(item.references[column])) for item in having]
        groups = [item.group([answer.completion()]) for item, answer in zip(having, answers, strict=True)]
        scored = iter(self._scored(answers, Rollout.of(groups)) if having else ())
        return [next(scored) if column in item.references else None for item in self._items]

    def _tokens(self, text: str) -> list[int] | None:
        return (
            None if self._tokenizer is None else self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        )

    def _scored(self, answers: Sequence[Answer], rollout: Rollout) -> list[Answer]:
        if not self._roles.config.reward_count:
            return list(answers)
        scores = self._roles.score(rollout)
        return [
            replace(
                answer, score=scores.total[at, 0], rewards={name: own[at, 0] for name, own in scores.by_reward.items()}
            )
            for at, answer in enumerate(answers)
        ]
