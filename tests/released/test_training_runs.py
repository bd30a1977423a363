"""In fp32 on the CPU, a run ends like the release's unbroken one, from the start or from the release's checkpoint."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from jobs import sft
from tests import oracles
from tests.released import cases
from tests.released.observing import assert_has_names, assert_holds, read

pytestmark = pytest.mark.ray

RESUMED = ["rloo, resumed", "sft, resumed", "reward, resumed"]
FRESH = ["rloo-ahead, fresh", "sft, fresh", "reward, fresh"]
each_run = pytest.mark.parametrize("case", [*RESUMED, *FRESH])


@pytest.fixture(scope="module")
def run_of(ray_cluster, tmp_path_factory):
    """Each case runs once, for all the tests."""
    runs = {}

    def run(case):
        name, how = case.split(", ")
        workspace, heard = cases.lay_out(tmp_path_factory.mktemp(name)), cases.Recorder()
        folder = cases.copy_stopped(name, workspace) if how == "resumed" else workspace / "run"
        if case == "sft, resumed":  # the release's config.yaml states every key
            result = sft.run(folder / "config.yaml", {"output_dir": str(folder)}, callbacks=[heard])
        else:
            result = cases.run(name, workspace, folder, heard)
        return SimpleNamespace(
            folder=folder,
            result=result,
            heard=heard,
            after=cases.STOPPED_AFTER if how == "resumed" else 0,
            released=cases.FIXTURES / name / "unbroken",
            facts=cases.stored(f"{name}/facts.json"),
        )

    def cached(case):
        if case not in runs:
            runs[case] = None
            runs[case] = run(case)
        return runs[case] or pytest.fail("The run has failed in an earlier test.")

    return cached


@each_run
def test_the_gradients_and_the_weights_agree_with_the_release(run_of, case):
    run = run_of(case)
    norms = [[row["grad_norm"] for row in read(own / "metrics.jsonl")] for own in (run.folder, run.released)]
    np.testing.assert_allclose(*norms, rtol=1e-4)
    gap = oracles.saved(run.folder / "final") - oracles.saved(run.released / "final")
    assert gap.norm() <= 1e-3 * run.facts["distance_moved"]


@each_run
def test_the_completions_the_metrics_and_the_summary_agree_with_the_release(run_of, case):
    run = run_of(case)
    for file in [*run.released.glob("*.json*"), *run.released.glob("final/*.json")]:
        path, expected = file.relative_to(run.released), read(file)
        if file.name == "warnings.jsonl":  # a message may be reworded
            expected = [{"step": row["step"], "kind": row["kind"]} for row in expected]
        assert_holds(read(run.folder / path), expected, str(path))


@each_run
def test_the_folder_has_every_released_file_key_and_tensor_name(run_of, case):
    run = run_of(case)
    assert_has_names(run.folder, run.facts["names"], run.after)


@each_run
def test_the_fingerprint_is_the_same(run_of, case):
    run = run_of(case)
    actual, expected = (read(own / "progress/training.json") for own in (run.folder, run.released))
    assert {key: actual[key] for key in expected} == expected


@each_run
def test_callbacks_hear_of_the_steps_that_were_left_and_the_result_has_the_summary(run_of, case):
    run = run_of(case)
    rows = read(run.released / "metrics.jsonl")[run.after :]
    assert_holds([{"step": report.step} | report.metrics for report in run.heard.steps], rows)
    evaluated = [row["step"] for row in rows if any(name.startswith("eval_") for name in row)]
    assert [report.step for report in run.heard.evaluations if report.step] == evaluated
    assert Path(run.result.output_dir) == run.folder
    assert_holds(run.result.summary, read(run.released / "summary.json"))


def test_an_rloo_report_has_its_groups_scores_and_warnings(run_of):
    run = run_of("rloo, resumed")
    heard = [
        {"step": report.step, "prompt": group.prompt.content, "completion": completion.text, "reward": score}
        for report in run.heard.steps
        for group, scores in zip(report.groups, report.scores.total, strict=True)
        for completion, score in zip(group.completions, scores, strict=True)
    ]
    rows = [row for row in read(run.released / "completions.jsonl") if row["step"] > run.after]
    assert_holds(heard, [{key: row[key] for key in heard[0]} for row in rows])
    [warning] = [warning for report in run.heard.steps for warning in report.warnings]
    assert (warning.step, warning.kind) == (5, "never_ending")
    assert warning.message
