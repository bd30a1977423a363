import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.placement import Request, Resources, by_node, fewest_gpus, plan_placement, share_of
from rloom.errors import UserError

ROLES = dict.fromkeys(("policy", "reference", "reward"), Request())


def gpus_of(plan):
    return {role: [seat.bundle for seat in placements if seat.gpus] for role, placements in plan.placements.items()}


@pytest.mark.parametrize(
    ("gpus", "placement", "changes", "expected"),
    [
        (0, "auto", {}, ([], [], [])),
        (1, "auto", {}, ([0], [0], [0])),
        (2, "auto", {}, ([0, 1], [0, 1], [0, 1])),
        (3, "auto", {}, ([0], [1], [2])),
        (6, "auto", {"reward": Request(2)}, ([0, 1, 2], [3], [4, 5])),
        (2, "auto", {"reward": Request(gpus_per_worker=0)}, ([0], [1], [])),
        (2, "auto", dict.fromkeys(ROLES, Request(1)), ([0], [1], [0])),
        (2, "auto", {"policy": Request(gpus_per_worker=1)}, ([0], [1], [1])),
        (4, "colocated", {"policy": Request(2)}, ([0, 1], [0, 1], [0, 1])),
        (
            2,
            "auto",
            {"policy": Request(1, 1), "reference": Request(1, 0.5), "reward": Request(1, 0.5)},
            ([0], [1], [1]),
        ),
        (4, "auto", {"reference": Request(1, 0.5), "reward": Request(1, 0.5)}, ([0, 1, 2], [3], [3])),
        (5, "auto", {"policy": Request(stride=2)}, ([0, 1], [2], [3])),
        (5, "separate", {"reward": Request(stride=2)}, ([0, 1], [2], [3, 4])),
        (3, "colocated", {"reward": Request(stride=2)}, ([0, 1, 2], [0, 1, 2], [0, 1])),
    ],
)
def test_roles_get_their_own_gpus_where_there_are_enough_and_share_where_not(gpus, placement, changes, expected):
    assert tuple(gpus_of(plan_placement(ROLES | changes, Resources(16, gpus), placement)).values()) == expected


@pytest.mark.parametrize(
    ("gpus", "placement", "policy", "message"),
    [
        (2, "separate", Request(), "needs 3 GPUs .* has 2"),
        (2, "auto", Request(4), "needs 4 GPUs .* has 2"),
        (0, "auto", Request(1, 0.5), "needs 1 GPUs .* has 0"),
    ],
)
def test_a_job_that_cannot_fit_is_told_need_and_supply(gpus, placement, policy, message):
    with pytest.raises(UserError, match=message):
        plan_placement(ROLES | {"policy": policy}, Resources(16, gpus), placement)


requests = st.builds(Request, st.none() | st.integers(1, 4), st.sampled_from([None, None, 0, 0.25, 0.5, 1]))


@given(
    st.tuples(requests, requests, requests),
    st.integers(1, 9),
    st.integers(0, 9),
    st.sampled_from(["auto", "separate", "colocated"]),
)
def test_a_plan_keeps_to_the_request_and_the_supply_and_never_puts_two_ranks_on_one_gpu(asked, cpus, gpus, placement):
    asked = dict(zip(ROLES, asked, strict=True))
    try:
        plan = plan_placement(asked, Resources(cpus, gpus), placement)
    except UserError:
        assert placement == "separate" or any(r.gpus_per_worker or (r.workers or 0) > gpus for r in asked.values())
        return
    assert plan.need.cpus <= cpus
    assert plan.need.gpus <= gpus
    for role, placements in plan.placements.items():
        assert (
            len({seat.bundle for seat in placements}) == len(placements) == (asked[role].workers or len(placements)) > 0
        )
        assert asked[role].gpus_per_worker in (None, placements[0].gpus)
    for number, bundle in enumerate(plan.bundles):
        here = [seat for placements in plan.placements.values() for seat in placements if seat.bundle == number]
        assert sum(seat.gpus for seat in here) <= bundle.get("GPU", 0) + 1e-9
        assert sum(seat.cpus for seat in here) <= bundle["CPU"] + 1e-9


@pytest.mark.parametrize(
    ("free", "placement", "policy", "gpus"),
    [(5, "auto", None, 5), (0, "auto", None, 1), (1, "separate", None, 3), (2, "auto", 6, 6)],
)
def test_a_job_is_fitted_to_the_free_gpus_or_to_the_fewest_that_it_must_wait_for(free, placement, policy, gpus):
    assert share_of(Resources(16, 8), Resources(4, free), ROLES | {"policy": Request(policy)}, placement) == Resources(
        4, gpus
    )


@given(st.tuples(requests, requests, requests), st.sampled_from(["auto", "separate", "colocated"]))
def test_the_fewest_gpus_seat_a_job(asked, placement):
    asked = dict(zip(ROLES, asked, strict=True))
    gpus = fewest_gpus(asked, placement)
    assert plan_placement(asked, Resources(16, gpus), placement).need.gpus == gpus


def nodes_of(plan, nodes):
    return {
        role: "".join(nodes[seat.bundle] for seat in placements)
        for role, placements in by_node(plan, nodes).placements.items()
    }


def test_each_role_takes_as_few_nodes_as_it_can_however_ray_dealt_the_bundles():
    sizes = {"policy": 6, "reference": 1, "reward": 1, "rollout": 4}
    plan = plan_placement({role: Request(count) for role, count in sizes.items()}, Resources(96, 12))
    assert nodes_of(plan, "abc" * 4) == {"policy": "aaaabb", "rollout": "cccc", "reference": "b", "reward": "b"}


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.sampled_from(["auto", "colocated"]), st.randoms())
def test_arranging_by_node_keeps_who_shares_a_bundle_and_numbers_ranks_node_by_node(sizes, placement, random):
    requests = {str(at): Request(count) for at, count in enumerate(sizes)} | {"functions": Request(2, 0)}
    plan = plan_placement(requests, Resources(16, 8), placement)
    nodes = [random.choice("abc") for _ in plan.bundles]

    def tenants(plan):
        placements = [
            (seat.bundle, role, seat.cpus, seat.gpus) for role, own in plan.placements.items() for seat in own
        ]
        return sorted(
            (sorted(bundle.items()), sorted(s[1:] for s in placements if s[0] == at))
            for at, bundle in enumerate(plan.bundles)
        )

    assert tenants(by_node(plan, nodes)) == tenants(plan)
    for order in nodes_of(plan, nodes).values():
        assert len(list(itertools.groupby(order))) == len(set(order))
