"""The generator of docs/configuration.md, which `make docs` writes from the config schema."""

from jobs.commands import JOB_SCHEMAS, SCHEMAS
from rloom.config.section import SUBJECTS, options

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

Relative paths start at the working directory. All unknown keys are refused at once, each with a known one if that is
close. [Python and TRL](python.md#differences-from-trl) says how TRL's other keys are read.
A config may have 262,144 characters, 32 levels of
nesting and, with its YAML aliases written out, 100,000 values.

"All" jobs are rloo, grpo, distill, dpo, reward, sft, score, sample and evaluate. `prepare` is a stage of
[pipelines](running.md#pipelines).
"""
# Inherited keys that these jobs have only to refuse them with a reason.
_REFUSED = {"grpo": ("normalize_advantages",), "distill": ("normalize_advantages", "target_kl")}


def reference_page() -> str:
    """Return the page as Markdown, with one table of options for each subject."""
    rows: dict[tuple[str, str, str, str], list[str]] = {}
    for schema in SCHEMAS.values():
        for option in options(schema).values():
            if option.key not in _REFUSED.get(schema.command, ()):
                rows.setdefault((option.subject, option.key, option.default, option.help), []).append(schema.command)
    page = [_INTRODUCTION]
    for subject in SUBJECTS:
        keys = [key for row_subject, key, *_ in rows if row_subject == subject]
        listed = sorted((row for row in rows if row[0] == subject), key=lambda row: keys.index(row[1]))
        table = "".join(f"| `{row[1]}` | {_jobs(rows[row])} | {row[2]} | {row[3]} |\n" for row in listed)
        page.append(f"## {subject}\n\n| Key | Jobs | Default | Meaning |\n|---|---|---|---|\n{table}")
    return "\n".join(page)


def _jobs(commands: list[str]) -> str:
    jobs = list(JOB_SCHEMAS)
    if commands[: len(jobs)] == jobs:
        return ", ".join(["all", *commands[len(jobs) :]])
    return ", ".join(commands)


if __name__ == "__main__":
    print(reference_page(), end="")
