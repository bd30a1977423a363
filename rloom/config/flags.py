"""Command-line flags, built from the schema. Values stay text here; the schema gives them their types."""

import argparse
import logging
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from rloom.config.aliases import aliases_of
from rloom.config.files import RECIPES, parse_yaml
from rloom.config.loading import ConfigSource, check_keys, takes
from rloom.config.schema import CommandConfig
from rloom.config.secrets import redacted
from rloom.config.section import Option, options
from rloom.errors import UserError

log = logging.getLogger(__name__)


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        super().__init__(
            prog,
            usage=f"{prog} [--config FILE] [--key value ...]",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse would take `-1e-3` for a flag

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{redacted(message)}. See `{self.prog} --help`.")


def parse_flags(
    schema: type[CommandConfig], arguments: Sequence[str], prog: str, description: str
) -> list[ConfigSource]:
    """The sources of settings that a command line names: its config file, if any, then its flags."""
    known = options(schema)
    parser = _Parser(prog, description + _example_of(schema) * (prog == f"rloom {schema.command}"))
    purpose = f"A YAML file of these keys, or the name of a recipe in {RECIPES}. Flags override it."
    parser.add_argument("--config", metavar="FILE", help=purpose.replace("%", "%%"))
    subjects = dict.fromkeys(schema.common_keys, "Common keys")
    subjects |= {key: option.subject for key, option in known.items() if key not in subjects}
    groups = {subject: parser.add_argument_group(subject) for subject in dict.fromkeys(subjects.values())}
    for key, subject in subjects.items():
        option = known[key]
        text = option.help + (f" [{option.default}]" if option.default else "")
        groups[subject].add_argument(f"--{key}", dest=key, metavar="V", help=text.replace("%", "%%"), **_arity(option))
    for key in aliases_of(schema).keys:
        parser.add_argument(f"--{key}", dest=key, nargs="?", const=True, help=argparse.SUPPRESS)

    words = [_with_underscores(schema, argument) for argument in arguments]
    keys = (flag[1] for word in words if (flag := re.match(r"--([\w.]+)(=|$)", word)))
    check_keys(schema, (key for key in keys if key not in ("config", "help")))
    flags = vars(parser.parse_args(words))
    files = [flags.pop("config")] if "config" in flags else []
    return [*files, {key: _value(known[key], text) if key in known else text for key, text in flags.items()}]


def _example_of(schema: type[CommandConfig]) -> str:
    words = f"rloom {schema.command} {schema.example}".replace(" --", "\0--").split("\0")
    lines = [" ".join(words[start : start + 2]) for start in range(0, len(words), 2)]
    return "\n\nExample:\n  " + " \\\n    ".join(lines)


def _arity(option: Option) -> dict[str, Any]:
    if option.accepts(bool):
        return {"nargs": "?", "const": "true"}
    return {"nargs": "*"} if option.accepts(list, tuple) else {}


def _with_underscores(schema: type[CommandConfig], argument: str) -> str:
    flag = re.fullmatch(r"--([\w.-]+)(=.*)?", argument, re.DOTALL)
    if flag is None:
        return argument
    key = flag[1].replace("-", "_")
    if not flag[2] and not takes(schema, key) and takes(schema, key.removeprefix("no_")):  # as TRL's parser has it
        return f"--{key.removeprefix('no_')}=false"
    return f"--{key}{flag[2] or ''}"


def _value(option: Option, text: str | list[str]) -> Any:
    if option.optional and text in ("null", "None", ["null"], ["None"]):
        return None
    if isinstance(text, str):
        is_name = option.key == "environment_factory" and not text.startswith("{")
        return _yaml(option, text) if option.accepts(dict) and not is_name else text
    if option.key == "stop_token":  # `[EOS]` and `}` are tokens, not YAML
        return text
    if option.key == "stop_strings":
        return _stop_strings(option, text)
    if len(text) == 1 and text[0].startswith("["):
        return _yaml(option, text[0])
    return [_yaml(option, item) if item.startswith("{") else item for item in text]


def _stop_strings(option: Option, texts: list[str]) -> Any:
    """Take each text as it is, `[END]` included. Only `[]`, or a list of quoted strings, is YAML."""
    if len(texts) == 1 and re.fullmatch(r"""\[(\s*["'].*["'][\s,]*)?\]""", texts[0], re.DOTALL):
        return _yaml(option, texts[0])
    if escaped := [text for text in texts if "\\n" in text]:  # not replaced, since LaTeX has `\neq`
        log.warning(
            """The stop string `%s` holds a backslash and an n. For a newline, write `--stop_strings '["\\n"]'`.""",
            escaped[0],
        )
    return texts


def _yaml(option: Option, text: str) -> Any:
    return parse_yaml(text, f"`--{option.key}`")
