"""What the models of each kind of job are given: a job's prepared data, in the one form that `rloom check` shows."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from rloom.algorithms.dpo.trainer import Preference
from rloom.algorithms.rl import setup as rl
from rloom.algorithms.supervised import SupervisedAlgorithm
from rloom.check.episodes import try_episode
from rloom.data.rows import RowCounts
from rloom.episodes.setup import EpisodeSetup
from rloom.evaluation import setup as inference
from rloom.records import Completion, Content, Prompt, Ranking, SftSample, TokenIds, to_json
from rloom.rewards.spec import RewardModelSpec

_PROMPTS_FOR_REWARDS = 100
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class ModelInput:
    """One text as a model reads it, in spans that are each learned or not."""

    title: str
    spans: Sequence[tuple[str, bool]]

    @classmethod
    def of(
        cls, title: str, tokenizer: PreTrainedTokenizerBase, ids: TokenIds, loss_mask: NDArray[np.bool_] | None = None
    ) -> "ModelInput":
        mask = np.zeros(len(ids), bool) if loss_mask is None else loss_mask
        starts = [0, *np.flatnonzero(np.diff(mask)) + 1]
        # Decoded alone, a span could lose its leading space.
        texts = [
            tokenizer.decode(ids[:end].tolist(), clean_up_tokenization_spaces=False) for end in [*starts, len(ids)]
        ]
        spans = [
            (texts[-1][len(before) : len(after)], bool(mask[start : start + 1].any()))
            for start, before, after in zip(starts, texts, texts[1:], strict=False)
        ]
        return cls(f"{title} ({len(ids)} tokens)", spans)


@dataclass(frozen=True)
class JobInputs:
    """What a job reads, and what its models and its reward functions get."""

    row_counts: Mapping[str, RowCounts]  # by the name of the data set
    lengths: Mapping[str, Sequence[int]] = field(default_factory=dict)  # in tokens, by what is measured
    first_rows: Sequence[ModelInput] = ()
    prompts: Sequence[Prompt] = ()  # the first, for trying the reward functions
    held_out_prompts: Sequence[Prompt] = ()
    columns: Mapping[str, bool] = field(default_factory=dict)  # as `RewardFunctions` takes them
    tokenizer: PreTrainedTokenizerBase | None = None
    is_prepared: bool = True  # if not, the rows were only read, and the job may skip more of them
    episodes: EpisodeSetup | None = None
    episode: Completion | None = None  # a blank one of the first prompt, once `with_episode` has run

    def with_episode(self) -> "JobInputs":
        """Try the first prompt's environment, and show a scripted episode before the other rows."""
        if self.episodes is None or self.tokenizer is None:
            return self
        scripted, blank = try_episode(self.episodes, self.prompts[0])
        assert scripted.episode is not None
        title = f"A scripted episode of row {self.prompts[0].row}"
        shown = ModelInput.of(title, self.tokenizer, scripted.token_ids, scripted.episode.mask)
        return replace(self, first_rows=[shown, *self.first_rows], episode=blank)


def rl_inputs(setup: rl.Setup, data: rl.Data, count: int) -> JobInputs:
    prompts, held_out = data.train.prompts, data.held_out.prompts
    first = [ModelInput.of(f"Prompt of row {p.row}", data.tokenizer, p.token_ids) for p in prompts[:count]]
    if setup.reward_model and count:
        first += _reward_inputs(setup.reward_model, [(prompts[0], "COMPLETION")])
    return JobInputs(
        {"training": data.train.row_counts} | ({"held-out": data.held_out.row_counts} if held_out else {}),
        {"prompts": [len(prompt.token_ids) for prompt in prompts]},
        first,
        prompts[:_PROMPTS_FOR_REWARDS],
        held_out[:_PROMPTS_FOR_REWARDS],
        setup.columns,
        data.tokenizer,
        episodes=setup.episodes,
    )


def supervised_inputs(algorithm: SupervisedAlgorithm, count: int) -> JobInputs:
    tokenizer, rows = algorithm.data.tokenizer, len(algorithm.data.train)
    lengths: dict[str, list[int]] = {"texts": [], "learned tokens": []}
    for start in range(0, rows, _ROWS_AT_ONCE):
        for _, ids, loss_mask in _texts(algorithm.rows(np.arange(start, min(rows, start + _ROWS_AT_ONCE)))):
            lengths["texts"].append(len(ids))
            lengths["learned tokens"] += [] if loss_mask is None else [int(loss_mask.sum())]
    first = [
        ModelInput.of(f"Example {number + 1}{detail}", tokenizer, ids, loss_mask)
        for number in range(min(count, rows))
        for detail, ids, loss_mask in _texts(algorithm.rows(np.array([number])))
    ]
    return JobInputs(algorithm.data.row_counts(), lengths, first)


def inference_inputs(setup: inference.Setup, data: inference.Data, count: int) -> JobInputs:
    items, policies = list(itertools.islice(data.items, max(count, _PROMPTS_FOR_REWARDS))), setup.policies
    lengths = {f"prompts of {p.name}": [len(item.token_ids[n]) for item in data.items] for n, p in enumerate(policies)}
    given = [(item.prompt(), each.content) for item in items[:count] for each in item.given]
    first = []
    if data.tokenizer is not None:
        for item in items[:count]:
            first.append(ModelInput.of(f"Prompt of row {item.example.number}", data.tokenizer, item.token_ids[0]))
    if setup.reward_model:
        first += _reward_inputs(setup.reward_model, given or [(item.prompt(), "COMPLETION") for item in items[:1]])
    else:
        for item in (item for item in items[:count] if item.given):
            texts = {"Prompt": item.example.prompt} | {f"Response {n}": c.content for n, c in enumerate(item.given, 1)}
            first += [
                ModelInput(
                    f"{name} of row {item.example.number}", [(text if isinstance(text, str) else to_json(text), False)]
                )
                for name, text in texts.items()
            ]
    prompts = [item.prompt(0 if policies else None) for item in items]
    counts, episodes = {"input": data.items.row_counts}, policies[0].episodes if policies else None
    return JobInputs(counts, lengths, first, prompts, (), setup.columns, data.tokenizer, episodes=episodes)


def _texts(rows: Sequence[Any]) -> Iterator[tuple[str, TokenIds, NDArray[np.bool_] | None]]:
    """Yield the texts of a trainer's rows, each with what sets it apart from the others of its row."""
    for number, row in enumerate(rows, 1):
        if isinstance(row, SftSample):
            yield f", sample {number}" * (len(rows) > 1), row.token_ids, row.loss_mask
        elif isinstance(row, Preference):
            for text, score in zip(row.ranking.texts, row.ranking.scores, strict=True):
                is_response = np.arange(len(text.token_ids)) >= row.ranking.prompt_length
                yield f", response with the score {score:g}", text.token_ids, is_response
        elif isinstance(row, Ranking):
            for text, score in zip(row.texts, row.scores, strict=True):
                yield f", response with the score {score:g}", text.token_ids, None


def _reward_inputs(model: RewardModelSpec, samples: Iterable[tuple[Prompt, Content]]) -> list[ModelInput]:
    formatter, inputs = model.formatter(), []
    for prompt, response in samples:
        [text] = formatter.tokenize([formatter.render(prompt.content, response, prompt.variables)])
        inputs.append(ModelInput.of(f"Row {prompt.row} for the reward model", formatter.tokenizer, text.token_ids))
    return inputs
