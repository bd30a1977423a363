"""Writes docs/configuration.md from the schema: `make docs`."""

from itertools import groupby

from rloom.config.loading import OPTIONS

_INTRODUCTION = """\
# Configuration

<!-- Written by `make docs` from rloom/config/schema.py. -->

`rloom rloo [--config FILE] [--key value ...]`. Flags override the YAML file, key by key.

| To set | In the file | As a flag |
|---|---|---|
| A role's key | `policy: {zero_stage: 3}` | `--policy.zero_stage 3` |
| A switch | `use_peft: true` | `--use_peft`, `--use_peft false` |
| A list | `reward_weights: [1, 0.5]` | `--reward_weights 1 0.5` |
| A mapping | `columns: {prompt: question}` | `--columns '{prompt: question}'` |
| A key back to unset | `max_steps: null` | `--max_steps null` |

Relative paths start at the working directory. An unknown key is refused with the nearest known one.
[Coming from TRL](trl.md) lists the aliases.
"""


def reference_page() -> str:
    page = [_INTRODUCTION]
    for subject, options in groupby(OPTIONS.values(), key=lambda option: option.subject):
        rows = "".join(f"| `{option.key}` | {option.default} | {option.help} |\n" for option in options)
        page.append(f"## {subject}\n\n| Key | Default | Meaning |\n|---|---|---|\n{rows}")
    return "\n".join(page)


if __name__ == "__main__":
    print(reference_page(), end="")
