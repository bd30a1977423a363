"""Run several jobs from one file. Running it again skips the stages that are finished and unchanged."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from jobs.commands import COMMANDS, REPORTS, SCHEMAS
from rloom.config.schema import CommandConfig, JobConfig
from rloom.pipeline.file import PipelineSource, in_stage, load_pipeline
from rloom.pipeline.stages import check_stages, claim_stage_folder, link, outputs_of, resolve, set_aside_if_stopped
from rloom.report.writing import reporting
from rloom.runs.folder import PIPELINE_RECORD, choose_folder, lock_folder, summary_if_complete
from rloom.runs.reports import Callback, Result
from rloom.runs.terminal import say, show_messages

FORMAT_VERSION = 1


def run(config: PipelineSource, *overrides: Mapping[str, Any], callbacks: Sequence[Callback] = ()) -> Result:
    """Run the pipeline's stages in order.

    `config` is a YAML file's path or a mapping. An override has the keys of the flags: `{"sft.max_steps": 10}`.
    """
    show_messages()
    pipeline = load_pipeline(SCHEMAS, config, *overrides)
    check_stages(pipeline)
    root = choose_folder(pipeline.output_dir, "pipeline", PIPELINE_RECORD)
    earlier: dict[str, tuple[Path, CommandConfig]] = {}
    stages: dict[str, Any] = {}
    with (
        lock_folder(root, PIPELINE_RECORD) as pipeline_folder,
        reporting(pipeline_folder, REPORTS),
        ExitStack() as cluster,
    ):
        say(f"Pipeline folder: {root}")
        folders = (pipeline_folder.read_json(PIPELINE_RECORD) or {}).get("folders", {})
        record = {"format_version": FORMAT_VERSION, "folders": folders}
        pipeline_folder.write_json(PIPELINE_RECORD, record)
        pipeline_folder.write_config(pipeline.dump())
        # Whatever happens next, no summary or link points to the results of other settings.
        (root / "summary.json").unlink(missing_ok=True)
        for stage in pipeline.stages:
            link(root, stage.name, None)
        for number, stage in enumerate(pipeline.stages, 1):
            with in_stage(stage.name):
                settings = resolve(pipeline, stage, earlier)
                folder = claim_stage_folder(root, stage.name, settings, folders)
                pipeline_folder.write_json(PIPELINE_RECORD, record)
                link(root, stage.name, folder)
                summary = summary_if_complete(folder, outputs_of(settings))
                state = "finished already, and unchanged" if summary else f"rloom {settings.command}"
                say(f"Stage {number} of {len(pipeline.stages)}, {stage.name}: {state}", "bold")
                stages[stage.name] = {"command": settings.command, "folder": str(folder), "skipped": bool(summary)}
                stages[stage.name]["summary"] = summary or _run_stage(settings, folder, cluster, callbacks)
            earlier[stage.name] = folder, settings
        pipeline_folder.write_json("summary.json", {"stages": stages})
    return Result(str(root), {"stages": stages})


def _run_stage(
    settings: CommandConfig, folder: Path, cluster: ExitStack, callbacks: Sequence[Callback]
) -> dict[str, Any]:
    if isinstance(settings, JobConfig):
        from cluster.connection import connect

        cluster.enter_context(connect())  # the first call's Ray serves all stages
    set_aside_if_stopped(folder, settings)
    return COMMANDS[settings.command].run(settings, {"output_dir": folder}, callbacks=callbacks).summary


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("pipeline")
