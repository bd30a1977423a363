"""What the doctor's checks find, and how that is shown and stored."""

import json
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from rloom.doctor.checks import CHECKS, Settings
from rloom.runs.terminal import say, show_table

Status = Literal["passed", "warning", "failed", "skipped"]

_SUMMARY_CHARACTERS = 160


@dataclass(frozen=True)
class Case:
    """The start of the next part of a check, announced so that a crash or a hang can be attributed to it."""

    name: str
    avoided_by: Settings | None = None  # the settings that avoid its failure, if they differ from the check's


@dataclass(frozen=True)
class Finding:
    """One outcome of a check: a status, a text, and perhaps a measured value."""

    status: Status
    text: str
    value: float | None = None
    limit: float | None = None  # the largest value that passes, if the value is a numerical error
    case: str = ""

    @classmethod
    def of_error(cls, subject: str, error: float, limit: float, remark: str = "") -> "Finding":
        """Make a finding that passes if the numerical error is within the limit. NaN fails."""
        text = f"{subject}: {error:.2g} (limit {limit:.2g}){remark}"
        return cls("passed" if error <= limit else "failed", text, error, limit)

    def __str__(self) -> str:
        return f"{self.case}: {self.text}" if self.case else self.text


Findings = Iterator[Case | Finding]


@dataclass
class Result:
    """The findings of one check. It grows while the check runs, and so keeps what came before a crash."""

    check: str
    ran_with: Settings = field(default_factory=dict)  # settings that avoid the faults that other checks found
    findings: list[Finding] = field(default_factory=list)
    avoided_by: Settings = field(default_factory=dict)
    where: str = ""
    seconds: float = 0.0
    _case: Case = Case("")

    def add(self, *entries: Case | Finding) -> "Result":
        """Record findings under the current case, and collect the settings that avoid the failed ones."""
        for entry in entries:
            if isinstance(entry, Case):
                self._case = entry
                continue
            self.findings.append(replace(entry, case=self._case.name))
            if entry.status == "failed":
                stated = self._case.avoided_by
                self.avoided_by = merged([self.avoided_by, CHECKS[self.check].avoided_by if stated is None else stated])
        return self

    @property
    def status(self) -> Status:
        statuses = {finding.status for finding in self.findings}
        worst_first: tuple[Status, ...] = ("failed", "warning", "passed")
        return next((status for status in worst_first if status in statuses), "skipped")

    @property
    def summary(self) -> str:
        shown = [finding for finding in self.findings if finding.status == self.status]
        if self.status == "passed":
            shares = [(finding.value or 0) / finding.limit for finding in shown if finding.limit]
            parts = [str(finding) for finding in shown if finding.limit is None]
            parts += [f"{len(shares)} comparisons, the worst at {max(shares):.0%} of its limit"] if shares else []
            text = "; ".join(parts)
        else:
            text = str(shown[0]).splitlines()[0] if shown else ""
        text = text if len(text) <= _SUMMARY_CHARACTERS else text[:_SUMMARY_CHARACTERS] + "..."
        return f"(with {as_flags(self.ran_with)}) {text}" if self.ran_with else text

    def as_json(self) -> dict[str, Any]:
        fields = {key: value for key, value in asdict(self).items() if not key.startswith("_")}
        return {"check": self.check, "status": self.status, "summary": self.summary} | fields


def merged(settings: Iterable[Settings]) -> Settings:
    """Merge settings: lists are joined, and otherwise the first value of a key stays."""
    total: Settings = {}
    for key, value in (item for mapping in settings for item in mapping.items()):
        total[key] = sorted({*total.get(key, ()), *value}) if isinstance(value, list) else total.get(key, value)
    return total


def as_flags(settings: Settings) -> str:
    """Write settings as command-line flags."""

    def written(value: Any) -> str:
        return " ".join(value) if isinstance(value, list) else json.dumps(value).strip('"')

    return " ".join(f"--{key} {written(value)}" for key, value in settings.items())


def failed_causes(check: str, results: Iterable[Result]) -> list[Result]:
    """Return the failed checks that this one builds on."""
    return [result for result in results if result.status == "failed" and result.check in CHECKS[check].builds_on]


def settings_for(check: str, results: Iterable[Result]) -> Settings:
    """Return the settings that avoid the faults found so far in the checks that this one builds on."""
    return merged(cause.avoided_by for cause in failed_causes(check, results))


def checks_to_retry(results: Sequence[Result]) -> dict[str, Settings]:
    """Return the failed checks that another's fault may explain, each with the settings under which to retry it."""
    due: dict[str, Settings] = {}
    for result in results:  # each comes after those whose settings it takes
        confirmed = [other for other in results if other.check not in due]
        settings = merged([result.ran_with, settings_for(result.check, confirmed)])
        if result.status == "failed" and settings != result.ran_with:
            due[result.check] = settings
    return due


def show(results: Sequence[Result]) -> None:
    """Print the details and then the table, so that the table stays on the screen."""
    for result in results:
        if lines := list(_details(result, results)):
            say(f"\n{result.check}" + (f", on {result.where}" if result.where else ""), "bold")
            say(textwrap.indent("\n".join(lines), "  "))
    show_table(
        [
            {
                "check": result.check,
                "result": "FAILED" if result.status == "failed" else result.status,
                "time": f"{math.ceil(result.seconds)} s" if result.seconds else "",
                "what it found": result.summary,
            }
            for result in results
        ]
    )
    if settings := merged(result.avoided_by for result in results):
        say(f"To avoid what failed, give jobs these flags: {as_flags(settings)}", "bold")


def fix_for(result: Result, results: Iterable[Result]) -> str:
    """Return the advice for a failed check: its likely cause, and how to avoid it."""
    unavoidable = [cause.check for cause in failed_causes(result.check, results) if not cause.avoided_by]
    sentences = [
        f"This may follow from the failure of {' and '.join(unavoidable)}." if unavoidable else "",
        f"To avoid it: {as_flags(result.avoided_by)}." if result.avoided_by else "",
        CHECKS[result.check].advice,
    ]
    return " ".join(filter(None, sentences))


def _details(result: Result, results: Sequence[Result]) -> Iterator[str]:
    """Yield the lines on what did not pass, and its fix. All nodes are listed, since the table has no room for them."""
    if result.status != "skipped":
        shown = (finding for finding in result.findings if finding.status != "passed" or result.check == "nodes")
        yield from (f"{finding.status}: {finding}" for finding in shown)
    if result.status == "failed":
        faulty = {finding.case for finding in result.findings if finding.status == "failed"}
        sound = dict.fromkeys(finding.case for finding in result.findings if finding.case not in {"", *faulty})
        yield from [f"Nothing failed in: {'; '.join(sound)}."] if sound else []
        yield from filter(None, [fix_for(result, results)])
