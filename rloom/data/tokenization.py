"""Loading a tokenizer, and turning prompts into the policy's tokens."""

import copy
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import chat_template_utils

from rloom.data.chat_templates import PLAIN_CHAT_TEMPLATE, DropFinder, render_chat
from rloom.data.rows import BadRow, RowCounts, plain_name
from rloom.errors import UserError, first_line
from rloom.records import Content, Message, TokenIds
from rloom.text_files import open_text

log = logging.getLogger(__name__)


def load_tokenizer(places: Sequence[tuple[str, str | None]], trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """Load the first tokenizer found among (name, revision) pairs."""
    problem = "it has no tokenizer files."
    for name, revision in places:
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
        except Exception as error:  # a missing file surfaces as almost any type
            problem = first_line(error)
            continue
        # Given only a model's config, transformers builds a tokenizer of special tokens alone, without complaint.
        if tokenizer.encode("a", add_special_tokens=False) and len(tokenizer) > len(tokenizer.all_special_ids) + 1:
            return tokenizer
    raise UserError(f"Cannot load a tokenizer from {places[0][0]}: {problem}")


def read_chat_template(path: str, trust_remote_code: bool) -> str:
    """Read a chat template from a file, or from the tokenizer that `path` names."""
    file = Path(path).expanduser()
    if file.is_file() or file.suffix in (".jinja", ".j2"):
        with open_text(file) as text:
            return text.read()
    template = load_tokenizer([(path, None)], trust_remote_code).chat_template
    if not template:
        raise UserError(f"`chat_template_path` is {path}, whose tokenizer has no chat template.")
    return template


def special_tokens_around(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer puts before and after a text, such as BOS, or CLS and SEP."""
    bare, framed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = next(index for index in range(len(framed)) if framed[index : index + len(bare)] == bare)
    return framed[:start], framed[start + len(bare) :]


def starting_with(prefix: list[int], token_ids: list[int]) -> list[int]:
    """Prepend `prefix` unless it is there: exactly one BOS, even if a template or the text itself brought one."""
    return token_ids if token_ids[: len(prefix)] == prefix else prefix + token_ids


def stop_ids(
    tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str], declared: Any, conversational: bool
) -> tuple[int, ...]:
    """Return the ids of the `stop_token` setting. `declared` is `eos_token_id` of the model's generation config."""
    token_ids: list[int | None] = []
    for token in tokens:
        if token == "eos":
            token_ids += [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
            if conversational and tokenizer.chat_template:
                token_ids.append(_end_of_turn(tokenizer))
        elif token in tokenizer.get_vocab():
            token_ids.append(tokenizer.convert_tokens_to_ids(token))
        elif len(ids := tokenizer.encode(token, add_special_tokens=False)) == 1 and ids != [tokenizer.unk_token_id]:
            token_ids += ids
        else:
            raise UserError(f"`stop_token` {token!r} is not one token of this tokenizer. Use `eos`, or a single token.")
    return tuple(sorted({token_id for token_id in token_ids if token_id is not None}))


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

    try:
        return get_chat_template_end_of_turn_token_id(tokenizer)
    except Exception:  # a template may refuse TRL's sample conversation, or need `chat_template_kwargs`
        log.warning(
            "Cannot tell which token ends a turn in the chat template. If it is not EOS, add it to `stop_token`."
        )
        return None


def warn_of_bare_text(tokenizer: PreTrainedTokenizerBase, prompt: str, row_counts: RowCounts) -> None:
    """Warn if the model has a chat template, unless this rendered plain prompt holds the template's tokens already."""
    if tokenizer.chat_template in (None, "", PLAIN_CHAT_TEMPLATE):
        return
    if not any(token in prompt for token in tokenizer.get_added_vocab() if token.strip()):
        column = next(iter(row_counts.files[0].columns), "prompt")
        is_whole = plain_name(column) in ("chosen", "text")  # with the response in it
        log.warning(
            "The model has a chat template, but the prompts are plain text and do not go through it. That suits a base "
            "model. To make each prompt a user's turn, %s.",
            "write the rows as messages" if is_whole else f"set `columns: {{instruction: {column}}}`",
        )


class PromptEncoder:
    """An encoder of prompts for a policy: it applies the prompt template and the chat template, and tokenises."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: str | None = None,
        chat_variables: Mapping[str, Any] | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template or "{}"
        self._chat_variables = chat_variables or {}
        self._drop_finder = DropFinder()
        # An EOS that the tokenizer would append has no place in a prompt.
        self._bos, _ = special_tokens_around(tokenizer)
        self._control_tokens = _control_tokens_of(tokenizer)

    def render(self, content: Content, origin: str = "A prompt") -> str:
        """Return the text that the policy continues. If the last turn is the assistant's, that turn is left open."""
        if isinstance(content, str):
            return self._template.replace("{}", content)
        turn = "continue_final_message" if content[-1]["role"] == "assistant" else "add_generation_prompt"
        return self._chat(content, origin, **{turn: True})

    def with_variables(self, variables: Mapping[str, Any]) -> "PromptEncoder":
        """Return a copy with a row's own variables for the chat template."""
        encoder = copy.copy(self)
        encoder._chat_variables = {**self._chat_variables, **variables}
        return encoder

    def dropped_parts(self, content: Content, variables: Mapping[str, Any]) -> list[str]:
        """Name the kinds of a prompt's parts that the policy never reads."""
        return self._drop_finder.dropped(
            lambda prompt, _, marked: self.with_variables(marked).render(prompt), content, "", variables
        )

    def render_new_turn(self, messages: list[Message], origin: str) -> str:
        """Render a conversation followed by the generation prompt."""
        return self._chat(messages, origin, add_generation_prompt=True)

    def render_whole(self, messages: list[Message], origin: str) -> str:
        """Render a conversation with its last turn closed."""
        return self._chat(messages, origin)

    def spells_control_tokens(self, message: Message) -> bool:
        """Whether it is a tool's result that would forge a turn. Its text is marked, and `encode` keeps it text."""
        return message["role"] == "tool" and bool(self._control_tokens.search(message["content"]))

    def _marked(self, text: str) -> str:
        return chat_template_utils.mark_control_tokens(text, self._control_tokens)

    def _has_marks(self, text: str) -> bool:
        return any(self._marked(token) in text for token in set(self._control_tokens.findall(text)))

    def _chat(self, content: list[Message], origin: str, **options: bool) -> str:
        messages = [
            m | {"content": self._marked(m["content"])} if self.spells_control_tokens(m) else m for m in content
        ]
        if user_turns := [index for index, message in enumerate(messages) if message["role"] == "user"]:
            last = messages[user_turns[-1]]
            messages[user_turns[-1]] = last | {"content": self.render(last["content"])}
        try:
            return render_chat(self._tokenizer, messages, **{**options, **self._chat_variables})
        except Exception as error:  # templates raise what they like
            raise BadRow(origin, f"the chat template fails on this prompt: {first_line(error)}") from None

    def encode(self, texts: Sequence[str]) -> list[TokenIds]:
        encoded = self._tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        for number in (number for number, text in enumerate(texts) if self._has_marks(text)):
            encoded[number] = chat_template_utils.encode_marked_chat(self._tokenizer, texts[number])
        return [np.array(starting_with(self._bos, token_ids), dtype=np.int32) for token_ids in encoded]


def _control_tokens_of(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    """Match the special tokens and the template's own. It matches none where transformers cannot keep them text."""
    added = tokenizer.added_tokens_decoder.values() if hasattr(chat_template_utils, "encode_marked_chat") else ()
    template = str(tokenizer.chat_template)
    tokens = [
        token.content for token in added if token.special or (token.content.strip() and token.content in template)
    ]
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
