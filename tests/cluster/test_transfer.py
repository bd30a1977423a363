from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from cluster.rendezvous import Rendezvous
from cluster.transfer import Channel

KINDS = [
    ((3, 5), torch.float32),
    ((), torch.bfloat16),
    ((0,), torch.float32),
    ((4, 4), torch.bfloat16),
    ((7,), torch.float32),
]


@pytest.mark.parametrize("bucket_bytes", [1, 4, 13, 122, 1000])
def test_tensors_arrive_whole_through_buckets_of_any_size(alone, monkeypatch, bucket_bytes):
    sent = [torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype) for shape, dtype in KINDS]
    store, sizes, broadcast = dist.HashStore(), [], Channel._broadcast
    monkeypatch.setattr(
        Channel, "_broadcast", lambda self, bucket: sizes.append(len(bucket)) or broadcast(self, bucket)
    )

    def member(rank):
        channel = Channel(store, rank, 3, alone.device, timedelta(seconds=30))
        own = sent if rank == 0 else [torch.zeros_like(tensor) for tensor in sent]
        channel.greet()
        for _ in range(2):
            if rank:
                arrived = [tensor.clone() for tensor in channel.receive(iter(own), 122, bucket_bytes)]
                assert all(map(torch.equal, arrived, sent))
            else:
                channel.send(iter(own), 122, bucket_bytes)
        return channel, own, channel.checksum

    with ThreadPoolExecutor(3) as pool:
        members = list(pool.map(member, range(3)))
    for _, own, checksum in members:
        assert all(map(torch.equal, own, sent))
        assert checksum == members[0][2] != 0
    assert max(sizes) == min(122, bucket_bytes)


def test_a_store_waits_as_long_as_a_collective(tmp_path):
    store = Rendezvous("127.0.0.1", file=str(tmp_path / "store")).store(1, None, timedelta(hours=1))
    assert store.timeout == timedelta(hours=1)
