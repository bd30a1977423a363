"""The metrics of episodes, their logged transcripts, and the check that their environments work."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rloom.data.conversations import is_blank
from rloom.errors import RunError
from rloom.records import UNKNOWN_TOOL, Completion, Group, StopReason

log = logging.getLogger(__name__)

_GROUPS_TO_COMPARE = 4


def episode_counts(completions: Iterable[Completion]) -> Counter[str]:
    """Count what happened in some episodes."""
    counts = Counter[str]()
    for completion in completions:
        if (episode := completion.episode) is None:
            continue
        counts.update(["episodes", f"stop/{episode.stop_reason}"])
        counts["turns"] += sum(message["role"] == "assistant" for message in completion.messages or ())
        counts["reply_tokens"] += (
            len(completion.token_ids) - completion.length - episode.start if completion.length else 0
        )
        counts["milliseconds"] += round(1000 * sum(call.seconds for call in episode.calls))
        counts["shortened"] += sum(call.is_shortened for call in episode.calls)
        for call in episode.tool_calls:
            name = UNKNOWN_TOOL if call.failure == "unknown_tool" else call.name  # a policy may invent any number
            counts.update(["calls", f"tool/{name}/calls"])
            counts[f"tool/{name}/failures"] += bool(call.failure)
            counts.update(["failures", f"failure/{call.failure}"] if call.failure else [])
    return counts


def summed_counts(parts: Iterable[Mapping[str, int]]) -> Counter[str]:
    """Add counts up. Unlike `+`, this keeps those that are 0."""
    total = Counter[str]()
    for part in parts:
        total.update(part)
    return total


def episode_metrics(counts: Counter[str]) -> dict[str, float]:
    """Turn counts into metrics. The first two are TRL's."""
    if not (episodes := counts["episodes"]):
        return {}
    metrics = {
        "tools/call_frequency": counts["calls"] / episodes,
        "tools/failure_frequency": counts["failures"] / max(1, counts["calls"]),
        "tools/mean_seconds": counts["milliseconds"] / 1000 / episodes,
        "tools/shortened": counts["shortened"],
        "episodes/mean_turns": counts["turns"] / episodes,
        "episodes/mean_reply_tokens": counts["reply_tokens"] / episodes,
    }
    metrics |= {f"episodes/stop_reason/{reason}": counts[f"stop/{reason}"] / episodes for reason in StopReason}
    for old, new in (("tool/", "tools/by_name/"), ("failure/", "tools/failures/")):
        metrics |= {new + name.removeprefix(old): counts[name] for name in sorted(counts) if name.startswith(old)}
    return metrics


def transcript(completion: Completion) -> dict[str, Any]:
    """Return what a logged row has of an episode, and nothing for any other completion."""
    if (episode := completion.episode) is None:
        return {}
    row = {"messages": completion.messages or [], "stop_reason": episode.stop_reason}
    return row | {name: text for name, text in (("observation", episode.observation), ("error", episode.error)) if text}


class EnvironmentCheck:
    """The watch on environments that fail. It warns of the first, and stops a job in which most cannot start."""

    def __init__(self) -> None:
        self._has_warned = self._was_failing = self._has_compared = False

    def check(self, groups: Sequence[Group], is_first: bool, paused: Sequence[Group] = ()) -> None:
        """Check the groups that a step or a batch has finished, and those that it has started and `paused`.

        Unless it is the job's first, one step alone may have had bad luck with its rows.
        """
        started = [*(group for group in groups if not group.age), *paused]
        self._check_variety(started)
        failed = [(g.prompt.row, c.episode.error) for g in groups for c in g.completions if c.episode and c.has_failed]
        episodes = [(g.prompt.row, c, c.episode.error) for g in started for c in g.completions if c.episode]
        unstarted = [(row, error) for row, completion, error in episodes if not completion.length]
        is_failing = 2 * len(unstarted) > len(episodes)
        if is_failing and (is_first or self._was_failing):
            raise RunError(
                f"The environments of {len(unstarted)} of {len(episodes)} episodes could not start. "
                "On row {} (counted from 0): {}".format(*unstarted[0])
            )
        self._was_failing = is_failing
        if failed and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%d episodes stay unscored, since their environments failed. The metric "
                "`episodes/stop_reason/environment_failed` counts them from here on. On row %d (counted from 0): %s",
                *(len(failed), *failed[0]),
            )

    def _check_variety(self, groups: Sequence[Group]) -> None:
        """Warn once if an environment that writes the whole prompt writes the same one for all rows."""
        blank = [group for group in groups if is_blank(group.prompt.content)]
        texts = {c.episode.observation for group in blank for c in group.completions if c.episode and c.length}
        if len(blank) >= _GROUPS_TO_COMPARE and not self._has_compared:
            self._has_compared = True
            if len(texts) == 1:
                log.warning(
                    "`reset` wrote the same prompt for %d rows. Each episode has a new environment in a new process, "
                    "so a counter or an iterator never moves on. Choose the task by a column, or with `random`.",
                    len(blank),
                )
