from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from cluster.rendezvous import Rendezvous
from cluster.transfer import Channel

SHAPES = [(3, 5), (1,), (0,), (4, 4), (7,)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("elements_per_bucket", [1, 4, 13, 39, 1000])
def test_tensors_arrive_whole_through_buckets_of_any_size(alone, monkeypatch, dtype, elements_per_bucket):
    sent = [torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype) for shape in SHAPES]
    store, sizes, broadcast = dist.HashStore(), [], Channel._broadcast
    monkeypatch.setattr(
        Channel, "_broadcast", lambda self, bucket: sizes.append(len(bucket)) or broadcast(self, bucket)
    )

    def member(rank):
        channel = Channel(store, rank, 3, alone.device, timedelta(seconds=30))
        own = sent if rank == 0 else [torch.zeros_like(tensor) for tensor in sent]
        channel.greet()
        for _ in range(2):
            checksum = (channel.receive if rank else channel.send)(
                iter(own), 39, dtype, elements_per_bucket * dtype.itemsize
            )
        return channel, own, checksum

    with ThreadPoolExecutor(3) as pool:
        members = list(pool.map(member, range(3)))
    for _, own, checksum in members:
        assert all(map(torch.equal, own, sent))
        assert checksum == members[0][2] != 0
    assert max(sizes) == min(39, elements_per_bucket)


def test_a_store_waits_as_long_as_a_collective(tmp_path):
    store = Rendezvous("127.0.0.1", file=str(tmp_path / "store")).store(1, None, timedelta(hours=1))
    assert store.timeout == timedelta(hours=1)
