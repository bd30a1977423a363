import json
import subprocess
from pathlib import Path

import pytest
import torch

from tests.forking.server import PYTHON
from tests.rloom.planning import engines

DTYPES = ("float32", "bfloat16")
CASES = {
    **{
        f"{dtype}-{kind}-stage{stage}": ("policy", {"dtype": dtype, "policy.zero_stage": stage, **settings})
        for dtype in DTYPES
        for kind, settings in (("full", {}), ("lora", engines.LORA))
        for stage in range(dtype == "bfloat16", 4)  # bfloat16 runs stage 0 as stage 1
    },
    **{
        f"{dtype}-offload-stage{stage}": ("policy", {"dtype": dtype, "policy": {"zero_stage": stage, "offload": True}})
        for dtype in DTYPES
        for stage in (1, 2, 3)
    },
    "sgd": ("policy", {"optim": "sgd", "policy.zero_stage": 2}),
    "qlora-4bit": ("policy", {"load_in_4bit": True, "policy.zero_stage": 3, **engines.LORA}),
    "frozen-8bit": ("reference", {"load_in_8bit": True, **engines.LORA}),
    "frozen-stage0": ("reference", {}),
    "frozen-stage3": ("reference", {"dtype": "bfloat16", "reference.zero_stage": 3}),
}
QUICK = ("float32-full-stage0", "bfloat16-lora-stage2", "bfloat16-full-stage3")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    engines.save_model(folder / "model")
    return folder


@pytest.fixture(scope="module")
def two_ranks(forking, folder):
    (folder / "cases.json").write_text(json.dumps(CASES))
    command, root = [*PYTHON, "-m", "tests.rloom.planning.engines", str(folder)], Path(__file__).parents[3]
    ranks = [subprocess.Popen([*command, str(rank), "2"], cwd=root) for rank in range(2)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}-of-2.json").read_text()) for rank in range(2)]


def assert_within_five_percent(comparison):
    for part, (planned, measured) in comparison.items():
        assert planned == pytest.approx(measured, rel=0.05), part


@pytest.mark.parametrize("case", [c if c in QUICK else pytest.param(c, marks=pytest.mark.ray) for c in CASES])
def test_planned_bytes_are_those_of_an_engine(folder, alone, case):
    assert_within_five_percent(engines.compare(str(folder / "model"), *CASES[case], alone))


@pytest.mark.ray
@pytest.mark.parametrize("case", CASES)
def test_planned_bytes_are_those_of_each_of_two_ranks(two_ranks, case):
    for own in two_ranks:
        assert_within_five_percent(own[case])


def test_a_tensor_that_a_collective_still_holds_has_no_bytes_to_measure():
    held, gradients = [], torch.ones(8)
    engines.on_a_copy(lambda tensor: held.append(tensor.mul_(2)))(gradients)
    assert (gradients.tolist(), held[0].untyped_storage().nbytes()) == ([2] * 8, 0)
