"""Compare policies and reference answers on the same prompts.

Workers hold one policy at a time. The baseline goes last, so that it can give log-probs to what the others wrote.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from jobs import passes
from jobs.passes import Pass
from rloom.comparison import display
from rloom.comparison.systems import Answer, find_systems, judge_rows, reading, result_row
from rloom.config.inference import EvaluateConfig
from rloom.config.loading import ConfigSource
from rloom.runs.ledger import Batch
from rloom.runs.reports import Callback, Result
from rloom.services.judge import LanguageModelJudge

if TYPE_CHECKING:
    from actors.answers import Answerer
    from actors.inference import InferenceRoles
    from rloom.inference.items import Item


class Evaluation:
    def __init__(self, config: EvaluateConfig, dataset: Iterable[Any] | None = None) -> None:
        # Torch and Ray take seconds to import, and a mistake in the config should not wait for them.
        from rloom.inference.setup import prepare

        self.setup, self.data = prepare(config, reading(config), dataset)
        self._systems, self._rewarded = find_systems(config, self.data.items), config.reward_count > 0
        self._judge = LanguageModelJudge(config.judge) if config.judge.url and self._systems.pairs else None

    def check(self) -> None:
        if self._judge:
            self._judge.check()

    def passes(self) -> Sequence[Pass]:
        others = [Pass(p.name, partial(self._draw, n), n) for n, p in enumerate(self.setup.policies) if n > 0]
        return [
            *others,
            Pass(self._systems.baseline, self._compare, 0 if self.setup.policies else None, ["results.jsonl"]),
        ]

    def _draw(self, policy: int, roles: InferenceRoles, items: list[Item], earlier: list[list[Any]]) -> Batch:
        return Batch([asdict(answer) for answer in self._answerer(roles, items).drawn(policy)])

    def _compare(self, roles: InferenceRoles, items: list[Item], earlier: list[list[Any]]) -> Batch:
        systems, answerer = self._systems, self._answerer(roles, items)
        columns: list[Sequence[Answer | None]] = [answerer.drawn(0)] if systems.policies else []
        columns += [answerer.under_baseline(n, [Answer(**own) for own in notes]) for n, notes in enumerate(earlier, 1)]
        columns += [answerer.references(name) for name in systems.references]
        rows = [{n: a for n, a in zip(systems.names, own, strict=True) if a} for own in zip(*columns, strict=True)]
        verdicts = judge_rows(self._judge, systems, items, rows) if self._judge else [None] * len(rows)
        notes = [
            {"answers": {name: asdict(a) for name, a in row.items()}, "verdicts": own}
            for row, own in zip(rows, verdicts, strict=True)
        ]
        lines = [result_row(i, systems, r, v, self._rewarded) for i, r, v in zip(items, rows, verdicts, strict=True)]
        return Batch(notes, {"results.jsonl": lines})

    def _answerer(self, roles: InferenceRoles, items: list[Item]) -> Answerer:
        from actors.answers import Answerer

        return Answerer(roles, items, self.data.tokenizer)

    def summarise(self, notes: Iterator[Any]) -> dict[str, Any]:
        from rloom.comparison.summary import summarise

        kept = list(notes)
        rows = [{name: Answer(**own) for name, own in note["answers"].items()} for note in kept]
        return summarise(
            self._systems, rows, [note["verdicts"] for note in kept] if self._judge else None, self._rewarded
        )

    def show(self, summary: Mapping[str, Any]) -> None:
        display.show(summary)


def run(
    config: ConfigSource,
    *overrides: ConfigSource,
    dataset: Iterable[Any] | None = None,
    reward_funcs: Sequence[Callable[..., Any]] = (),
    callbacks: Sequence[Callback] = (),
) -> Result:
    """`dataset`, and `reward_funcs` if any are given, take the place of those that the config names."""
    return passes.run(
        Evaluation(passes.settings_of(EvaluateConfig, (config, *overrides), reward_funcs), dataset), callbacks
    )


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("evaluate")
