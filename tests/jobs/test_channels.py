"""Channels between real workers that claim to be on GPUs. Shared memory stands in for CUDA IPC, and gloo for NCCL."""

import os
from dataclasses import replace
from multiprocessing import current_process
from types import SimpleNamespace

import psutil
import pytest
import torch

from actors.rollout import AsyncRollout
from cluster.channels import connect_channel
from cluster.failures import RecoverableError
from cluster.group import gather
from cluster.nodes import cluster_resources
from cluster.placement import Request, plan_placement
from cluster.pool import launch
from cluster.worker import TorchWorker, Worker
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.records import SamplingSeed

pytestmark = pytest.mark.ray


def started(kind):
    plan = plan_placement({"policy": Request(1), "rollout": Request(2)}, cluster_resources())
    return launch(plan, dict.fromkeys(plan.placements, kind), 60)


@pytest.fixture(scope="module")
def groups(cluster):
    class Peer(TorchWorker):
        def describe(self):
            return replace(super().describe(), device=f"cuda:{self._rank}")

        def prepare(self, broken=None):
            from cluster import transfer

            def refuse(*_):
                raise RuntimeError("NCCL error: unhandled system error")

            transfer.IPC_BYTES = 2**18
            transfer.NcclLink = refuse if broken == "nccl" else transfer.HostLink
            # A process hands its shared memory only to one with the same key.
            current_process().authkey = os.urandom(8) if broken == "ipc" else b"the same"
            self._nccl = "2.30.1" if broken == "version" and self._role == "rollout" else "2.28.9"

        def nccl_version(self):
            return self._nccl

        def transfer(self, seed, dies=False):
            weights = torch.randn(3, 200_001, generator=torch.Generator().manual_seed(seed))
            if self._role == "policy":
                self.channel.send(weights, weights.nbytes, 2**20)
                return True, self.channel.checksum
            own = torch.zeros_like(weights)
            for _ in self.channel.receive(own, weights.nbytes, 2**20):
                if dies:
                    os._exit(1)
            return torch.equal(own, weights), self.channel.checksum

        def links(self):
            return list(self.channel.links)

    with started(Peer) as groups:
        yield Peer, groups["policy"], groups["rollout"]


@pytest.mark.parametrize(
    ("broken", "host_only", "expected", "reason"),
    [
        (None, False, ("CUDA IPC", "NCCL"), ""),
        (None, True, ("host memory", "host memory"), ""),
        ("nccl", False, ("CUDA IPC", "host memory"), "unhandled system error"),
        ("version", False, ("CUDA IPC", "host memory"), "has NCCL 2.28.9, and the rollout has 2.30.1"),
        ("ipc", False, ("host memory", "NCCL"), "CUDA IPC is not used. Its trial failed in "),
    ],
)
def test_each_receiver_gets_the_tensors_by_the_fastest_transport_that_passes_its_trial(
    groups, broken, host_only, expected, reason
):
    peer, sender, receivers = groups
    (sender.call(peer.prepare, None if broken == "ipc" else broken) + receivers.call(peer.prepare, broken)).get()
    transports = connect_channel(sender, receivers, host_only)
    assert transports.by_receiver == expected
    assert len(transports.fallbacks) == bool(reason)
    assert reason in "".join(transports.fallbacks)
    assert set(*sender.call(peer.links).get()) == set(expected)
    for seed in range(2):
        [(is_whole, _)] = set((sender.call(peer.transfer, seed) + receivers.call(peer.transfer, seed)).get())
        assert is_whole


def test_a_receiver_that_dies_in_a_transfer_by_ipc_does_not_leave_the_sender_waiting(groups):
    peer, sender, receivers = groups
    (sender.call(peer.prepare) + receivers.call(peer.prepare)).get()
    assert str(connect_channel(sender, receivers)) == "CUDA IPC (1) and NCCL (1)"
    with pytest.raises(RecoverableError, match="died") as failure:
        (
            sender.call(peer.transfer, 0)
            + gather(worker.call(peer.transfer, 0, worker.rank == 0) for worker in receivers)
        ).get()
    assert failure.value.role == "rollout"
    assert sender.call(peer.describe).get(30) == sender.infos


def test_a_sampler_that_died_while_idle_does_not_cost_the_policy_its_workers_under_nccl(cluster, base, caplog):
    class Idle(Worker):
        def describe(self):
            return replace(super().describe(), device=f"cuda:{self._role}{self._rank}")

        def manifest(self, *_):
            """Nothing is sent, so nothing need be set up."""

        set_manifest = nccl_version = open_rendezvous = open_channel = send_weights = receive_weights = manifest

    def dedicated(**changes):
        config = load_config(RlooConfig, base, {"rollout.workers": 2}, changes)
        rollouts = AsyncRollout(config, groups["policy"], groups["rollout"], lambda attempt: attempt())
        rollouts.connect(sleeps=False)
        return rollouts

    with started(Idle) as groups:
        dedicated(**{"rollout.weight_sync": "host"})
        rollouts = dedicated()
        assert [line.split("through ")[1] for line in caplog.messages if "through" in line] == ["host memory.", "NCCL."]
        psutil.Process(groups["rollout"].infos[1].pid).kill()
        with pytest.raises(RecoverableError, match="rollout rank 1") as failure:
            rollouts.sample([SimpleNamespace()], 2, SamplingSeed(0, 1), 0)
    assert failure.value.role == "rollout"
