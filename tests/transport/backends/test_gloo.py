import pytest
import torch
import torch.distributed as dist

from fusedcomm.transport.backends.gloo import GlooBackend
from fusedcomm.transport.collective import Collective
from tests.support import ranks
from tests.support.data import reduced, values


class Counting:
    """A group that has only sends and receives, and counts what it sends."""

    def __init__(self, group):
        self.rank, self.size, self.recv = group.rank, group.size, group.recv
        self.group, self.sent = group, 0

    def send(self, tensors, peer, tag):
        self.sent += tensors[0].nbytes
        return self.group.send(tensors, peer, tag)


def _least_bytes(rank, world):
    group = Counting(dist.group.WORLD)
    wire = GlooBackend(group)
    rows, shard = values(0, rank, (world, 100)), torch.empty(100)
    total = reduced([values(0, r, (world, 100)) for r in range(world)], "sum")
    wire.start(Collective("reduce_scatter", shard, rows))()
    assert group.sent == (world - 1) * 400
    wire.start(Collective("all_gather", shard, rows))()
    assert group.sent == 2 * (world - 1) * 400
    assert torch.equal(rows, total)


@pytest.mark.parametrize("world", [2, 3, 4])
def test_sharded_collectives_move_only_the_bytes_they_must(world):
    ranks.run(world, _least_bytes)


def _by_way_of_the_host(rank, world):
    wire = GlooBackend(dist.group.WORLD)
    rows, shard = values(0, rank, (world, 5)), torch.empty(5)
    for collective in (
        Collective("reduce_scatter", shard, rows),
        Collective("all_gather", shard, rows),
        Collective("all_reduce", rows.view(-1)),
    ):
        list(wire._staged(collective))
    assert torch.equal(
        rows, world * reduced([values(0, r, (world, 5)) for r in range(world)], "sum")
    )


def test_the_path_for_gpu_tensors():
    ranks.run(2, _by_way_of_the_host)
