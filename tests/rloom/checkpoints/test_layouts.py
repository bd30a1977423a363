"""Runs that are saved on 2 workers, and go on with 1, 2, 3 and 1, at another stage each time."""

import json
import math
import subprocess
from pathlib import Path

import pytest
import torch
from upath import UPath

from rloom.config.schema import Role
from rloom.engine.ranks import Ranks
from tests import oracles
from tests.forking.server import PYTHON
from tests.rloom.checkpoints import relay
from tests.rloom.checkpoints.relay import CASES, SIZES, SKIPPED, UPDATES
from tests.rloom.checkpoints.saving import assert_same, contents

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def folder(forking, tmp_path_factory):
    folder = UPath(tmp_path_factory.mktemp("relay"))
    relay.save_models(folder)
    command = [*PYTHON, "-m", "tests.rloom.checkpoints.relay", str(folder)]
    subprocess.run(command, cwd=Path(__file__).parents[3], timeout=280, check=True)
    return folder


def reports(folder, name, leg):
    return [json.loads((folder / f"{leg}-{rank}.json").read_text())[name] for rank in range(SIZES[leg])]


def saved_after(folder, name, leg):
    return contents(folder / name / "checkpoints" / f"step-{(leg + 1) * UPDATES}")


def plain_torch(case, folder):
    """The unbroken run in one process, without DeepSpeed: its first weights, its last state and its norms."""
    config = relay.config_of(case)
    module = relay.module_of(case, folder, config, Role(zero_stage=0), Ranks.alone())
    trained = {name: own for name, own in module.named_parameters() if own.requires_grad}
    start, norms = {name: own.detach().flatten().clone() for name, own in trained.items()}, {}
    groups = [{"params": [own], "weight_decay": config.weight_decay * (own.ndim > 1)} for own in trained.values()]
    optimizer = (torch.optim.SGD if config.optim == "sgd" else torch.optim.AdamW)(groups)
    for update in sorted({*range(len(SIZES) * UPDATES)} - {*SKIPPED}):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * (12 - update) / 11
        sum(relay.loss_of(case, module, update, row) for row in range(relay.ROWS)).backward()
        norms[update] = torch.nn.utils.clip_grad_norm_(trained.values(), config.max_grad_norm or math.inf).item()
        optimizer.step()
        optimizer.zero_grad()
    state = {
        f"{kind}/{name}": values.detach().flatten()
        for name, own in trained.items()
        for kind, values in ({"weight": own} | optimizer.state[own]).items()
        if kind != "step"
    }
    return start, state, norms


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.dtype == "float32"])
def test_the_run_agrees_with_an_unbroken_one_in_plain_torch(folder, name):
    start, expected, norms = plain_torch(CASES[name], folder)
    actual = saved_after(folder, name, len(SIZES) - 1)
    assert actual.keys() == expected.keys()
    for kind in {key.partition("/")[0] for key in expected}:
        origin = oracles.flat(start.values()) if kind == "weight" else 0
        ours, theirs = (oracles.flat(state[f"{kind}/{key}"] for key in start) - origin for state in (actual, expected))
        assert oracles.relative_error(ours, theirs) < 1e-4, kind
    updates = [update for leg in range(len(SIZES)) for update in reports(folder, name, leg)[0]["updates"]]
    assert {number: updates[number]["grad_norm"] for number in norms} == pytest.approx(norms, rel=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_masters_moments_and_working_weights_are_restored_bit_for_bit(folder, name):
    for leg in range(1, len(SIZES)):
        saved = saved_after(folder, name, leg - 1)
        assert_same(contents(folder / name / f"restored-{leg}"), saved)
        assert all(report["follow_masters"] for report in reports(folder, name, leg))
        weights = oracles.flat(values for key, values in saved.items() if key.startswith("weight/"))
        assert (weights != weights.bfloat16()).double().mean() > 0.25  # so they did not pass through bfloat16


@pytest.mark.parametrize("name", CASES)
def test_all_ranks_skip_an_update_that_is_not_finite_on_one(folder, name):
    for leg in range(len(SIZES)):
        for report in reports(folder, name, leg):
            for number, update in enumerate(report["updates"], leg * UPDATES):
                assert math.isfinite(update["grad_norm"]) == (number not in SKIPPED)
                assert update["learning_rate"] == pytest.approx(0.01 * min(number, (12 - number) / 11))


@pytest.mark.parametrize("name", CASES)
def test_sharded_ranks_together_read_each_element_once(folder, name):
    for leg in range(1, len(SIZES)):
        total = sum(map(len, saved_after(folder, name, leg - 1).values()))
        copies = SIZES[leg] if CASES[name].layouts[leg][0] == 0 else 1
        assert sum(report["read"] for report in reports(folder, name, leg)) == copies * total


def test_replicas_share_the_writing(folder):
    step = folder / "reward" / "checkpoints" / f"step-{UPDATES}"
    sizes = [sum(file.stat().st_size for file in step.glob(f"shard-{rank:05}-*")) for rank in range(2)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.02)


def test_ranks_agree_on_the_norm_when_only_one_of_them_used_a_parameter(folder):
    for norms in reports(folder, "rare", 0):
        assert norms == pytest.approx([32**0.5, math.nan, 32**0.5], nan_ok=True)
