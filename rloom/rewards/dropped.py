"""Finding the parts of rows that a reward model never reads, such as reasoning that its template leaves out."""

from collections.abc import Mapping, Sequence
from typing import Any

from rloom.data.chat_templates import DropFinder
from rloom.data.conversations import as_conversation, last_turn, plain_text
from rloom.data.rows import OF_REWARD_MODEL, excerpt
from rloom.errors import UserError
from rloom.records import Content
from rloom.rewards.formatting import RewardFormatter


class RewardDropFinder:
    """A `DropFinder` for one reward model. What `last_turn_only` cuts is cut on request, and does not count."""

    def __init__(self, formatter: RewardFormatter) -> None:
        self._formatter, self._finder = formatter, DropFinder(checks_rows=True)

    def dropped(self, prompt: Content, responses: Sequence[Content], variables: Mapping[str, Any]) -> list[str]:
        """Name the kinds of parts, as `summary.json` does. Raises a `UserError` if the model cannot read the row."""
        prompt = last_turn(prompt) if self._formatter.format.last_turn_only else prompt
        kinds = (kind for each in responses for kind in self._finder.dropped(self._render, prompt, each, variables))
        try:
            return [OF_REWARD_MODEL + kind for kind in dict.fromkeys(kinds)]
        except UserError as error:
            turns = ", ".join(turn["role"] for turn in as_conversation(prompt))
            raise UserError(
                f"{error}\nThe prompt has the turns {turns}, and starts with {excerpt(plain_text(prompt))}. Change or "
                "remove such rows, or set another `reward_input`."
            ) from None

    def _render(self, prompt: Content, response: Content, variables: Mapping[str, Any]) -> str:
        text = self._formatter.render(prompt, response, variables)
        return text if isinstance(text, str) else "".join(text)
