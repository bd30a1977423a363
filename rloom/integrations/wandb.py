"""Logging to Weights & Biases."""

import os

import wandb

from rloom.integrations.tracker_protocol import PROJECT, Entry, Outcome, Run


class Wandb:
    """The tracker client for Weights & Biases."""

    def __init__(self, run: Run) -> None:
        os.environ.setdefault("WANDB_DATA_DIR", str(run.folder))  # where tables wait for `wandb sync`
        # What the client would collect by itself describes this process, not the job, and involves a cloud's
        # metadata address.
        only_what_is_logged = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_machine_info=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or PROJECT,
            dir=os.environ.get("WANDB_DIR") or run.folder,
            id=run.id,
            resume="allow",
            name=run.name,
            job_type=run.command,
            config=run.settings,
            allow_val_change=True,
            settings=only_what_is_logged,
        )
        self.link = None if self._run.offline or self._run.disabled else self._run.url

    def log(self, entry: Entry) -> None:
        tables = {name: wandb.Table(columns=table.columns, data=table.rows) for name, table in entry.tables.items()}
        self._run.log(entry.metrics_in_sections | tables, step=entry.step, commit=True)

    def close(self, outcome: Outcome) -> None:
        self._run.finish(exit_code=int(outcome != "finished"))
