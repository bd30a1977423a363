"""Rejection sampling: keep the best of several responses to each prompt."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jobs import inference
from jobs.inference import Pass
from rloom.config.generation import tool_settings
from rloom.config.inference import SampleConfig
from rloom.config.loading import ConfigSource
from rloom.errors import UserError
from rloom.evaluation import selection
from rloom.records import SamplingPurpose
from rloom.runs.reports import Callback, Result
from rloom.runs.terminal import say, show_table
from rloom.runs.writer import Batch

if TYPE_CHECKING:
    from actors.inference import InferenceRoles
    from rloom.evaluation.items import Item


class RejectionSampling:
    """The `sample` job: one pass that samples or reads each prompt's candidates, scores them and selects."""

    def __init__(self, config: SampleConfig, dataset: Iterable[Any] | None = None) -> None:
        # Torch and Ray take seconds to import, and a mistake in the config should not wait for them.
        from rloom.evaluation.setup import prepare

        self._config, self._files = config, selection.files_of(config)
        self.setup, self.data = prepare(config, selection.reading(config), dataset)

    def check(self) -> None:
        if self._config.write_apo and not self.data.items.gold_answers:
            raise UserError("`write_apo` needs gold answers, and no row has one. Name them: `columns: {answer: NAME}`.")

    def passes(self) -> Sequence[Pass]:
        return [Pass("sample", self._select, 0 if self.setup.policies else None, self._files)]

    def _select(self, roles: InferenceRoles, items: list[Item], earlier: list[list[Any]]) -> Batch:
        if self.setup.policies:
            prompts = [item.prompt(0) for item in items]
            groups = roles.sample(prompts, self._config.num_generations, SamplingPurpose.REJECTION_SAMPLING)
            scores = roles.score(groups).total.tolist()
        else:
            groups = [item.group(item.given) for item in items]
            scores = roles.score_given(groups)
        chosen = [
            selection.select(item, group.completions, group_scores, self._config)
            for item, group, group_scores in zip(items, groups, scores, strict=True)
        ]
        lines = {name: [line for selected in chosen for line in selected.lines[name]] for name in self._files}
        return Batch([selected.note for selected in chosen], lines)

    def summarise(self, notes: Iterator[Any]) -> dict[str, Any]:
        return selection.summarise(self.data.items, notes)

    def show(self, summary: Mapping[str, Any]) -> None:
        if curve := summary["best_of_n"]:
            shown = [n for n in curve if int(n).bit_count() == 1 or int(n) == len(curve)]
            show_table([{"best of": n, "expected reward": f"{curve[n]:.3f}"} for n in shown])
        say("Kept {kept} of {candidates} candidates for {prompts} prompts.".format(**summary), "bold")
        for reason in ("no_usable_candidate", "below_min_reward"):
            if count := summary["rows_skipped"].get(reason):
                say(f"{count} rows have no result: {reason}.")


def run(
    config: ConfigSource,
    *overrides: ConfigSource,
    dataset: Iterable[Any] | None = None,
    reward_funcs: Sequence[Callable[..., Any]] = (),
    callbacks: Sequence[Callback] = (),
    tools: Sequence[Callable[..., Any]] = (),
    environment_factory: Any = None,
) -> Result:
    """Run the job. `config` is a YAML file's path, a mapping or a `SampleConfig`, and so is each override.

    `dataset`, and `reward_funcs` if any are given, take the place of those that the config names.
    """
    sources = config, *overrides, tool_settings(tools, environment_factory)
    return inference.run(
        RejectionSampling(inference.load_settings(SampleConfig, sources, reward_funcs), dataset), callbacks
    )


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("sample")
