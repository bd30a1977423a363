"""Compare policies and gold answers on the same prompts.

Workers hold one policy at a time. The baseline goes last, so that it can give log-probs to what the others wrote.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from jobs import inference
from jobs.inference import Pass
from rloom.config.generation import tool_settings
from rloom.config.inference import EvaluateConfig
from rloom.config.loading import ConfigSource
from rloom.evaluation import display
from rloom.evaluation.comparison import LlmJudge, find_systems, from_note, judge_rows, reading, result_row, to_note
from rloom.runs.reports import Callback, Result
from rloom.runs.writer import Batch

if TYPE_CHECKING:
    from actors.inference import AnswerCollector, InferenceRoles
    from rloom.evaluation.items import Item


class Evaluation:
    """The `evaluate` job: one pass for each policy, of which the baseline's also compares all answers."""

    def __init__(self, config: EvaluateConfig, dataset: Iterable[Any] | None = None) -> None:
        # Torch and Ray take seconds to import, and a mistake in the config should not wait for them.
        from rloom.evaluation.setup import prepare

        self.setup, self.data = prepare(config, reading(config), dataset)
        self._config = config
        self._has_rewards = self.setup.has_rewards
        self._systems = find_systems(config, self.data.items, self._has_rewards)
        self._sets = self.data.sets.of_items(self.data.items)
        self._llm_judge = LlmJudge(config.judge) if config.judge.url and self._systems.pairs else None

    def check(self) -> None:
        """Check the LLM judge, if there is one."""
        if self._llm_judge:
            self._llm_judge.check()

    def passes(self) -> Sequence[Pass]:
        others = [Pass(p.name, partial(self._sample_answers, n), n) for n, p in enumerate(self.setup.policies) if n > 0]
        return [
            *others,
            Pass(self._systems.baseline, self._compare, 0 if self.setup.policies else None, ["results.jsonl"]),
        ]

    def _sample_answers(self, policy: int, roles: InferenceRoles, items: list[Item], earlier: list[list[Any]]) -> Batch:
        return Batch(list(map(to_note, self._collector(roles, items).drawn(policy, self._config.num_generations))))

    def _compare(self, roles: InferenceRoles, items: list[Item], earlier: list[list[Any]]) -> Batch:
        systems, collector = self._systems, self._collector(roles, items)
        columns = [collector.drawn(0, self._config.num_generations)] if systems.policies else []
        columns += [collector.with_baseline_logprobs(n, [*map(from_note, notes)]) for n, notes in enumerate(earlier, 1)]
        columns += [collector.gold_answers(name) for name in systems.gold_answers]
        rows = [{n: a for n, a in zip(systems.names, row, strict=True) if a} for row in zip(*columns, strict=True)]
        verdicts = judge_rows(self._llm_judge, systems, items, rows) if self._llm_judge else [None] * len(rows)
        notes = [
            {"answers": {name: to_note(a) for name, a in row.items()}, "verdicts": row_verdicts}
            for row, row_verdicts in zip(rows, verdicts, strict=True)
        ]
        lines = [result_row(i, systems, r, v, self._has_rewards) for i, r, v in zip(items, rows, verdicts, strict=True)]
        if self._sets:
            lines = [line | {"set": self.data.sets.of_row(line["row"])} for line in lines]
        return Batch(notes, {"results.jsonl": lines})

    def _collector(self, roles: InferenceRoles, items: list[Item]) -> AnswerCollector:
        from actors.inference import AnswerCollector

        return AnswerCollector(roles, items, self.data.tokenizer)

    def summarise(self, notes: Iterator[Any]) -> dict[str, Any]:
        from rloom.evaluation.statistics import summarise

        kept = list(notes)
        rows = [{name: from_note(own) for name, own in note["answers"].items()} for note in kept]
        verdicts = [note["verdicts"] for note in kept] if self._llm_judge else None
        return summarise(self._systems, rows, verdicts, self._has_rewards, self._config.pass_threshold, self._sets)

    def show(self, summary: Mapping[str, Any]) -> None:
        display.show(summary)


def run(
    config: ConfigSource,
    *overrides: ConfigSource,
    dataset: Iterable[Any] | None = None,
    reward_funcs: Sequence[Callable[..., Any]] = (),
    callbacks: Sequence[Callback] = (),
    tools: Sequence[Callable[..., Any]] = (),
    environment_factory: Any = None,
) -> Result:
    """Run the job. `config` is a YAML file's path, a mapping or an `EvaluateConfig`, and so is each override.

    `dataset`, and `reward_funcs` if any are given, take the place of those that the config names.
    """
    sources = config, *overrides, tool_settings(tools, environment_factory)
    return inference.run(Evaluation(inference.load_settings(EvaluateConfig, sources, reward_funcs), dataset), callbacks)


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("evaluate")
