"""A `sample` or `evaluate` run that the release left half done."""

import pytest

from tests.released import cases
from tests.released.observing import assert_has_names, assert_holds, read

pytestmark = pytest.mark.ray


@pytest.mark.parametrize(("name", "last_pass"), [("sample", 0), ("evaluate", 1)])
def test_it_does_only_its_last_batch_and_ends_with_the_released_results(ray_cluster, tmp_path, name, last_pass):
    folder, heard = cases.copy_stopped(name, cases.lay_out(tmp_path)), cases.Recorder()
    result = cases.run(name, tmp_path, folder, heard)
    assert [(report.metrics["pass"], report.metrics["rows_done"]) for report in heard.steps] == [(last_pass, 8)]

    released = cases.FIXTURES / name / "unbroken"
    for file in released.glob("*.json*"):
        assert_holds(read(folder / file.name), read(file), file.name)
    assert_holds(result.summary, read(released / "summary.json"))
    actual, expected = (read(own / "progress/run.json") for own in (folder, released))
    assert {key: actual[key] for key in expected} == expected
    assert_has_names(folder, cases.stored(f"{name}/facts.json")["names"])
