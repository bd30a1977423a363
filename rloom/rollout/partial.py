"""Partial rollouts: which groups are trained on, and how the others are carried into the next step."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rloom.records import POSITIONS_PER_STEP, Group


def next_part(stopping: Iterator[Group], started: int, part: int, parts: int) -> list[Group]:
    """Take the next of these parts from a rollout that has `started` so many groups. The last part takes all the rest.

    A part counts only finished groups, of which there are about as many as were started. Paused ones all stop last, so
    counting them too would put all the work of scoring and training into the first part.
    """
    wanted, groups = started * (part + 1) // parts - started * part // parts, []
    while (wanted > 0 or part == parts - 1) and (group := next(stopping, None)):
        groups.append(group)
        wanted -= not group.is_partial
    return groups


def split_finished(groups: Iterable[Group], version: int) -> tuple[list[Group], list[Group]]:
    """Return the groups that can be trained on, and the others, with their positions in the next step.

    Those that this rollout started get the `version` of its weights.
    """
    groups = [group if group.age else replace(group, version=version) for group in groups]
    carried = [replace(group, position=group.position - POSITIONS_PER_STEP) for group in groups if group.is_partial]
    return [group for group in groups if not group.is_partial], carried


def unfinished_tokens(group: Group) -> int:
    """Count the generated tokens that are prefilled again when a carried group goes on."""
    return sum(len(c.token_ids) for c in group.completions if not (c.episode.stop_reason if c.episode else c.ended))


def shard_carried(groups: Sequence[Group], ranks: int) -> list[list[Group]]:
    """Each rank's carried groups, with about as many tokens as any other's. The first ranks get more new prompts."""
    shares, loads = [list[Group]() for _ in range(ranks)], np.zeros(ranks)
    for group in sorted(groups, key=unfinished_tokens, reverse=True):
        rank = int(loads.argmin())
        shares[rank].append(group)
        loads[rank] += unfinished_tokens(group)
    return shares[::-1]
