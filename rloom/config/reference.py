"""Writes docs/configuration.md from the schema: `make docs`."""

from collections.abc import Iterator
from itertools import groupby

from rloom.config.aliases import ALIASES
from rloom.config.options import Option, options
from rloom.config.schema import JobConfig

_INTRODUCTION = """\
# Configuration

<!-- Written by `make docs` from the classes in rloom/config/. -->

`rloom COMMAND [--config FILE] [--key value ...]`. Flags override the YAML file, key by key.

| To set | In the file | As a flag |
|---|---|---|
| A role's key | `policy: {zero_stage: 3}` | `--policy.zero_stage 3` |
| A switch | `use_peft: true` | `--use_peft`, `--use_peft false` |
| A list | `reward_weights: [1, 0.5]` | `--reward_weights 1 0.5` |
| A mapping | `columns: {prompt: question}` | `--columns '{prompt: question}'` |
| A key back to unset | `max_steps: null` | `--max_steps null` |

Relative paths start at the working directory. An unknown key is refused with the nearest known one.
[Coming from TRL](trl.md) lists the aliases. A config may have 262,144 characters, 32 levels of nesting and, with its
YAML aliases written out, 100,000 values.
"""


def reference_page() -> str:
    jobs = {schema.command: options(schema) for schema in ALIASES}
    shared = [
        option
        for key, option in options(JobConfig).items()
        if all(own[key].default == option.default for own in jobs.values())
    ]
    page = [_INTRODUCTION, *_section("Every job", shared)]
    for command, own in jobs.items():
        rest = [option for key, option in own.items() if key not in {common.key for common in shared}]
        page += _section(f"`rloom {command}`", rest)
    return "\n".join(page)


def _section(title: str, listed: list[Option]) -> Iterator[str]:
    yield f"## {title}\n"
    for subject, members in groupby(listed, key=lambda option: option.subject):
        rows = "".join(f"| `{option.key}` | {option.default} | {option.help} |\n" for option in members)
        yield f"### {subject}\n\n| Key | Default | Meaning |\n|---|---|---|\n{rows}"


if __name__ == "__main__":
    print(reference_page(), end="")
