"""The overlap simulation keeps up with the coordinator, and its costs are those that it states. Nothing is timed."""

import numpy as np
import pytest

from benchmarks import overlap
from benchmarks.stand_in_costs import EvenCosts, LongTailCosts
from cluster.nodes import cluster_resources
from cluster.placement import Request, plan_placement
from cluster.pool import launch


def test_a_lone_sequence_pays_for_the_weights_and_a_carried_one_for_its_prefill_and_its_cache():
    costs = LongTailCosts(speed=1, token_scale=1)
    [new], [carried] = (costs.sampling([(0, np.array([length]))], [np.array([1])], 1) for length in (0, 1000))
    assert new == pytest.approx(15.2e9 / 2.345e12 + 0.84e-3)
    prefill = (15.2e9 * 1000 + 4 * 28 * 3584 * 1000**2 / 2) / 445.05e12
    assert carried - new == pytest.approx(prefill + 1000 * 57_344 / 2.345e12)


@pytest.mark.ray
def test_the_stand_ins_serve_each_kind_of_rollout(cluster):
    settings = {"model_name_or_path": "none", "reward_model_name_or_path": "none", "max_completion_length": 8}
    settings |= {"save_strategy": "no", "check_memory": False, "prompts_per_step": 3}
    modes = [{"rollout.workers": 0}, {"max_staleness": 1}, {"max_staleness": 2, "rollout.tokens_per_step": 3}]
    plan = plan_placement(dict.fromkeys(overlap.ACTORS, Request(1)), cluster_resources())
    with launch(plan, overlap.ACTORS, timeout=60) as workers:
        for mode in modes:
            steps = overlap.simulate(workers, settings | mode, EvenCosts(0, 6, 8), prompt_length=2, steps=2)
            assert steps[:, 2].tolist() == [6 * 8] * 2
