import gc
import math
from dataclasses import replace

import pytest
import torch
from upath import UPath

from rloom import storage
from rloom.checkpoints.folder import CorruptCheckpoint
from rloom.checkpoints.shards import Counts
from rloom.checkpoints.state import restore, restore_weights, snapshot
from rloom.engine import zero
from rloom.errors import RunError, UserError
from tests.rloom.checkpoints.saving import LAYOUTS, Odd, assert_same, engine_of, held, save, train, working_weights

QUICK = [(0, "none", "float32"), (2, "optimizer", "bfloat16"), (3, "none", "bfloat16")]
EVERY = [
    pytest.param(layout, marks=() if layout in QUICK else pytest.mark.ray)
    for layout in [(*own, "float32") for own in LAYOUTS] + [(*own, "bfloat16") for own in LAYOUTS[1:]]
]


@pytest.fixture(autouse=True)
def _light_engines(monkeypatch):
    """DeepSpeed collects garbage for each line of its memory log. That and its buckets would take most of the time."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
    monkeypatch.setattr(zero, "BUCKET_ELEMENTS", 4096)


def restored(checkpoint, ranks, *layout, **changes):
    engine = engine_of(Odd(), ranks, *layout, **changes)
    restore(engine, checkpoint)
    return engine


def fail(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("layout", EVERY, ids=str)
def test_a_restored_engine_goes_on_bit_for_bit(alone, store, layout):
    unbroken = engine_of(Odd(), alone, *layout)
    train(unbroken, 3)
    resumed = restored(save(unbroken, store), alone, *layout)
    assert train(resumed, 2) == train(unbroken, 2)
    assert held(resumed) == held(unbroken)
    assert_same(working_weights(resumed), working_weights(unbroken))


@pytest.mark.parametrize("layout", EVERY, ids=str)
def test_a_trained_engine_goes_back_to_earlier_weights(alone, tmp_path, layout):
    engine = engine_of(Odd(), alone, *layout)
    train(engine, 1)
    checkpoint, weights = save(engine, UPath(tmp_path)), working_weights(engine)
    train(engine, 2)
    restore_weights(engine, checkpoint)
    assert_same(working_weights(engine), weights)


@pytest.mark.parametrize("layout", EVERY, ids=str)
@pytest.mark.parametrize("cause", ["gradient", "scale"])
def test_an_update_that_is_not_finite_moves_only_the_schedule(alone, layout, cause):
    engine, spared = (engine_of(Odd(), alone, *layout) for _ in range(2))
    for updates in (1, 3):  # before Adam has any state, and after
        (counts, state), weights = held(engine), working_weights(engine)
        for factor in (1.0, math.nan if cause == "gradient" else 1.0, 1.0):
            engine.backward(engine(seed=99) * factor)
        assert not math.isfinite(engine.step(math.inf if cause == "scale" else 1.0).grad_norm)
        assert held(engine) == (Counts(updates, counts.adam_step), state)
        assert_same(working_weights(engine), weights)
        spared.updates += 1
        assert train(engine, 1) == train(spared, 1)
        assert held(engine) == held(spared)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_checkpoint_after_a_skipped_first_update_resumes(alone, store, stage):
    unbroken = engine_of(Odd(), alone, stage)
    unbroken.backward(unbroken(seed=0) * math.inf)
    unbroken.step()
    resumed = restored(save(unbroken, store), alone, stage)
    assert train(resumed, 2) == train(unbroken, 2)
    assert held(resumed) == held(unbroken)
    assert snapshot(resumed).counts == Counts(updates=3, adam_step=2)


@pytest.mark.parametrize("layout", EVERY, ids=str)
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_pass_that_fails_half_way_leaves_the_snapshot_of_the_last_update(alone, layout, where):
    engine = engine_of(Odd(), alone, *layout)
    train(engine, 2)
    before = held(engine)
    engine.backward(engine(seed=0))
    engine.module.frozen.register_forward_hook(
        fail if where == "forward" else lambda _, __, output: output.register_hook(fail) and None
    )
    with pytest.raises(torch.OutOfMemoryError):
        engine.backward(engine(seed=1))
    assert held(engine) == before


def test_an_update_that_fails_half_way_cannot_be_saved(alone):
    engine = engine_of(Odd(), alone, 2)
    engine.optimizer.register_step_post_hook(fail)  # after the first of two groups
    with pytest.raises(torch.OutOfMemoryError):
        train(engine, 1)
    with pytest.raises(RunError, match="failed half-way"):
        snapshot(engine)


def test_a_snapshot_is_a_copy_of_the_trained_parameters_only(alone):
    engine = engine_of(Odd(), alone, 0)
    train(engine, 2)
    shard, (_, before) = snapshot(engine), held(engine)
    train(engine, 1)
    assert [piece.values.tobytes() for piece in shard.pieces] == list(before.values())
    assert shard.shapes == {"first.weight": (5, 7), "first.bias": (5,), "last.weight": (1, 7), "last.bias": (1,)}


def test_a_larger_max_steps_stretches_the_schedule(alone, store):
    short = engine_of(Odd(), alone, 0, max_steps=3)
    train(short, 3)
    [update] = train(restored(save(short, store), alone, 2, max_steps=11), 1)
    assert update.learning_rate == pytest.approx(0.01 * 8 / 10)


@pytest.mark.parametrize(("first", "second"), [("sgd", "adamw_torch"), ("adamw_torch", "sgd")])
def test_another_optimizer_takes_the_weights_and_starts_afresh(alone, store, first, second):
    engine = engine_of(Odd(), alone, 2, optim=first)
    train(engine, 2)
    resumed = restored(save(engine, store), alone, 3, optim=second)
    assert_same(working_weights(resumed), working_weights(engine))
    assert snapshot(resumed).counts == Counts(updates=2, adam_step=0)


@pytest.mark.parametrize("stages", [(3, 2), (2, 3)])
def test_parameters_that_stay_in_float32_are_restored_among_the_others(alone, store, stages):
    class Mixed(Odd):
        _keep_in_fp32_modules_strict = ("last",)

        def __init__(self):
            super().__init__()
            self.last.register_forward_pre_hook(lambda layer, inputs: inputs[0].to(layer.weight.dtype))

    first, second = engines = [engine_of(Mixed(), alone, stage, dtype="bfloat16") for stage in stages]
    assert {own.dtype for own in engines[stages.index(3)].trained.values()} == {torch.float32, torch.bfloat16}
    train(first, 2)
    restore(second, save(first, store))
    assert held(second) == held(first)


def test_large_parameters_are_read_in_bounded_parts(alone, run, monkeypatch):
    monkeypatch.setattr(storage, "CHUNK_BYTES", 12)
    engine = engine_of(Odd(), alone, 2)
    train(engine, 2)
    assert held(restored(save(engine, run), alone, 2)) == held(engine)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: Odd(6), r"`first.weight` has shape \[5, 7\] in the checkpoint and \[6, 7\] in the model"),
        (lambda model: model.frozen.requires_grad_(), "`frozen.weight` is missing from the checkpoint"),
        (lambda model: model.last.requires_grad_(False), "`last.weight` is in the checkpoint, but is not a trained"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(alone, store, change, message):
    checkpoint, model = save(engine_of(Odd(), alone, 0), store), Odd()
    changed = change(model)
    with pytest.raises(UserError, match=message):
        restore(engine_of(changed if isinstance(changed, Odd) else model, alone, 3), checkpoint)


def test_a_checkpoint_with_a_gap_an_overlap_or_a_broken_file_is_refused(alone, store):
    engine = engine_of(Odd(), alone, 0)
    train(engine, 2)
    checkpoint = save(engine, store, file_bytes=40)
    for files in (checkpoint.files[1:], checkpoint.files + checkpoint.files[:1]):
        with pytest.raises(CorruptCheckpoint, match="each element of `weight/first"):
            restored(replace(checkpoint, files=files), alone, 0)
    file = checkpoint.folder / checkpoint.files[0].name
    for content, message in ((file.read_bytes()[:-1], "is cut short"), (b"\xff" * 99, "has no valid header")):
        file.write_bytes(content)
        with pytest.raises(CorruptCheckpoint, match=f"{file.name} {message}"):
            restored(checkpoint, alone, 0)
    with pytest.raises(RuntimeError, match="has not trained"):
        restore(engine, checkpoint)
