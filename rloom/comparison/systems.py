"""The systems that are compared, and what each made of a prompt."""

import itertools
import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rloom.config.inference import EvaluateConfig
from rloom.data.cells import Cells
from rloom.data.layouts import Layout
from rloom.data.reader import Reader
from rloom.data.references import reference_answers
from rloom.data.rows import plain_name
from rloom.errors import UserError, suggest
from rloom.inference.items import Item, ItemSet, Reading
from rloom.records import Completion, Example, fingerprint
from rloom.services.judge import LanguageModelJudge, Match, Verdict

log = logging.getLogger(__name__)

_PERHAPS_KEYS = ("answer", "final_answer", "label", "output", "solution")
_NO_ANSWER = re.compile(r"\s*([-+]?[\d.,]+|true|false|\w)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Answer:
    """A field that was not measured is None. It is stored as JSON while the run goes on."""

    text: str
    ended: bool | None = None
    token_ids: list[int] | None = None
    score: float | None = None
    rewards: dict[str, float | None] = field(default_factory=dict)
    logprob: float | None = None  # under the policy that wrote it
    baseline_logprob: float | None = None

    def completion(self) -> Completion:
        token_ids = np.array(self.token_ids or [], np.int32)
        return Completion(token_ids, self.text, self.ended is not False, np.zeros(len(token_ids), np.float32))


@dataclass(frozen=True)
class Systems:
    policies: Sequence[str]
    references: Sequence[str]

    @property
    def names(self) -> list[str]:
        return [*self.policies, *self.references]

    @property
    def baseline(self) -> str:
        return self.names[0]

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Each system against the baseline and each reference, every two of them once."""
        rivals = list(dict.fromkeys([self.baseline, *self.references]))
        ordered = [(name, rival) for rival in rivals for name in self.names if name != rival]
        # A policy stands first against a reference, and otherwise the later system against the earlier.
        rank = {name: (name in self.policies, at) for at, name in enumerate(self.names)}
        return list(dict.fromkeys((a, b) if rank[a] > rank[b] else (b, a) for a, b in ordered))

    @property
    def other_pairs(self) -> list[tuple[str, str]]:
        """Those that `pairs` leaves out: two policies, neither of them the baseline."""
        return [(later, earlier) for earlier, later in itertools.combinations(self.policies[1:], 2)]


def reading(config: EvaluateConfig) -> Reading:
    def make(layout: Layout, cells: Cells, example: Example) -> Item:
        return Item(example, references=reference_answers(layout, cells, example, config.reference_columns))

    return Reading(Reader.of_questions(config.columns), make, ("test", "validation", "dev"))


def find_systems(config: EvaluateConfig, items: ItemSet) -> Systems:
    references = list(items.references)
    for name in config.reference_columns or ():
        if not {plain_name(name), plain_name(config.columns.get(name, name))} & set(map(plain_name, references)):
            raise UserError(f"`reference_columns`: no row has an answer in `{name}`.{suggest(name, items.columns)}")
    prompts, worded = set(), set()
    for item in items:
        prompts.add(fingerprint(item.example.prompt))
        worded |= {name for name, text in item.references.items() if not _NO_ANSWER.fullmatch(text)}
    if config.reference_columns is None:  # a column of numbers or letters is a key for a checker
        references = [name for name in references if name in worded or plain_name(name) not in _PERHAPS_KEYS]
    systems = Systems([policy.name for policy in config.policies], references)
    if not systems.names:
        raise UserError("There is nothing to evaluate. Set `policies`, or name answers in `reference_columns`.")
    if clash := set(systems.policies) & set(references):
        raise UserError(f"`{min(clash)}` names both a policy and a column of answers. Rename the policy.")
    if not config.reward_count and not systems.pairs:
        raise UserError("A language-model judge compares two systems, and there is one. Add a policy or a reward.")
    if references:
        log.info("Reference answers: %s.", ", ".join(references))
    if len(prompts) < 0.9 * len(items):
        log.warning("Only %d of the %d prompts differ, so the intervals may be too narrow.", len(prompts), len(items))
    return systems


def judge_rows(
    judge: LanguageModelJudge, systems: Systems, items: Sequence[Item], rows: Sequence[Mapping[str, Answer]]
) -> list[list[Verdict] | None]:
    """For each row, a verdict on each of `systems.pairs`."""
    matches = [
        [
            Match(item.example.prompt, row[a].text, row[b].text) if a in row and b in row else None
            for a, b in systems.pairs
        ]
        for item, row in zip(items, rows, strict=True)
    ]
    verdicts = iter(judge.compare([match for own in matches for match in own if match]))
    return [[next(verdicts) if match else Verdict(math.nan) for match in own] for own in matches]


def result_row(
    item: Item, systems: Systems, answers: Mapping[str, Answer], verdicts: Sequence[Verdict] | None, rewarded: bool
) -> dict[str, Any]:
    """`verdicts` has one for each of `systems.pairs`. With no reward, a score is the mean of a system's outcomes."""
    judged = list(zip(systems.pairs, verdicts, strict=True)) if verdicts is not None else []
    row: dict[str, Any] = {"prompt": item.example.prompt}
    for name in systems.names:
        answer = answers.get(name)
        outcomes = [v.outcome if name == a else 1 - v.outcome for (a, b), v in judged if name in (a, b)]
        known = [outcome for outcome in outcomes if not math.isnan(outcome)]
        score = (answer and answer.score) if rewarded else sum(known) / len(known) if known else None
        row |= {f"{name}_output": answer and answer.text, f"{name}_score": score}
    row["row"] = item.example.number
    if verdicts is not None:
        row["judge"] = [{"system": a, "against": b, "outcome": verdict.outcome} for (a, b), verdict in judged]
    return row
