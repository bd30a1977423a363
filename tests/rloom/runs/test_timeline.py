import json

import pytest

from rloom.errors import UserError
from rloom.runs.folder import RunFolder
from rloom.runs.timeline import Span, Trace, workload


def test_only_the_part_of_a_call_within_the_step_counts_and_overlapping_calls_cover_it_once():
    spans = [
        Span("policy", 0, "sample", 8, 12),
        Span("policy", 1, "sample", 11, 14),
        Span("reward", 0, "score", 12, 13),
        Span("policy", 0, "update", 19, 25),
        Span("reward", 0, "load", 1, 2),
    ]
    assert workload(spans, 10, 20, {"policy": 2, "reward": 1, "reference": 1}) == pytest.approx(
        {
            "busy/policy/sample": 2.5,
            "busy/policy/update": 0.5,
            "busy/reward/score": 1,
            "idle/policy": 0.7,
            "idle/reward": 0.9,
            "idle/reference": 1,
            "idle/all": 0.5,
        }
    )


def test_a_trace_names_a_track_for_each_rank_and_a_resumed_run_adds_to_it(tmp_path):
    for start in (1, 5):
        trace = Trace(RunFolder(tmp_path))
        trace.add([Span("policy", 1, "sample", start, start + 0.5), Span("reward", 0, "score", start + 1, start + 3)])
        trace.write()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    threads = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    processes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert [
        (processes[e["pid"]], threads[e["tid"]], e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"
    ] == [
        ("policy", "policy 1", "sample", 1_000_000, 500_000),
        ("reward", "reward 0", "score", 2_000_000, 2_000_000),
        ("policy", "policy 1", "sample", 5_000_000, 500_000),
        ("reward", "reward 0", "score", 6_000_000, 2_000_000),
    ]


@pytest.mark.parametrize("content", ['{"traceEvents": []}', "{}", "[]", "", "notes"])
def test_someone_elses_file_of_that_name_is_refused(tmp_path, content):
    (tmp_path / "trace.json").write_text(content)
    with pytest.raises(UserError, match=r"trace\.json"):
        Trace(RunFolder(tmp_path))
