"""Loading a tokenizer, and finding out which special tokens it uses."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from rloom.data.decoding import open_text
from rloom.errors import UserError, first_line

log = logging.getLogger(__name__)

# For models that have no template. A lone user turn is left as it is, because prompts written for base models
# (TL;DR posts, say) already end in their own cue.
PLAIN_CHAT_TEMPLATE = (
    "{%- if messages | length == 1 and messages[0].role == 'user' -%}{{ messages[0].content }}"
    "{%- else -%}"
    "{%- for message in messages -%}"
    "{{ ('' if loop.first else '\\n\\n') + message.role | capitalize + ': ' + message.content }}"
    "{%- endfor -%}"
    "{%- if add_generation_prompt -%}{{ '\\n\\nAssistant:' }}{%- endif -%}"
    "{%- endif -%}"
)


def load_tokenizer(places: Sequence[tuple[str, str | None]], trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """The first tokenizer found among (name, revision) pairs."""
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
    file = Path(path).expanduser()
    if file.is_file() or file.suffix in (".jinja", ".j2"):
        with open_text(file) as text:
            return text.read()
    template = load_tokenizer([(path, None)], trust_remote_code).chat_template
    if not template:
        raise UserError(f"`chat_template_path` is {path}, whose tokenizer has no chat template.")
    return template


def special_frame(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text, such as BOS, or CLS and SEP."""
    bare, framed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = next(index for index in range(len(framed)) if framed[index : index + len(bare)] == bare)
    return framed[:start], framed[start + len(bare) :]


def starting_with(prefix: list[int], token_ids: list[int]) -> list[int]:
    """Exactly one BOS, whether or not a template or the text itself already brought one."""
    return token_ids if token_ids[: len(prefix)] == prefix else prefix + token_ids


def stop_ids(
    tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str], declared: Any, conversational: bool
) -> tuple[int, ...]:
    """The ids of the `stop_token` setting. `declared` is the `eos_token_id` of the model's generation config."""
    found: list[int | None] = []
    for token in tokens:
        if token == "eos":
            found += [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
            if conversational and tokenizer.chat_template:
                found.append(_end_of_turn(tokenizer))
        elif token in tokenizer.get_vocab():
            found.append(tokenizer.convert_tokens_to_ids(token))
        elif len(ids := tokenizer.encode(token, add_special_tokens=False)) == 1 and ids != [tokenizer.unk_token_id]:
            found += ids
        else:
            raise UserError(f"`stop_token` {token!r} is not one token of this tokenizer. Use `eos`, or a single token.")
    return tuple(sorted({token_id for token_id in found if token_id is not None}))


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

    try:
        return get_chat_template_end_of_turn_token_id(tokenizer)
    except Exception:  # a template may refuse TRL's sample conversation, or need `chat_template_kwargs`
        log.warning(
            "Cannot tell which token ends a turn in the chat template. If it is not EOS, add it to `stop_token`."
        )
        return None
