"""A copy in host memory stands in for the GPU's."""

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from actors.reference import ReferenceActor
from actors.reward import RewardActor
from rloom.algorithms.reference import Reference
from rloom.algorithms.rl.setup import prepare
from rloom.engine.offload import IdleWeights, _host_copies, _packed
from rloom.engine.ranks import Ranks
from rloom.records import SamplingPurpose, SamplingSeed
from rloom.rewards.scorer import Scorer
from tests import tiny
from tests.rloom.planning.published import SHAPES
from tests.training import logprobs_of


@pytest.fixture
def on_device(monkeypatch):
    """The storages that were made there."""
    made = []

    def copy(host, device):
        tensor = host.clone()
        made.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr("rloom.engine.offload._device_copy", copy)
    return made


@pytest.fixture
def groups(policy_of, setup_of):
    prompts = list(prepare(setup_of().config)[1].train.prompts[:2])
    return next(policy_of().sample(prompts, 2, SamplingSeed(0, 0, SamplingPurpose.EVALUATION), parts=1))


@pytest.mark.parametrize("quantization", [{}, {"load_in_4bit": True}, {"load_in_8bit": True}], ids=str)
def test_an_idle_reference_gives_the_same_and_leaves_no_weight_on_the_device(setup_of, groups, on_device, quantization):
    settings = quantization | {"use_peft": True, "reference.workers": 1}
    expected = logprobs_of(Reference(setup_of(**settings).for_reference(), Ranks.alone()), groups).sums(groups)
    assert not on_device
    reference = Reference(setup_of(**settings, **{"reference.offload": "idle"}).for_reference(), Ranks.alone())
    weights = list(reference.engine.module.parameters())
    at_rest = [weight.data_ptr() for weight in weights]
    for turn in (1, 2):
        np.testing.assert_array_equal(logprobs_of(reference, groups).sums(groups), expected)
        assert len(on_device) == turn * len(weights)  # tied and int8 weights travel once
        assert all(storage.expired() for storage in on_device)
        assert [weight.data_ptr() for weight in weights] == at_rest


def test_the_weights_as_loaded_are_freed_and_a_failed_turn_ends_at_rest(on_device):
    model = tiny.causal(tie_word_embeddings=True).requires_grad_(False)
    loaded = [StorageWeakRef(weight.untyped_storage()) for weight in model.parameters()]
    buffers = [buffer.data_ptr() for buffer in model.buffers()]
    weights = IdleWeights(model, torch.device("cpu"))
    assert all(storage.expired() for storage in loaded)
    with pytest.raises(ZeroDivisionError), weights.on_device():
        assert not any(storage.expired() for storage in on_device)
        assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
        raise ZeroDivisionError
    assert all(storage.expired() for storage in on_device)
    assert [buffer.data_ptr() for buffer in model.buffers()] == buffers


def test_an_idle_reward_model_scores_the_same(setup_of, groups, on_device):
    kept, idling = (
        Scorer(setup.reward_model, setup.config.reward, 4096, Ranks.alone()).score(groups).values
        for setup in (setup_of(), setup_of(**{"reward.offload": "idle"}))
    )
    np.testing.assert_array_equal(kept, idling)
    assert on_device
    assert all(storage.expired() for storage in on_device)


@pytest.mark.parametrize(("kind", "method"), [(ReferenceActor, "reference_logprobs"), (RewardActor, "score")])
def test_an_actor_idles_only_once_auto_has_been_resolved_to_idle(setup_of, groups, on_device, kind, method):
    for offload, idles in (("auto", False), ("idle", True)):
        actor = kind.__new__(kind)  # without Ray
        actor.ranks, actor._cuda = Ranks.alone(), False
        setup = setup_of(**{"reference.offload": offload, "reward.offload": offload})
        actor.load(setup if kind is RewardActor else setup.for_reference())
        getattr(actor, method)(groups if kind is RewardActor else actor.dispatcher().microbatches(groups)[0])
        assert bool(on_device) == idles


@pytest.mark.parametrize("name", [name for name, shape in SHAPES.items() if "num_key_value_heads" in shape])
def test_a_replica_takes_little_more_than_its_size_in_a_few_pinned_buffers(name):
    shape = SHAPES[name]
    hidden, shared = shape["hidden_size"], shape["num_attention_heads"] // shape["num_key_value_heads"]
    layer = [hidden, hidden, hidden // shared, hidden // shared, *[shape["intermediate_size"]] * 3, 1, 1]
    rows = [shape["vocab_size"]] * (2 - shape["tie_word_embeddings"]) + layer * shape["num_hidden_layers"]
    sizes = [2 * hidden * count for count in rows]
    capacities, _ = _packed(sizes)
    assert all(size.bit_count() == 1 for size in capacities)  # so torch rounds none of them up
    assert len(capacities) <= 8
    assert sum(capacities) < 1.03 * sum(sizes)


def test_packed_weights_keep_their_values_dtypes_and_strides():
    tensors = [torch.randn(5, 30).T, torch.arange(3, dtype=torch.int8), torch.randn(7).bfloat16(), torch.tensor(2.0)]
    tensors += [torch.empty(0), *torch.randn(20, 33)]
    copies = _host_copies(tensors)
    for copy, tensor in zip(copies, tensors, strict=True):
        torch.testing.assert_close(copy, tensor, rtol=0, atol=0, check_stride=True)
    assert len({copy.untyped_storage().data_ptr() for copy in copies}) <= 5
