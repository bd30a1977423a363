import math

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForSequenceClassification

from rloom.algorithms.preferences.pairs import Pairs, accuracy_interval
from rloom.algorithms.reward_model import objective
from rloom.algorithms.reward_model.objective import ranking_loss
from rloom.algorithms.reward_model.trainer import RewardTrainer
from rloom.config.reward import LossSettings
from rloom.records import Ranking
from tests import oracles, preferences, tiny

PLAIN = LossSettings()


def pairs_of(*labels):
    return Pairs.of(Ranking((), scores) for scores in labels)


def step(setup, data, ranks):
    """The figures of one SGD step at a learning rate of 1, and its gradient."""
    trainer = RewardTrainer(setup, ranks)
    before = oracles.weights(trainer.model.module.model)
    figures = trainer.train_step(data.train.rankings(slice(None)))
    return figures, before - oracles.weights(trainer.model.module.model)


def test_a_worked_example_with_a_list_a_tie_and_an_apo_row():
    # Pairs: (0, 1) and (2, 1) from the list, whose first and last are tied, and (4, 3) from the APO row.
    rows = [Ranking((), [5, 1, 5], margin=1.0), Ranking((), [0, 1], apo=True)]
    scores = torch.tensor([1.0, 0.0, 1 + math.log(3), 2.0, 2 - math.log(3)], dtype=torch.float64, requires_grad=True)
    settings = LossSettings(apo_loss_coeff=0.6, apo_sample_num=2, rm_kl_coeff=2.0)
    loss = ranking_loss(scores, Pairs.of(rows), settings)
    loss.backward()
    # The three sigmoids are 1/2, 3/4 and 1/4.
    assert loss.item() == pytest.approx((2 * math.log(2) + 2 * math.log(4 / 3) + 0.3 * math.log(4)) / 3)
    assert (3 * scores.grad).tolist() == pytest.approx([-1.0, 1.5, -0.5, 0.225, -0.225])

    centred = ranking_loss(scores, Pairs.of(rows), settings.model_copy(update={"center_rewards_coefficient": 0.5}))
    sums = 1 + (1 + math.log(3)) ** 2 + (4 - math.log(3)) ** 2
    assert (centred - loss).item() == pytest.approx(0.5 * sums / 3)


@pytest.mark.parametrize("budget", [4096, 9], ids=["whole", "split rows"])
@pytest.mark.parametrize("centring", [None, 0.1])
def test_pairs_with_margins_give_trls_loss_and_gradient(ranking_of, reward_base, alone, tmp_path, centring, budget):
    setup, data = ranking_of(center_rewards_coefficient=centring, max_tokens_per_microbatch=budget)
    figures, gradient = step(setup, data, alone)
    model, loss = preferences.trl_loss(reward_base["model_name_or_path"], preferences.PAIRS, centring, tmp_path)
    loss.backward()
    assert figures["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert oracles.relative_error(gradient, oracles.gradient(model)) < 1e-4


@pytest.mark.parametrize("budget", [4096, 7], ids=["whole", "split rows"])
@pytest.mark.parametrize("architecture", ["llama", "nemotron", "bert"])
def test_lists_and_apo_rows_give_the_loss_and_gradient_of_their_pairs(
    ranking_of, alone, tmp_path, architecture, budget
):
    tokenizer = tiny.encoder_tokenizer() if architecture == "bert" else tiny.word_tokenizer()
    path = tiny.save(tmp_path, tiny.classifier(architecture), tokenizer)
    settings = {"model_name_or_path": path, "max_tokens_per_microbatch": budget, "gradient_checkpointing": budget < 9}
    figures, gradient = step(*ranking_of(preferences.LISTS, **settings, **preferences.WEIGHTS), alone)
    model = AutoModelForSequenceClassification.from_pretrained(path)
    loss = preferences.list_loss(model, tokenizer, preferences.LISTS, preferences.WEIGHTS)
    loss.backward()
    assert (figures["pairs"], figures["ties"]) == (10, 1)
    assert figures["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert oracles.relative_error(gradient, oracles.gradient(model)) < 1e-4


@pytest.mark.parametrize(("right", "count"), [(2, 3), (0, 10), (10, 10), (234, 245)])
def test_the_interval_of_independent_pairs_is_wilsons(right, count):
    credits = (np.arange(count) < right).astype(float)
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert accuracy_interval(credits, np.arange(count)) == pytest.approx(expected, abs=1e-9)


def test_pairs_of_one_list_that_stand_or_fall_together_count_as_one():
    credits, rows = np.repeat([1.0, 1.0, 0.0], 6), np.repeat(np.arange(3), 6)
    expected = stats.binomtest(2, 3).proportion_ci(method="wilson")
    assert accuracy_interval(credits, rows) == pytest.approx(expected)


def test_the_figures_of_a_worked_evaluation():
    logit = math.log(0.85 / 0.15)
    scores, lengths = np.array([logit, 0, logit, 0, 0, logit, 1, 1]), np.array([5.0, 3, 2, 4, 7, 7, 9, 1])
    figures = objective.evaluation_metrics(scores, lengths, pairs_of(*[[1, 0]] * 4), PLAIN)
    assert (figures["pairs"], figures["ties"], figures["accuracy"]) == (4, 1, 2.5 / 4)
    assert figures["margin"] == pytest.approx(logit / 4)
    assert figures["longer_wins_accuracy"] == 2.5 / 4
    # The bins of 0.85 and 0.15 each hold three of the eight, right two times in three. That of the tie is exact.
    assert figures["ece"] == pytest.approx(6 / 8 * (0.85 - 2 / 3))
    assert figures["length_correlation"] == pytest.approx(stats.pearsonr(scores, lengths).statistic)


def test_huge_gaps_and_constant_scores_give_figures_without_warnings(recwarn):
    figures = objective.evaluation_metrics(np.array([1e4, -1e4]), np.ones(2), pairs_of([1, 0]), PLAIN)
    assert (figures["ece"], figures["loss"], len(recwarn)) == (0, 0, 0)
    assert math.isnan(figures["length_correlation"])
