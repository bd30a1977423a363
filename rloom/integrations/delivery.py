"""Merging and uploading `final/`, as far as the config asks for them and they have not been done.

Both leave their trace inside `final/`. So the same command makes up for one that failed, and a run that is extended
does both again.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rloom import storage
from rloom.config.schema import TrainingConfig
from rloom.errors import RunError, UserError
from rloom.runs.folder import claim_folder
from rloom.runs.terminal import say

if TYPE_CHECKING:
    from upath import UPath

log = logging.getLogger("rloom.integrations")

_MERGED = "final/merged"
_MERGED_CONFIG = f"{_MERGED}/config.json"  # the last of its files to appear


def delivered_files(config: TrainingConfig) -> list[str]:
    """List the files that the run's folder has, besides `final/`, once nothing is left to do."""
    return [_MERGED_CONFIG] * config.merge_lora + [_receipt(config)] * config.push_to_hub


@contextmanager
def delivering(config: TrainingConfig, stop_ids: Sequence[int] = (), pad_id: int | None = None) -> Iterator[None]:
    """Check the settings before the block, and merge and upload after it.

    The block is a training job, or the finding that it has finished. The ids go into a merged model's configs.
    """
    if config.merge_lora and not config.use_peft:
        raise UserError("`merge_lora` needs an adapter. Remove the key, or set `use_peft: true`.")
    if config.hub_model_id and not config.push_to_hub:
        log.warning("`hub_model_id` has no effect without `push_to_hub: true`: nothing will be uploaded.")
    if not delivered_files(config):
        yield
        return
    from rloom.integrations.hub import claim_repository

    run = storage.location(str(config.output_dir))
    repository = claim_repository(config, is_new=not (run / _receipt(config)).exists()) if config.push_to_hub else None
    yield
    with claim_folder(config):
        if config.merge_lora and not (run / _MERGED_CONFIG).exists():
            with _retried_by_the_same_command("The merge", run):
                _merge(config, run, stop_ids, pad_id)
        if repository and (receipt := storage.read_if_there(run / _receipt(config))):
            say(f"The model has been uploaded already: {receipt.decode(errors='replace').strip()}")
        elif repository:
            with _retried_by_the_same_command(f"The upload to {repository}", run):
                _upload(config, run, repository)


def _merge(config: TrainingConfig, run: UPath, stop_ids: Sequence[int], pad_id: int | None) -> None:
    from rloom.integrations.merging import merge

    say("Merging the adapter into its base, in this machine's memory.")
    target = run / _MERGED
    unfinished = run / "merged.partial" if isinstance(run, Path) else target
    storage.remove_tree(unfinished)
    with storage.fetched(run / "final") as final, storage.staged(unfinished) as folder:
        merge(config, final, folder, stop_ids, pad_id)
    if unfinished != target:
        unfinished.rename(target)
    say(f"The merged model is in {target}")


def _upload(config: TrainingConfig, run: UPath, repository: str) -> None:
    from rloom.integrations.hub import upload

    source = run / _uploaded_folder(config)
    say(f"Uploading {source} to {repository}.")
    with storage.fetched(source) as folder:
        link = upload(folder, repository, f"Upload the result of rloom {config.command}")
    storage.write_atomic(run / _receipt(config), f"{link}\n".encode())
    say(f"The model is on the Hub: {link}")


def _uploaded_folder(config: TrainingConfig) -> str:
    return _MERGED if config.merge_lora else "final"


def _receipt(config: TrainingConfig) -> str:
    """Return the path of the file that records an upload. Each repository has one, which holds the commit's link."""
    return f"{_uploaded_folder(config)}/.uploaded-{(config.hub_model_id or '').replace('/', '--')}".removesuffix("-")


@contextmanager
def _retried_by_the_same_command(subject: str, run: UPath) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RunError(
            f"{subject} failed: {storage.cause(error)}.\nThe trained model is safe in {run / 'final'}. "
            f"The same command, with `--output_dir {run}`, tries again without training."
        ) from error
