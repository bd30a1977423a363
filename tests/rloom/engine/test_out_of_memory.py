import numpy as np
import pytest
import torch

from rloom.config.schema import FrozenRole
from rloom.engine.engine import Engine
from rloom.engine.ranks import Ranks
from rloom.models.classifier import Classifier, ClassifierRunner
from rloom.records import RewardInput, SamplingSeed
from tests import tiny
from tests.rloom.models.hosted import hosted
from tests.rloom.rollout.test_sampler import PROMPTS, sampler_of, tokens_of
from tests.training import train_step

GROUPS = tiny.random_groups([(7, [5, 1, 9, 8]), (1, [2, 6, 3, 3]), (4, [9, 9, 9, 9])])


def limit_memory(layer, fits):
    """The layer runs out of memory unless its input `fits`. The list gets the shape of each that did not."""
    refused = []

    def check(_, inputs):
        if not fits(inputs[0].shape):
            refused.append(inputs[0].shape)
            raise torch.OutOfMemoryError("CUDA out of memory.")

    layer.register_forward_pre_hook(check)
    return refused


def tokens_at_most(count):
    return lambda shape: shape[0] * shape[1] <= count


@pytest.mark.parametrize("architecture", ["llama", "nemotron"])
def test_a_pass_without_gradients_is_halved_until_it_fits_and_later_ones_start_so(architecture, caplog):
    model = hosted(tiny.causal(architecture))
    expected = model.logprobs(GROUPS).sums(GROUPS)
    refused = limit_memory(model.model.backbone.layers[-1], tokens_at_most(24))
    np.testing.assert_allclose(model.logprobs(GROUPS).sums(GROUPS), expected, atol=1e-4)
    assert "ran out of memory" in caplog.text
    refused.clear()
    np.testing.assert_allclose(model.logprobs(GROUPS).sums(GROUPS), expected, atol=1e-4)
    assert not refused


def test_a_sequence_that_does_not_fit_alone_is_an_error():
    model = hosted(tiny.causal())
    limit_memory(model.model.backbone.layers[0], tokens_at_most(12))
    with pytest.raises(torch.OutOfMemoryError):
        model.logprobs(GROUPS)


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_a_reward_model_halves_its_passes_too(architecture):
    module = Classifier(tiny.classifier(architecture))
    model = ClassifierRunner(module, Engine(module, FrozenRole(zero_stage=0), "float32", Ranks.alone()), 4096, 40)
    rows = [[RewardInput(np.concatenate([g.prompt.token_ids, c.token_ids])) for c in g.completions] for g in GROUPS]
    expected = model.scores(rows)
    refused = limit_memory(module.pretrained.get_input_embeddings(), tokens_at_most(26))
    np.testing.assert_allclose(model.scores(rows), expected, atol=1e-5)
    assert refused


def test_sharded_passes_and_those_of_an_update_are_not_tried_again(policy_of):
    """Other ranks count the former, and the latter may have added a part of their gradient."""
    sharded, trained = policy_of(**{"policy.zero_stage": 3}), policy_of(num_iterations=2)
    refused = [limit_memory(own.runner.model.backbone.layers[0], tokens_at_most(24)) for own in (sharded, trained)]
    with pytest.raises(torch.OutOfMemoryError):
        sharded.runner.logprobs(GROUPS)
    with pytest.raises(torch.OutOfMemoryError):
        train_step(trained, GROUPS, np.zeros((3, 4)))
    assert list(map(len, refused)) == [1, 1]


@pytest.mark.parametrize("architecture", ["llama", "nemotron"])
def test_sampling_goes_on_in_a_smaller_batch_and_draws_each_group_once_and_the_same(architecture, caplog):
    sampler, share = sampler_of(tiny.causal(architecture)), list(enumerate(PROMPTS * 2))
    expected, groups = tokens_of(sampler.sample(share, 2, SamplingSeed(0, 1))), []
    # Only once some groups have been handed on.
    refused = limit_memory(sampler._model.backbone.layers[-1], lambda shape: len(groups) < 2 or shape[0] <= 2)
    for group in sampler.generate(share, 2, SamplingSeed(0, 1)):
        groups.append(group)
    assert (len(groups), tokens_of(groups)) == (8, expected)
    assert "continues with 2 sequences at a time" in caplog.text
    refused.clear()
    assert tokens_of(sampler.sample(share, 2, SamplingSeed(0, 1))) == expected
    assert not refused

    limit_memory(sampler._model.backbone.layers[0], lambda shape: shape[0] < 2)
    with pytest.raises(torch.OutOfMemoryError):
        sampler.sample(share, 2, SamplingSeed(0, 1))
