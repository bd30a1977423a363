"""Logging to Comet."""

import comet_ml

from rloom.integrations.tracker_protocol import PROJECT, Entry, Outcome, Run


class Comet:
    """The tracker client for Comet."""

    def __init__(self, run: Run) -> None:
        comet_config = comet_ml.get_config()
        has_offline_directory = comet_config.get_config_origin("comet.offline_directory") is not None
        # What the client would collect by itself describes this process, not the job, and involves three clouds'
        # metadata addresses.
        only_what_is_logged = comet_ml.ExperimentConfig(
            name=run.name,
            offline_directory=None if has_offline_directory else str(run.folder),
            auto_log_co2=False,
            auto_output_logging=False,
            display_summary_level=0,
            log_code=False,
            log_env_details=False,
            log_git_metadata=False,
            log_git_patch=False,
            parse_args=False,
        )
        self._experiment = comet_ml.start(
            project_name=comet_config["comet.project_name"] or PROJECT,
            experiment_key=run.id,
            mode="get_or_create",
            experiment_config=only_what_is_logged,
        )
        if not self._experiment.alive and not self._experiment.disabled:  # it only logs such failures
            raise ConnectionError("The server refused the run, or cannot be reached. Check COMET_API_KEY.")
        self._experiment.add_tag(run.command)
        self._experiment.log_parameters(run.settings, nested_support=False)
        self.link = self._experiment.url or None

    def log(self, entry: Entry) -> None:
        self._experiment.log_metrics(entry.metrics, step=entry.step)
        for name, table in entry.tables.items():
            # `log_table` would upload a file of that name in its place, if the working directory has one.
            self._experiment.log_asset_data(table.as_csv(), f"{name}.csv", step=entry.step)

    def close(self, outcome: Outcome) -> None:
        self._experiment.log_other("outcome", outcome)
        self._experiment.end()
