"""Under NCCL, ranks whose collectives differ in order or in size hang, or add up the wrong tensors."""

import json
import subprocess

import pytest

from tests.forking.server import PYTHON
from tests.gpu.collectives import CASES, PLANTED

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def by_rank(forking, base, tmp_path_factory):
    file = tmp_path_factory.mktemp("collectives") / "by_rank.json"
    subprocess.run([*PYTHON, "-m", "tests.gpu.collectives", json.dumps(base), file], check=True, timeout=600)
    return json.loads(file.read_text())


@pytest.mark.parametrize("case", CASES)
def test_ranks_of_eight_make_the_same_collectives_whatever_their_share(by_rank, case):
    first, *others = (own[case] for own in by_rank)
    assert all(calls == first for calls in others)
    sums = [call for call in first if "reduce" in call[0]]
    assert sums
    assert not any("bfloat16" in str(call) for call in sums)


def test_a_rank_with_fewer_passes_is_noticed(by_rank):
    assert by_rank[0][PLANTED] != by_rank[-1][PLANTED]
