"""DPO's data: each response as the tokens that the policy would sample after the row's prompt."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from rloom.algorithms.preferences.dataset import PreferenceSetBuilder
from rloom.data.chat_templates import DropFinder, template_of
from rloom.data.conversations import is_blank
from rloom.data.rows import BadRow, RowCounts, tokenizer_batches
from rloom.data.tokenization import PromptEncoder
from rloom.data.turns import Demonstration, Turn, render_turns
from rloom.records import Completion, Content, Example, Group, Prompt, Ranking, RewardInput, TokenIds, shared_length


@dataclass(frozen=True)
class SetBuilder(PreferenceSetBuilder):
    """The builder of DPO's data set. As in TRL, every token after the prompt belongs to the response."""

    tokenizer: PreTrainedTokenizerBase
    encoder: PromptEncoder
    limit: int | None
    _drop_finder: DropFinder = field(default_factory=DropFinder)

    def tokenised(self, examples: Iterable[Example], row_counts: RowCounts) -> Iterator[tuple[Example, Ranking]]:
        eos = self.tokenizer.eos_token_id
        for batch in tokenizer_batches(self._rendered(examples, row_counts), _characters):
            texts = [text for _, turns in batch if turns for text in (turns[0].before, *(t.whole for t in turns))]
            tokens = iter(self.encoder.encode(texts))
            for example, turns in batch:
                if example.token_ids is not None:
                    yield example, self._ranking(example, example.token_ids[0], example.token_ids)
                else:
                    prompt, *wholes = itertools.islice(tokens, 1 + len(turns))
                    wholes = [turn.closed(whole, eos) for turn, whole in zip(turns, wholes, strict=True)]
                    yield example, self._ranking(example, prompt, wholes)

    def _rendered(self, examples: Iterable[Example], row_counts: RowCounts) -> Iterator[tuple[Example, list[Turn]]]:
        for example in examples:

            def text_of(prompt: Content, response: Content, variables: Mapping[str, Any]) -> str:
                return self._render("", prompt, response, variables).whole

            row = example.origin, example.prompt
            try:
                turns = [self._render(*row, response, example.variables) for response in example.responses]
                dropped = [self._drop_finder.dropped(text_of, row[1], r, example.variables) for r in example.responses]
                if any("tool_call" in kinds and _calls(r) for kinds, r in zip(dropped, example.responses, strict=True)):
                    problem = "the chat template does not write `tool_calls`, or not all of a turn's."
                    raise BadRow(example.origin, f"{problem} Set another `chat_template_path`.")
            except BadRow as error:
                row_counts.reject(error, example.rows)
                continue
            row_counts.parts_dropped.update(dict.fromkeys(itertools.chain(*dropped), example.rows))
            yield example, turns

    def _render(self, origin: str, prompt: Content, response: Content, variables: Mapping[str, Any]) -> Turn:
        """Render a response of any number of turns as one. An empty one only ends its turn."""
        encoder = self.encoder.with_variables(variables)
        if not isinstance(response, str):  # a weight says what SFT learns, and a preference is about all
            response = [{key: value for key, value in turn.items() if key != "weight"} for turn in response]
        if is_blank(response) and not (isinstance(prompt, str) and isinstance(response, str)):
            response, prompt = "", prompt if not isinstance(prompt, str) else [{"role": "user", "content": prompt}]
        row = Demonstration(origin, prompt, response, variables=variables)
        if not (turns := render_turns(row, encoder, template_of(self.tokenizer, tools=variables.get("tools")))):
            raise BadRow(origin, "a response has no turn of the assistant's that follows a prompt.")
        return replace(turns[-1], before=turns[0].before)

    def _ranking(self, example: Example, prompt: TokenIds, wholes: Sequence[TokenIds]) -> Ranking:
        """The responses start where the first of them parts from the prompt, as a token may span its end."""
        assert example.scores is not None
        start = min(shared_length([prompt, *wholes]), min(map(len, wholes)) - 1)
        if start < 1:  # something must predict the first token
            opening = next((n for n in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id) if n is not None), 0)
            start, wholes = 1, [np.insert(whole, 0, opening) for whole in wholes]
        texts = [
            RewardInput(whole[: self.limit], truncated=len(whole) > (self.limit or len(whole))) for whole in wholes
        ]
        return Ranking(texts, example.scores, prompt_length=start)


def as_groups(rows: Sequence[Ranking]) -> list[Group]:
    """Write rows as groups, which go through a model with their prompt computed once."""
    no_logprobs = np.empty(0, np.float32)
    return [
        Group(
            position,
            Prompt(position, "", row.texts[0].token_ids[: row.prompt_length]),
            tuple(Completion(text.token_ids[row.prompt_length :], "", True, no_logprobs) for text in row.texts),
        )
        for position, row in enumerate(rows)
    ]


def _calls(response: Content) -> bool:
    return not isinstance(response, str) and any(turn.get("tool_calls") for turn in response)


def _characters(row: tuple[Example, list[Turn]]) -> int:
    example, turns = row
    return sum(len(turn.whole) for turn in turns) + sum(map(len, example.token_ids or ()))
