"""Score the responses that a data set holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jobs import inference
from jobs.inference import Pass
from rloom.config.inference import ScoreConfig
from rloom.config.loading import ConfigSource
from rloom.evaluation import scoring
from rloom.runs.reports import Callback, Result
from rloom.runs.terminal import say
from rloom.runs.writer import Batch

if TYPE_CHECKING:
    from actors.inference import InferenceRoles
    from rloom.evaluation.items import Item


class Scoring:
    """The `score` job: one pass that scores each row's responses."""

    def __init__(self, config: ScoreConfig, dataset: Iterable[Any] | None = None) -> None:
        # Torch and Ray take seconds to import, and a mistake in the config should not wait for them.
        from rloom.evaluation.setup import prepare

        self.setup, self.data = prepare(config, scoring.reading(config), dataset)

    def check(self) -> None:
        """Do nothing: reading the rows has checked all there is."""

    def passes(self) -> Sequence[Pass]:
        return [Pass("score", self._score, files=["results.jsonl"])]

    def _score(self, roles: InferenceRoles, items: list[Item], earlier: list[list[Any]]) -> Batch:
        scores = roles.score_given([item.group(item.given) for item in items])
        return Batch(scores, {"results.jsonl": list(map(scoring.scored_row, items, scores))})

    def summarise(self, notes: Iterator[Any]) -> dict[str, Any]:
        return scoring.summarise(self.data.items, notes)

    def show(self, summary: Mapping[str, Any]) -> None:
        mean = " Mean reward {reward:.3f}, spread {reward_std:.3f}." if "reward" in summary else ""
        say(("{responses} responses in {rows_used} rows." + mean).format(**summary))
        if "accuracy" in summary:
            line = (
                "Against the labels: accuracy {accuracy:.3f} ({accuracy_low:.3f} to {accuracy_high:.3f}) on {pairs} "
                "pairs, {ties} ties; longer wins {longer_wins_accuracy:.3f}; calibration error {ece:.3f}."
            )
            say(line.format(**summary), "bold")


def run(
    config: ConfigSource,
    *overrides: ConfigSource,
    dataset: Iterable[Any] | None = None,
    reward_funcs: Sequence[Callable[..., Any]] = (),
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Run the job. `config` is a YAML file's path, a mapping or a `ScoreConfig`, and so is each override.

    `dataset`, and `reward_funcs` if any are given, take the place of those that the config names.
    """
    return inference.run(
        Scoring(inference.load_settings(ScoreConfig, (config, *overrides), reward_funcs), dataset), callbacks
    )


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("score")
