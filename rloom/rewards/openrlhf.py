"""The protocol of OpenRLHF's reward servers, which read each prompt with its completion as one text."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rloom.config.scoring import RewardService
from rloom.data.conversations import episode_text, with_replies_as_text
from rloom.data.messages import normal_tools
from rloom.errors import ServiceError, UserError, first_line, suggest
from rloom.records import Completion, Content

log = logging.getLogger(__name__)

_LABEL_COLUMNS = ("label", "answer", "ground_truth", "solution")
_PLACEHOLDER = "The assistant's reply."
_THINK = "<think>"


class OpenRlhfRequests:
    """The maker of what such a server is sent: `query`, `prompts` and `labels`."""

    def __init__(self, service: RewardService, columns: Sequence[str]) -> None:
        self._url, self._tokenizer = service.url, None
        self._label = service.label_column or next((name for name in _LABEL_COLUMNS if name in columns), None)
        if self._label is not None and self._label not in columns:
            raise UserError(
                f"The `label_column` of {self._url} is `{self._label}`, which the data lacks."
                + (suggest(self._label, columns) or f" Its other columns are: {', '.join(columns) or 'none'}.")
            )
        if self._label is None and columns:
            log.warning("%s gets empty `labels`. If it needs one of %s, set `label_column`.", self._url, list(columns))
        if name := service.tokenizer_name_or_path:
            from rloom.data.tokenization import load_tokenizer  # it imports transformers

            try:
                self._tokenizer = load_tokenizer([(name, None)], False)
            except UserError as error:
                raise UserError(f"{self._url} needs a `tokenizer_name_or_path` of its own. {error}") from None

    def lists(self, arguments: Mapping[str, Any]) -> dict[str, list[Any]]:
        """Turn a reward function's arguments into the request's lists, each with an entry for each completion."""
        count = len(arguments["completions"])
        completions, tools = arguments["completions"], arguments.get("tools") or [None] * count
        if "tool_schemas" in arguments:  # they are episodes
            control_tokens = self._tokenizer.get_added_vocab() if self._tokenizer else ()
            completions = [episode_text(with_replies_as_text(messages, control_tokens)) for messages in completions]
            tools = arguments["tool_schemas"]
        rows = zip(arguments["prompts"], completions, tools, strict=True)
        prompts, queries = zip(*(self._texts(*row) for row in rows), strict=True)
        labels = arguments[self._label] if self._label else [""] * count
        return {"query": list(queries), "prompts": list(prompts), "labels": labels}

    def _texts(self, prompt: Content, completion: Content, tools: Any) -> tuple[str, str]:
        """Return the prompt as text, and the query: that text, the completion, and the token that ends it."""
        text = Completion.given(completion).text
        if isinstance(prompt, str):
            return prompt, prompt + text + (getattr(self._tokenizer, "eos_token", None) or "")
        continues = prompt[-1]["role"] == "assistant"
        start = self._rendered(prompt, tools, add_generation_prompt=not continues, continue_final_message=continues)
        # The completion itself stays out of the template, which may drop its reasoning.
        turn = {"role": "assistant", "content": _PLACEHOLDER}
        _, found, end = self._rendered([*prompt[: -1 if continues else None], turn], tools).rpartition(_PLACEHOLDER)
        _, opened, after = start.rpartition(_THINK)
        if opened and not after.strip() and text.startswith(_THINK):  # the completion repeats what the template opened
            text = text.removeprefix(_THINK).removeprefix(after)
        return start, start + text + (end.rstrip() if found else "")

    def _rendered(self, messages: Content, tools: Any, **options: Any) -> str:
        if self._tokenizer is None or not self._tokenizer.chat_template:
            raise ServiceError(
                f"{self._url} reads conversations as text. Give it a `tokenizer_name_or_path` with a chat template."
            )
        from rloom.data.chat_templates import render_chat  # it imports transformers

        assert not isinstance(messages, str)
        try:
            return str(render_chat(self._tokenizer, messages, tools=normal_tools(tools or []) or None, **options))
        except Exception as error:  # a template may raise anything
            raise ServiceError(f"The chat template for {self._url} refuses a prompt: {first_line(error)}") from None


def log_extras(reply: Any, count: int, name: str, log_metric: Callable[[str, float], None]) -> None:
    """Log the numbers in the `extra_logs` of a reply on `count` queries, as metrics under the reward's name."""
    extras = reply.get("extra_logs") if isinstance(reply, dict) else None
    for key, values in extras.items() if isinstance(extras, dict) else ():
        for value in values if isinstance(values, list) else [values] * count:
            if isinstance(value, int | float):
                log_metric(f"{name}/{key}", value)
