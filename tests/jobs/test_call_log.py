import time

import pytest
import ray

from cluster.group import CallLog
from cluster.worker import Worker

pytestmark = pytest.mark.ray


def test_a_call_counts_as_running_until_it_returns_and_a_wrong_clock_is_corrected(cluster, tmp_path):
    class Skewed(Worker):
        def timed(self, method, *arguments):
            (start, end), result = Worker.timed(self, method, *arguments)
            return (start + 1000, end + 1000), result

        def wait_for(self, file):
            while not file.exists():
                time.sleep(0.01)
            return "there"

    actor, log, start = ray.remote(Skewed).remote("policy", 0, 1, {}), CallLog(), time.time()
    calls = [log.call(actor, "policy", 0, *call, {}) for call in [("wait_for", [tmp_path / "go"]), ("versions", [])]]
    failing = log.call(actor, "policy", 0, "wait_for", [None], {})
    assert (log.finished(), [span.name for span in log.running()]) == ([], ["wait_for"])

    (tmp_path / "go").touch()
    assert ray.get(calls)[0] == "there"
    with pytest.raises(AttributeError):
        ray.get(failing)
    first, second = log.finished()
    assert (first.name, second.name, log.running()) == ("wait_for", "versions", [])
    assert start <= first.start <= first.end <= second.start + 1e-3 <= second.end + 1e-3 <= time.time() + 1e-3
    ray.kill(actor)
