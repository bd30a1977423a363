"""A pipeline's `prepare` stage: new rows, made from those of a data set by a Python function. It needs no workers."""

from collections.abc import Iterator, Sequence
from typing import Any

from jobs.commands import REPORTS
from rloom.config.inference import PrepareConfig
from rloom.config.loading import ConfigSource, load_config, log_secrets
from rloom.config.secrets import resolved_arguments
from rloom.data.reader import raw_rows
from rloom.data.rows import RowCounts
from rloom.data.splits import find_split
from rloom.errors import RunError, UserError
from rloom.report.writing import reporting
from rloom.rewards.lookup import find_function, pin_name, users_traceback
from rloom.runs.folder import choose_folder, claim_folder
from rloom.runs.reports import Callback, Result
from rloom.runs.terminal import say


def run(config: ConfigSource, *overrides: ConfigSource, callbacks: Sequence[Callback] = ()) -> Result:
    """Write the rows that the config's `function` yields to `results.jsonl`."""
    settings = load_config(PrepareConfig, config, *overrides)
    log_secrets(settings)
    path = choose_folder(settings.output_dir, settings.run_name or settings.command)
    row_counts = RowCounts(settings.skip_bad_rows)
    rows = raw_rows(find_split(settings, ["train"]) if settings.dataset_name else [], row_counts)
    with claim_folder(settings.model_copy(update={"output_dir": str(path)})) as folder, reporting(folder, REPORTS):
        written = folder.append("results.jsonl", _make_rows(settings, rows))
        used = row_counts.read - row_counts.skipped.total()
        row_counts.skipped["not_asked_for"] += sum(1 for _ in rows)
        if not written:
            raise UserError(f"{settings.function} made no rows from the {used} that it read.")
        summary = row_counts.row_summary(used) | {"rows_written": written}
        folder.write_json("summary.json", summary)
    say(f"Wrote {written} rows" + (f" from {used}." if used else "."))
    return Result(str(path), summary)


def _make_rows(settings: PrepareConfig, rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    function = find_function(pin_name(settings.function, "function"), "function")
    arguments = resolved_arguments(settings.function, settings.kwargs, {})
    try:
        for row in function(rows, **arguments):
            if not isinstance(row, dict):
                raise UserError(f"{settings.function} must yield mappings, and gave a {type(row).__name__}.")
            yield row
    except UserError:
        raise
    except Exception as error:
        raise RunError(f"{settings.function} failed:\n{users_traceback(error)}") from None
