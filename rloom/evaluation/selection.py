"""The rows and the summary of `rloom sample`: which of a prompt's candidates are kept."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rloom.config.inference import SampleConfig
from rloom.data.cells import Cells
from rloom.data.conversations import is_blank, plain_text
from rloom.data.layouts import Layout
from rloom.data.reader import Reader
from rloom.data.unranked import read_gold_answers
from rloom.episodes.metrics import episode_counts, episode_metrics
from rloom.evaluation.items import Item, ItemReader, ItemSet, given_responses
from rloom.records import Completion, Example, Prompt, digest
from rloom.rewards.functions import nothing_scored

log = logging.getLogger(__name__)

GOLD = "gold"
# Other columns could change the layout that the next job finds.
_CARRIED = re.compile(r"(.*_)?id|answer|tools|chat_template_kwargs|enable_thinking")
_GOLD_COLUMNS = (
    "solution",
    "answer",
    "chosen",
    "completion",
    "response",
    "output",
    "summary",
    "messages",
    "conversations",
)


def reading(config: SampleConfig) -> ItemReader:
    """Return the item reader of `rloom sample`: prompts to sample from, or else the candidates in the data."""
    draws = config.model_name_or_path is not None
    columns = ("answer",) if "answer" in config.columns else _GOLD_COLUMNS if draws else _GOLD_COLUMNS[:2]

    def gold(layout: Layout, cells: Cells, example: Example) -> dict[str, str]:
        for name in columns if config.write_apo else ():
            if draws or name not in layout.columns:  # else it holds a candidate
                for text in read_gold_answers(layout, cells, example, [name]).values():
                    return {GOLD: text}
        return {}

    def make(layout: Layout, cells: Cells, example: Example) -> Item:
        carried = {
            name: cells.get(name) for name in cells.names if _CARRIED.fullmatch(name) and name not in layout.columns
        }
        # In the normal form, since the next job cannot tell that they came from Arrow or from another dialect.
        carried |= {"tools": example.variables["tools"]} if "tools" in example.variables else {}
        carried |= (
            {"answer": example.columns["answer"]} if "answer" in example.columns and not cells.has("answer") else {}
        )
        return Item(example, () if draws else given_responses(cells, example), gold(layout, cells, example), carried)

    if draws:
        return ItemReader(Reader.of_questions(config.columns), make)
    reader = Reader.of_candidates(config.columns)
    hint = f"Set `model_name_or_path` to draw candidates, or give some. {reader.hint}"
    return ItemReader(replace(reader, hint=hint), make, joins_rows=True)


def files_of(config: SampleConfig) -> list[str]:
    """Name the files of rows that the job writes."""
    return ["results.jsonl", *["pairs.jsonl"] * config.write_pairs, *["apo.jsonl"] * config.write_apo]


@dataclass(frozen=True)
class Selection:
    """What is kept of one prompt: a note for the summary, and the lines for each output file."""

    note: dict[str, Any]
    lines: dict[str, list[dict[str, Any]]]


def select(item: Item, candidates: Sequence[Completion], scores: Sequence[float], config: SampleConfig) -> Selection:
    """Choose the candidates to keep. Of equal scores the earlier goes first, and a repeated text is kept once."""
    scored = [(c, score) for c, score in zip(candidates, scores, strict=True) if not math.isnan(score)]
    usable = sorted(((c, score) for c, score in scored if not _is_blank(c)), key=lambda entry: -entry[1])
    firsts: dict[bytes, tuple[Completion, float]] = {}
    for candidate, score in usable:
        if config.min_reward is None or score >= config.min_reward:
            firsts.setdefault(digest(candidate.content), (candidate, score))
    kept = list(firsts.values())[: config.keep_top or (1 if config.min_reward is None else None)]

    prompt, carried = {"prompt": item.example.prompt}, {"row": item.example.number} | item.values
    results = [
        {
            "prompt": c.prompt_content(item.prompt()),
            "completion": c.content,
            "reward": score,
            "ended": c.ended,
        }
        | carried
        for c, score in kept
    ]
    lines = {"results.jsonl": results}
    if config.write_pairs:
        lines["pairs.jsonl"] = [pair | carried for pair in _best_and_worst(kept, scored, item.prompt())]
    if config.write_apo:
        gold = item.gold_answers.get(GOLD)
        others = [plain_text(c.content) for c in candidates if gold and plain_text(c.content).strip() != gold.strip()]
        lines["apo.jsonl"] = [prompt | {"chosen": gold, "rejected": text, "type": "apo"} | carried for text in others]
    note = {
        "scores": [score for _, score in usable],
        "candidates": len(candidates),
        "blank": sum(map(_is_blank, candidates)),
        "kept": [score for _, score in kept],
        "cut_off": sum(not candidate.ended for candidate, _ in kept),
        "lines": {name: len(rows) for name, rows in lines.items()},
    }
    counts = episode_counts(candidates)
    return Selection(note | ({"episodes": dict(counts)} if counts else {}), lines)


def _is_blank(candidate: Completion) -> bool:
    """Whether a candidate has nothing of its own. It may start with a `<think>` that the chat template opened."""
    return candidate.has_failed or is_blank(candidate.messages or candidate.text.removeprefix("<think>"))


def _best_and_worst(
    kept: list[tuple[Completion, float]], scored: list[tuple[Completion, float]], prompt: Prompt
) -> list[dict[str, Any]]:
    if not kept:
        return []
    best, high = kept[0]
    content = best.prompt_content(prompt)
    others = ((c, score) for c, score in scored if c.content != best.content and c.prompt_content(prompt) == content)
    worst, low = min(others, key=lambda entry: entry[1], default=kept[0])
    pair = {"prompt": content, "chosen": best.content, "rejected": worst.content}
    return [pair | {"chosen_reward": high, "rejected_reward": low}] if low < high else []


def best_of_n(descending: Sequence[float], candidates: int) -> NDArray[np.float64]:
    """Return the expected best of n of the candidates, drawn without replacement, for n from 1 to all of them.

    `descending` are the scores of the usable ones. A draw that holds none of them is left out.
    """
    chances = _chances_of_being_best(candidates)[:, : len(descending)]
    return chances @ np.array(descending) / chances.sum(axis=1)


@lru_cache(maxsize=64)
def _chances_of_being_best(count: int) -> NDArray[np.float64]:
    """Return P(best) at [n - 1, rank]: C(count - 1 - rank, n - 1) / C(count, n), as a running product."""
    n, rank = np.arange(1, count + 1)[:, None], np.arange(1, count)
    return np.cumprod(
        np.hstack([n / count, np.maximum(count - rank - n + 1, 0) / (count - rank)]), axis=1, dtype=np.float64
    )


def summarise(items: ItemSet, notes: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Return the job's summary, from each item's `Selection.note`."""
    row_counts, counts, lines = items.row_counts, Counter[str](), Counter[str]()
    curves: dict[int, NDArray[np.float64]] = {}  # summed, by the number of candidates
    skipped, kept_total, episodes = Counter[str](), 0.0, Counter[str]()
    for item, note in zip(items, notes, strict=True):
        size, scores = note["candidates"], note["scores"]
        counts.update(
            candidates=size, blank=note["blank"], cut_off=note["cut_off"], usable=len(scores), curves=bool(scores)
        )
        lines.update(note["lines"])
        episodes.update(note.get("episodes", {}))
        kept_total += sum(note["kept"])
        if scores:
            curves[size] = curves.get(size, 0) + best_of_n(scores, size)
        if not note["kept"]:
            skipped["below_min_reward" if scores else "no_usable_candidate"] += item.example.rows
    if not counts["usable"] and (responses := counts["candidates"] - counts["blank"]):
        raise nothing_scored(responses)
    # A prompt with fewer than n candidates gives the best of all that it has.
    curve = sum(np.pad(total, (0, max(curves) - size), mode="edge") for size, total in curves.items())
    if counts["cut_off"]:
        log.warning(
            "%d kept completions did not end: see `max_completion_length` and `missing_eos_penalty`.", counts["cut_off"]
        )
    kept = lines["results.jsonl"]
    return replace(row_counts, skipped=row_counts.skipped + skipped).row_summary(items.rows - skipped.total()) | {
        "prompts": len(items),
        "candidates": counts["candidates"],
        "blank": counts["blank"],
        "unscored": counts["candidates"] - counts["blank"] - counts["usable"],
        "kept": kept,
        "kept_cut_off": counts["cut_off"],
        "reward": kept_total / kept if kept else None,
        "rows_written": dict(lines),
        **episode_metrics(episodes),
        "best_of_n": {str(n): total / counts["curves"] for n, total in enumerate(np.ravel(curve) if curves else (), 1)},
    }
