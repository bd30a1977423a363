"""Trying each reward function on gold answers and on a blank, which one that works tells apart."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from rloom.check.faults import Faults
from rloom.check.inputs import JobInputs
from rloom.config.scoring import RewardService, ScoringConfig, service_of
from rloom.data.cells import is_filled
from rloom.data.literals import parse_literal
from rloom.data.messages import normal_messages
from rloom.data.rows import plain_name
from rloom.records import Completion, Group, Prompt
from rloom.rewards.functions import RewardFunctions, TrainerState
from rloom.rewards.lookup import load_function, pin, sources_of

log = logging.getLogger(__name__)

_ROWS = 4
_GOLD_COLUMNS = ("solution", "answer", "ground_truth", "gold", "reference", "target")
# Where a policy writes the responses, those in the data are gold answers too.
_RESPONSE_COLUMNS = ("completion", "response", "output", "chosen", "label", "messages", "conversations")


@dataclass(frozen=True)
class RewardTrial:
    """A reward function's mean score for a blank, and for the gold answers that it told from one, or else the first."""

    name: str
    blank: float  # NaN if it had no opinion
    gold: float = math.nan
    gold_source: str | None = None  # None if the data has no gold answers, and empty if they were not tried


def try_rewards(config: ScoringConfig, inputs: JobInputs, faults: Faults) -> list[RewardTrial]:
    """Load each of the config's reward functions by itself, and call it on the first rows."""
    key, trials = f"{config.role}_funcs", []
    prompts = inputs.prompts if config.role == "reward" else inputs.held_out_prompts
    has_episodes = inputs.episodes is not None or getattr(config, "has_episodes", False)
    golds = list(_gold_answers(prompts, _GOLD_COLUMNS + _RESPONSE_COLUMNS * (inputs.tokenizer is not None)))
    with faults.collecting():
        sources_of([pin(entry, key) for entry in config.reward_funcs])  # they may clash
    for entry in config.reward_funcs:
        with faults.collecting():
            entry = pin(entry, key)
            if inputs.episode is not None:  # it may need a transcript or an environment, which gold answers lack
                function = RewardFunctions([entry], inputs.columns, config.reward_timeout, {}, None, key, True)
                blank = function.call([0], [Group(0, inputs.prompts[0], (inputs.episode,))], TrainerState(0, 1, 0.0))
                trials.append(RewardTrial(function.infos[0].name, _mean(blank.values[0]), gold_source=""))
            elif (
                prompts and not has_episodes
            ):  # without the data's columns, a function could be blamed for what it needs
                function = RewardFunctions([entry], inputs.columns, config.reward_timeout, {}, None, key)
                trials.append(_trial(function, prompts, golds, inputs.tokenizer))
            elif not service_of(entry):
                assert not isinstance(entry, RewardService)
                load_function(entry, key=key)
    return trials


Golds = tuple[str, list[tuple[Prompt, str]]]  # where they come from, and some prompts with theirs


def _trial(
    function: RewardFunctions, prompts: Sequence[Prompt], golds: list[Golds], tokenizer: PreTrainedTokenizerBase | None
) -> RewardTrial:
    def scores(rows: Sequence[tuple[Prompt, str]]) -> np.ndarray:
        """Each row's scores for its text and for a blank."""
        groups = [Group(n, p, (_sampled(text, tokenizer), _sampled("", tokenizer))) for n, (p, text) in enumerate(rows)]
        return function.call([0], groups, TrainerState(0, 1, 0.0)).values[0]

    name = function.infos[0].name
    if not golds:
        return RewardTrial(name, _mean(scores([(prompt, "") for prompt in prompts[:_ROWS]])))
    alike = []
    for source, rows in golds:
        gold, blank = scores(rows).T
        alike.append(RewardTrial(name, _mean(blank), _mean(gold), source))
        if not np.array_equal(gold, blank, equal_nan=True):
            return alike[-1]
    if math.isnan(alike[0].gold):
        log.warning("`%s` gives no score to a gold answer or to a blank. Check the columns that it reads.", name)
    else:
        log.warning(
            "`%s` scores a gold answer like a blank. Unless it rewards a format that gold answers lack, it teaches "
            "nothing.",
            name,
        )
    return alike[0]


def _gold_answers(prompts: Sequence[Prompt], names: Sequence[str]) -> Iterator[Golds]:
    """Yield the gold answers of each column as they are, and then the short ones in a box, as checkers expect them."""
    columns = {plain_name(name): name for prompt in prompts for name in prompt.columns}
    found = []
    for name in (columns[name] for name in names if name in columns):
        rows = [(prompt, text) for prompt in prompts if (text := _text(prompt.columns.get(name)))][:_ROWS]
        found += [(f"`{name}`", rows)] * bool(rows)
    yield from found
    for source, rows in found:
        if not any("\n" in text for _, text in rows):
            yield f"`\\boxed{{}}` around {source}", [(prompt, f"\\boxed{{{text}}}") for prompt, text in rows]


def _text(cell: object) -> str:
    """Return a gold answer's text. That of a conversation is its last turn, if it is the assistant's."""
    value = parse_literal(cell)
    if isinstance(value, list | dict):
        try:
            turns = normal_messages(value if isinstance(value, list) else [value])
        except ValueError:
            return cell if isinstance(cell, str) else ""
        return turns[-1]["content"] if turns and turns[-1]["role"] == "assistant" else ""
    return str(cell) if is_filled(cell) and not isinstance(cell, bool) else ""


def _sampled(text: str, tokenizer: PreTrainedTokenizerBase | None) -> Completion:
    """Return the completion that a policy would have made of this text."""
    if tokenizer is None:
        return Completion.given(text)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    ids = np.array(tokenizer.encode(text, add_special_tokens=False) + end, np.int32)
    return replace(Completion.given(text), token_ids=ids, sampler_logprobs=np.zeros(len(ids), np.float32))


def _mean(scores: np.ndarray) -> float:
    known = scores[~np.isnan(scores)]
    return float(known.mean()) if len(known) else math.nan
