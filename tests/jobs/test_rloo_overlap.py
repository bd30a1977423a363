"""What overlaps on GPUs: the parts of a step that the policy samples, and ZeRO's collectives."""

import json
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import ray

from actors.rl import RLRoles
from tests.jobs.test_rloo_layouts import SHARDED, SMALL_BATCHES, assert_agree
from tests.jobs.test_rloo_samplers import LORA, RUN
from tests.oracles import saved

pytestmark = pytest.mark.ray


@pytest.fixture
def apart(monkeypatch):
    """Within it, each worker seems to have a GPU of its own."""

    @contextmanager
    def devices():
        usual = RLRoles.workers.fget
        with monkeypatch.context() as patch:
            scorers = property(lambda roles: [replace(info, device=f"{info.role}:0") for info in usual(roles)])
            patch.setattr(RLRoles, "workers", scorers)
            yield

    return devices


def calls_of(run, role):
    events = json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    [process] = {e["pid"] for e in events if e["name"] == "process_name" and e["args"]["name"] == role}
    return [e for e in events if e["ph"] == "X" and e["pid"] == process]


@pytest.mark.parametrize(
    "method",
    [{"normalize_advantages": True, "max_grad_norm": 0.05}, {"num_iterations": 2}, LORA],
    ids=["normalised and clipped", "two passes", "LoRA as its own reference"],
)
def test_a_step_that_the_policy_streams_agrees_with_a_whole_one(train, apart, method):
    settings = RUN | method | {"eval_dataset_size": 1, "eval_steps": 1, "trace": True, "max_steps": 2}
    start = saved(train(**settings | {"learning_rate": 0, "max_steps": 1}).folder / "final")
    expected = train(**settings, **SMALL_BATCHES)
    with apart():
        run = train(2, **settings, **SMALL_BATCHES, **{"policy.zero_stage": 3})
    assert_agree(run, expected, start, 1e-3)
    np.testing.assert_allclose(run.steps[-1].advantages, expected.steps[-1].advantages, atol=1e-3)
    parts = [[call["name"] for call in calls_of(own, "policy")].count("accumulate") for own in (expected, run)]
    assert parts == [2, 2 * 2 * (1 if "num_iterations" in method else 4)]  # steps, ranks and parts
    samples = [[call["name"] for call in calls_of(own, "policy")].count("sample") for own in (expected, run)]
    assert samples[1] - 2 * samples[0] == 2 * 2 * 3  # several updates need the whole step, but sampling still streams


@pytest.fixture
def on_policy_ranks(train):
    """Calls a function in both warm policy workers. Afterwards they no longer seem to have streams."""

    def call(function):
        return ray.get([member.actor.__ray_call__.remote(function) for member in train.pools[2]["policy"].members])

    def restore(_):
        from rloom.engine import overlap

        overlap._has_streams, overlap._trial_gradient = overlap.usual
        overlap._trial_fault.cache_clear()

    def pretend(_):
        from rloom.engine import overlap

        overlap.usual, overlap._has_streams = (overlap._has_streams, overlap._trial_gradient), lambda _: True

    train(2, max_steps=1)
    call(pretend)
    yield call
    call(restore)


def overlapping(on_policy_ranks):
    return on_policy_ranks(lambda actor: actor._policy.engine._deepspeed.zero_overlap_comm())


@pytest.mark.parametrize("stage", [2, 3])
def test_overlapped_collectives_pass_their_trial_and_agree_with_one_worker(train, on_policy_ranks, stage):
    layout = SHARDED | SMALL_BATCHES | {"policy.zero_stage": stage}
    start = saved(train(max_steps=1, learning_rate=0).folder / "final")
    assert_agree(train(2, max_steps=1, **layout), train(max_steps=1), start, 1e-4)
    assert overlapping(on_policy_ranks) == [True, True]
    half = [train(count, max_steps=1, dtype="bfloat16", **layout).metric("grad_norm") for count in (2, 1)]
    np.testing.assert_allclose(*half, rtol=2**-7)
    assert overlapping(on_policy_ranks) == [True, True]


def test_no_rank_overlaps_if_one_fails_the_trial_or_the_config_says_so(train, on_policy_ranks):
    def spoil(actor):
        from rloom.engine import overlap

        usual, is_last = overlap._trial_gradient, actor.ranks.rank == 1
        overlap._trial_gradient = lambda *a: usual(*a) * (1.01 if a[-1] and is_last else 1)

    train(2, max_steps=1, disabled_fast_paths="overlap_comm")
    assert overlapping(on_policy_ranks) == [False, False]
    on_policy_ranks(spoil)
    train(2, max_steps=1)
    assert overlapping(on_policy_ranks) == [False, False]
