"""Secrets among the arguments that a config passes on: finding them, leaving them out, and reading them from variables.

A secret is no part of a run's fingerprint, so a setting that was taken for one could change unnoticed. `is_secret` is
therefore narrow. `may_be_secret` is wide, and serves only to keep values from pages and trackers.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rloom.errors import UserError

LEFT_OUT = "<secret-not-stored>"

# The keys whose mappings go to other people's code. Not `chat_template_kwargs`, all of which may reach a prompt.
_ARGUMENTS = re.compile(r"(.*\.)?(kwargs|request|engine_kwargs|runtime_env)")
_VARIABLE = re.compile(r"(\$?)\$\{env:([A-Za-z_]\w*)\}")
# What only points to a secret, in the environment or in a pipeline's `vars`, perhaps after "Bearer " or a user's name.
_REFERENCE = re.compile(r"(\w+ |[\w.@-]+:)?(\$\{[\w:-]+\}:?)+")

# These three are matched against a name in snake case, and the last word says what the thing is.
_SECRET_NAME = re.compile(
    r"(.*_)?(pass(word|wd|phrase)|pwd?|passcode|jwt|secret|credential|creds|auth|authorization|bearer|cookie"
    r"|(api|access|auth|secret|private|bearer|session|refresh|oauth|subscription|license|service|account|app|client"
    r"|hf|hub|huggingface|openai|anthropic|azure|aws|gemini|google|openrouter|together|groq|mistral|cohere|deepseek"
    r"|xai|github|slack|wandb|e2b)_?(key|token)|access_key_id|(db|database|redis|proxy|smtp)_pass)s?"
    r"|(.*_)?api_?key_(?!(.*_)?(env|var|variable|file|path|name|header|id|prefix)$).*"
)
_SETTING_NAME = re.compile(
    r"(.*_)?((answer|gold|label|solution|target|reference|column|prompt|completion|response|text|input|output|score"
    r"|reward|metric|sort|group|cache|stop|start|end|eos|bos|pad|sep|unk|mask|special|think|max|min|num)_(key|token)s?"
    r"|tokenizer|keyword|author|token_id)s?"
)
_KEY_OR_TOKEN = re.compile(r"(.*_)?(key|token|pass)s?")
_SUSPECT_NAME = re.compile("token|key|secret|passw|auth|credential|header|cookie")

# A value that is one opaque word with a digit, unlike `<|im_end|>`, `ground_truth_v2`, `data/keys.json` or a checksum.
_OPAQUE = re.compile(
    r"(?!sha256:|([a-z]+\d{0,2}([_.]|$))++$|.*\.[a-z]{2,5}$)(?=.*\d|\w{24})[\w.+/=~:!@#%&-]{8,}", re.ASCII
)
# A `key` is as often one to look something up by, such as `gpt-4o-mini` or `math500/level5`.
_NAME_PART = r"(?:[A-Z]?[a-z]{0,12}\d{1,4}[a-zA-Z]?|[A-Z]?[a-z]{1,12}|[A-Z]{1,8})"
_LOOKUP_KEY = re.compile(rf"(?!sk-|.*(?i:secret|key|token|pass)){_NAME_PART}(?:[-_./]{_NAME_PART})+")
_IN_TEXT = re.compile(
    # The user and the password of a URL. A user alone is a token in HTTP. A password may hold an unescaped slash.
    r"(?<=://)(?!\S*@sha256:)(?P<login>[^/?#\s:]*:[^/?#\s]*(?=@)|[^/?#\s:@\[]*:(?!\d+[/?#])[^\s@]+(?=@))"
    r"|(?:(?<=http://)|(?<=https://))(?P<user>[^/?#\s]+)(?=@)"
    # The keys of well-known services.
    r"|(?<![\w-])(?P<key>sk-(?=[\w-]*\d|[\w-]{32})[\w-]{12,}|(?:hf|gsk|ghp|gho)_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|AKIA[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)"
    r"|(?P<pem>-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*)"
    r"|(?<=Bearer )(?P<bearer>(?=\S*\d|\S{20})[\w.+/=~-]{8,})"
)
_PARAMETER = re.compile(r"(?<![^?&;\s])([\w.-]+)=([^&;#\s'\"]+)")  # of a URL's query, or of a connection string
_FIELD = re.compile(
    r"""(?<![\w.-])([\w.-]+)(['"]?(?:=|: ?)['"])([^'"\n]+)(?=['"])"""
)  # of JSON, or of an object's repr
_SIGNED_QUERY = re.compile(r"(?i)key|token|sig|(.*[-_])?(signature|security-token)")

_known: set[str] = set()  # the secrets that this process has given to users' functions


def is_secret(name: str, value: object) -> bool:
    """Whether an argument is a secret as a whole: by its name, or by its value if the name leaves that open."""
    if isinstance(value, bool | float | None) or value == "" or (isinstance(value, int) and value < 1000):
        return False
    words = _snake_case(name)
    if _SECRET_NAME.fullmatch(words):
        return not (words.endswith("tokens") and isinstance(value, int))
    if not (isinstance(value, str) and _may_name_a_key(words) and _OPAQUE.fullmatch(value)):
        return False
    return not (words.endswith(("key", "keys")) and _LOOKUP_KEY.fullmatch(value))


def may_be_secret(name: str, value: object) -> bool:
    """Whether an argument had better not be shown to others. A count such as `max_tokens` may be."""
    words = _snake_case(name)
    is_setting = _SETTING_NAME.fullmatch(words) or (words.endswith("tokens") and isinstance(value, int))
    return is_secret(name, value) or bool(_SUSPECT_NAME.search(words) and not is_setting)


def storable(settings: Any) -> Any:
    """Return plain settings with `LEFT_OUT` in place of each secret. What only names a variable stays."""
    return _map_arguments(settings, lambda path, value: _replaced(path, value, _leave_out))


def secrets_in(settings: Any) -> list[tuple[str, str]]:
    """List the secrets that `storable` leaves out, each after its dotted key."""
    found = []

    def note(path: str, secret: Any) -> Any:
        if not _is_reference(secret):
            found.append((path, str(secret)))
        return secret

    _map_arguments(settings, lambda path, value: _replaced(path, value, note))
    return found


def comparable(fingerprint: Any) -> Any:
    """Return a fingerprint in which any two secrets are equal, however they were given."""
    return _map_arguments(fingerprint, lambda path, value: _replaced(path, value, lambda *_: LEFT_OUT, whole=True))


def with_variables_fingerprinted(name: str, text: str) -> str:
    """Return the text of the argument `name`, with what each `${env:NAME}` in it contributes to a fingerprint.

    A variable that holds a secret contributes nothing, and any other a checksum. One that only the workers' nodes
    have goes by its name.
    """

    def fingerprint(reference: re.Match[str]) -> str:
        escaped, variable = reference.groups()
        if escaped:
            return reference[0]
        value, words = os.environ.get(variable), _snake_case(variable)
        is_count = words.endswith("tokens") and (value or "").isdigit()  # as `MAX_NEW_TOKENS` is
        if not is_count and (_may_name_a_key(words) or is_secret(variable, text) or is_secret(name, value)):
            return LEFT_OUT
        if value is None:
            return reference[0]
        if (masked := _replaced_in_text("", value, lambda *_: LEFT_OUT)) != value:
            return masked
        return f"${{env:{variable}~{hashlib.sha256(os.fsencode(value)).hexdigest()[:8]}}}"

    return _VARIABLE.sub(fingerprint, text)


def check_nothing_left_out(settings: Any) -> None:
    """Refuse settings that come from a stored config.yaml, and so lack a secret."""

    def check(path: str, value: Any) -> None:
        if lacking := [place for place, text in _texts(path, value) if LEFT_OUT in text]:
            raise UserError(
                f"`{lacking[0]}` held a secret, which was not stored with the run. Put it in an environment variable, "
                f"and write `${{env:NAME}}` in place of `{LEFT_OUT}` in a copy of the file."
                if "kwargs" in path.split(".")
                else f"`{lacking[0]}` held a secret, which was not stored with the run. Give `{path}` again."
            )

    _map_arguments(settings, check)


def variables_in(arguments: Mapping[str, Any]) -> list[str]:
    """List the environment variables that a function's arguments name."""
    return [name for _, text in _texts("", arguments) for escaped, name in _VARIABLE.findall(text) if not escaped]


def resolved_arguments(function: str, arguments: Mapping[str, Any], variables: Mapping[str, str]) -> dict[str, Any]:
    """Return a function's arguments with each `${env:NAME}` filled in. From now on, `redacted` knows their secrets.

    `variables` are the coordinator's, and go before those of this process.
    """

    def value_of(reference: re.Match[str]) -> str:
        escaped, name = reference.groups()
        if escaped:
            return reference[0][1:]
        if not (value := variables.get(name) or os.environ.get(name)):
            raise UserError(
                f"An argument of {function} names the environment variable {name}, which is not set. "
                "Export it where the job starts, or on the workers' nodes."
            )
        _known.add(value)
        return value

    def filled(value: Any) -> Any:
        if type(value) is dict:
            return {key: filled(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(filled, value))
        return _VARIABLE.sub(value_of, value) if type(value) is str else value

    resolved: dict[str, Any] = filled(dict(arguments))
    for _, secret in secrets_in({"kwargs": resolved}):
        _known.update((secret, secret.partition(":")[2], secret.rpartition(" ")[2]))  # as of "me:..." and "Bearer ..."
    return resolved


def redacted(text: str) -> str:
    """Return a message without what looks like a secret, and without those that users' functions were given."""
    spellings = {spelling for secret in _known for spelling in (secret, secret.strip(), repr(secret)[1:-1])}
    for spelling in sorted((spelling for spelling in spellings if len(spelling) >= 4), key=len, reverse=True):
        text = text.replace(spelling, "...")
    return _replaced_in_text("", text, lambda _, secret: secret if _is_reference(secret) else "...")


def _snake_case(name: str) -> str:
    """Spell `X-Api-Key`, `apiKey` and `API_KEY_2` alike, without a number at the end."""
    words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower()
    return words.rstrip("_0123456789").lstrip("_")


def _may_name_a_key(words: str) -> bool:
    return bool(_KEY_OR_TOKEN.fullmatch(words)) and not _SETTING_NAME.fullmatch(words)


def _is_reference(secret: Any) -> bool:
    return isinstance(secret, str) and bool(_REFERENCE.fullmatch(secret))


def _leave_out(path: str, secret: Any) -> Any:
    return secret if _is_reference(secret) else LEFT_OUT


def _items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return the entries of a mapping or a list, or None for any other value."""
    return (
        value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else None
    )


def _rebuilt(container: Any, items: Iterable[tuple[Any, Any]]) -> Any:
    return dict(items) if isinstance(container, Mapping) else [item for _, item in items]


def _texts(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield path, value
    for key, item in _items(value) or ():
        yield from _texts(f"{path}.{key}", item)


def _map_arguments(settings: Any, change: Callable[[str, Any], Any], path: str = "") -> Any:
    """Copy the settings, with `change` applied to each mapping of arguments. It also gets that mapping's dotted key."""
    if _ARGUMENTS.fullmatch(path):
        return change(path, settings)
    if (items := _items(settings)) is None:
        return settings
    return _rebuilt(settings, ((key, _map_arguments(item, change, f"{path}.{key}".lstrip("."))) for key, item in items))


def _replaced(
    path: str, value: Any, replace: Callable[[str, Any], Any], whole: bool = False, name: str = "", inside: bool = False
) -> Any:
    """Copy an argument, with `replace` applied to each secret.

    A list or a mapping under a secret's name is replaced as a `whole`, or else value by value.
    """
    inside, items = inside or is_secret(name, value), _items(value)
    if inside and (whole or items is None):
        return replace(path, value)
    if items is None:
        return _replaced_in_text(path, value, replace) if isinstance(value, str) else value
    if isinstance(value, Mapping):
        return {key: _replaced(f"{path}.{key}", item, replace, whole, str(key), inside) for key, item in items}
    # A value takes the name of its list, or the one before it, as in `[--api-key, ...]` and `[Authorization, ...]`.
    names = [name, *(item if _names_the_next(value, item) else name for item in value)]
    return [_replaced(f"{path}.{index}", item, replace, whole, names[index], inside) for index, item in items]


def _names_the_next(values: list[Any] | tuple[Any, ...], item: Any) -> bool:
    is_header = len(values) == 2 and item == "Authorization"
    return isinstance(item, str) and (is_header or bool(re.fullmatch(r"(--|[Xx]-)[\w-]+", item)))


def _replaced_in_text(path: str, text: str, replace: Callable[[str, Any], Any]) -> str:
    def parameter(match: re.Match[str]) -> str:
        name, value = match.groups()
        is_signed = match.string[: match.start()].endswith(("?", "&")) and _SIGNED_QUERY.fullmatch(name)
        return f"{name}={replace(path, value)}" if is_signed or is_secret(name, value) else match[0]

    def field(match: re.Match[str]) -> str:
        name, between, value = match.groups()
        return f"{name}{between}{replace(path, value)}" if is_secret(name, value) else match[0]

    return _FIELD.sub(field, _PARAMETER.sub(parameter, _IN_TEXT.sub(lambda match: replace(path, match[0]), text)))
