"""Channels and their links, between threads. `tests/jobs/test_channels.py` has them between processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from cluster import transfer
from cluster.channels import possible_transports
from cluster.rendezvous import Rendezvous
from cluster.transfer import Channel, HostLink, IpcLink, open_link
from cluster.worker import WorkerInfo
from rloom.errors import RunError

TIMEOUT = timedelta(seconds=30)
KINDS = [
    ((3, 5), torch.float32),
    ((), torch.bfloat16),
    ((0,), torch.float32),
    ((4, 4), torch.bfloat16),
    ((7,), torch.float32),
]


@pytest.fixture(autouse=True)
def _small_ipc_buffer(monkeypatch):
    monkeypatch.setattr(transfer, "IPC_BYTES", 50)
    yield
    transfer._exported_buffer.cache_clear()


@pytest.mark.parametrize("bucket_bytes", [1, 4, 13, 122, 1000])
def test_tensors_arrive_whole_through_buckets_of_any_size_by_two_transports_at_once(alone, monkeypatch, bucket_bytes):
    sent = [torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype) for shape, dtype in KINDS]
    sizes, broadcast = [], Channel._broadcast
    monkeypatch.setattr(
        Channel, "_broadcast", lambda self, bucket: sizes.append(len(bucket)) or broadcast(self, bucket)
    )
    members = {HostLink: [0, 1, 3], IpcLink: [0, 2]}
    stores = {kind: dist.HashStore() for kind in members}

    def member(rank):
        links = {
            kind.__name__: kind(stores[kind], ranks.index(rank), len(ranks), alone.device, TIMEOUT)
            for kind, ranks in members.items()
            if rank in ranks
        }
        channel, own = Channel(links), sent if rank == 0 else [torch.zeros_like(tensor) for tensor in sent]
        for _ in range(2):
            if rank:
                arrived = [tensor.clone() for tensor in channel.receive(iter(own), 122, bucket_bytes)]
                assert all(map(torch.equal, arrived, sent))
            else:
                channel.send(iter(own), 122, bucket_bytes)
        return channel, own, channel.checksum

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(member, range(4)))
    for _, own, checksum in results:
        assert all(map(torch.equal, own, sent))
        assert checksum == results[0][2] != 0
    assert max(sizes) == min(122, bucket_bytes)


class Tape:
    """A link that records what is sent, and once it has `buckets` to play, hands those out."""

    device = torch.device("cpu")

    def __init__(self, buckets=None):
        self.buckets, self.recorded, self.closed = buckets, [], False

    def broadcast(self, buffer):
        self.recorded.append(buffer.clone() if self.buckets is None else buffer.copy_(self.buckets.pop(0)))

    def close(self):
        self.closed = True


def flip_a_bit(buckets, bucket=1, at=70_001):
    buckets[bucket][at] ^= 1


def leave_a_page_stale(buckets):
    buckets[1][4097:4197] = buckets[0][4097:4197]


@pytest.mark.parametrize("damage", [flip_a_bit, partial(flip_a_bit, bucket=-1, at=-1), leave_a_page_stale])
def test_the_checksum_notices_damage_of_any_extent(damage):
    weights, tape = torch.randn(300_001, generator=torch.Generator().manual_seed(0)), Tape()
    sender = Channel({"tape": tape})
    sender.send([weights], weights.nbytes, 2**18)

    def checksum_of(buckets):
        receiver = Channel({"tape": Tape(list(buckets))})
        list(receiver.receive([torch.empty_like(weights)], weights.nbytes, 2**18))
        return receiver.checksum

    assert checksum_of(tape.recorded) == sender.checksum
    damage(tape.recorded)
    assert checksum_of(tape.recorded) != sender.checksum


@pytest.mark.parametrize(("announced", "complaint"), [(36, "more bytes"), (44, "4 bytes fewer")])
def test_tensors_of_another_size_than_was_announced_are_an_error_and_no_hang(announced, complaint):
    with pytest.raises(RunError, match=complaint):
        Channel({"tape": Tape()}).send([torch.ones(10)], announced)
    with pytest.raises(RunError, match=complaint):
        list(Channel({"tape": Tape([torch.zeros(announced)])}).receive([torch.ones(10)], announced))


def test_a_link_that_delivers_nothing_or_never_answers_fails_its_trial_and_is_closed():
    silent, stuck, released = Tape(), Tape(), threading.Event()
    with pytest.raises(RunError, match="Other bytes"):
        open_link(lambda: silent, sends=False)
    stuck.broadcast = lambda buffer: released.wait()
    with pytest.raises(RunError, match="did not end within"):
        open_link(lambda: stuck, sends=True, seconds=0.5)
    released.set()
    assert silent.closed and stuck.closed


def test_each_receiver_gets_the_fastest_transport_that_its_place_allows():
    places = [("a", "cuda:0"), ("a", "cuda:1"), ("b", "cuda:0"), ("b", "cuda:1"), ("b", "cuda:1"), ("a", "cpu")]
    receivers = [WorkerInfo("rollout", rank, node, 1, device) for rank, (node, device) in enumerate(places)]
    assert possible_transports(receivers[0], receivers) == ["CUDA IPC", "NCCL", "NCCL", *["host memory"] * 3]
    assert set(possible_transports(receivers[-1], receivers)) == {"host memory"}


def test_a_store_waits_as_long_as_a_collective(tmp_path):
    store = Rendezvous("127.0.0.1", file=str(tmp_path / "store")).store(1, None, timedelta(hours=1))
    assert store.timeout == timedelta(hours=1)
