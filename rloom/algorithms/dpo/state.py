"""The coordinator's state of a DPO run, which watches for a collapse of the chosen responses' log-probability."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rloom.config.dpo import DpoConfig
from rloom.runs.reports import Report
from rloom.runs.state import TrainState

log = logging.getLogger(__name__)

COLLAPSE = "chosen_collapse"

_LASTING = 10  # steps in a row
# Rises of the chosen tokens' loss, in nats a token: one that counts if it has doubled, and one that counts by itself.
_DOUBLED_RISE, _LARGE_RISE = 0.25, 1.0


@dataclass(frozen=True)
class DpoReport(Report):
    """The report of a DPO step."""

    warnings: list[dict[str, Any]] = field(default_factory=list)

    def headline(self, prefix: str = "") -> str:
        accuracy, margin = (self.metrics[f"{prefix}rewards/{name}"] for name in ("accuracies", "margins"))
        return f"{super().headline(prefix)}  accuracy {accuracy:.2f}  margin {margin:z.3f}"

    def logged_rows(self) -> dict[str, Iterator[dict[str, Any]]]:
        return {"warnings.jsonl": iter(self.warnings)} if self.warnings else {}


def has_collapsed(nll: float, reference_nll: float) -> bool:
    """Whether the chosen tokens have become far less likely. Some fall is usual, since DPO asks only for a margin."""
    return nll - reference_nll > min(_LARGE_RISE, max(_DOUBLED_RISE, reference_nll))


class DpoState(TrainState):
    """The training state of a DPO run. It warns once, after an evaluation or a run of steps with a collapse."""

    config: DpoConfig

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"collapse": {"in_a_row": self._in_a_row, "has_warned": self._has_warned}}

    def restore(self, state: Mapping[str, Any], same_folder: bool = True) -> None:
        super().restore(state, same_folder)
        self._in_a_row: int = state.get("collapse", {}).get("in_a_row", 0)
        self._has_warned: bool = same_folder and state.get("collapse", {}).get("has_warned", False)

    def record_step(self, report: Report) -> Report:
        metrics, warnings = super().record_step(report).metrics, []
        trained = metrics["nll/chosen"], metrics["nll/reference"]
        held_out = metrics.get("eval_nll/chosen", 0.0), metrics.get("eval_nll/reference", 0.0)
        self._in_a_row = self._in_a_row + 1 if has_collapsed(*trained) else 0
        if not self._has_warned and (has_collapsed(*held_out) or self._in_a_row >= _LASTING):
            message = self._message(*(held_out if has_collapsed(*held_out) else trained))
            log.warning("%s", message)
            self._has_warned, warnings = True, [{"step": report.step, "kind": COLLAPSE, "message": message}]
        return DpoReport(report.step, metrics, warnings)

    def _message(self, nll: float, reference_nll: float) -> str:
        config = self.config
        with_sft = (
            "a larger weight for `sft`" if "sft" in config.loss_type else f"`loss_type: [{config.loss_type[0]}, sft]`"
        )
        return (
            f"The chosen responses' log-probability has collapsed: their loss is {nll:.2f} nats a token, and "
            f"{reference_nll:.2f} under the reference. The margins may still grow, while the policy moves to text "
            f"that is in neither response. Try `learning_rate: {config.learning_rate / 3:.1e}`, "
            f"`beta: {2 * config.beta:g}` or {with_sft}."
        )
