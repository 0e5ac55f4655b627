"""What a rank reads and opens grows with the logarithm of the number of ranks, and no faster."""

import os
import re
import statistics
import sys

import pytest
import torch

import fusedcomm as fc
from fusedcomm.transport.backends.gloo import GlooBackend
from fusedcomm.transport.backends.gloo_groups import _polite_threads
from fusedcomm.transport.collective import Collective
from fusedcomm.transport.peers import Peers, neighbours
from tests.support import ranks, scale


@pytest.mark.skipif(sys.platform != "linux", reason="it counts through /proc")
def test_on_real_processes():
    (less, few), (stored, many) = scale.on_processes(8), scale.on_processes(16)
    # Rank 0 is left out: torch's store has it poll for as long as the others take to start.
    *others, most = sorted(stored[1:])
    assert max(others) < 10_000 and most < 40_000 and max(stored) > 15_000  # One stores the terms.
    assert statistics.median(stored) < 1.5 * statistics.median(less)
    # A rank has seven neighbours in both. A lazy gloo group takes one descriptor more.
    assert max(many[1:]) <= max(few[1:]) + 2
    assert many[0] <= few[0] + 2 + 2 * 8  # The store's connection, and ours.


def _on_threads(rank, world):
    return scale.on_threads(32), scale.on_threads(1024)


def test_1024_ranks_in_one_process():
    [((few, _), (stored, lines))] = ranks.run(1, _on_threads, backend=None)
    assert statistics.median(stored) < 3 * statistics.median(few)
    assert sorted(stored)[-2] < 10_000 < max(stored) < 40_000
    assert lines == [21 + 1023] + [21 + 1] * 1023  # The roll call's lines, and the session's.


def _integers(rank, *shape):
    return torch.randint(-9, 9, shape, generator=torch.Generator().manual_seed(rank)).float()


def _collectives(rank, world):
    wire, everyone = GlooBackend(Peers.of(None).group), range(world)
    for columns in 0, 1, 300:
        inputs = torch.stack([_integers(each, world, columns) for each in everyone])
        rows, shard = inputs[rank].clone(), torch.empty(columns)
        wire.start(Collective("reduce_scatter", shard, rows))()
        assert shard.equal(inputs.sum(0)[rank]) and rows.equal(inputs[rank])
        wire.start(Collective("all_gather", shard, rows))()
        assert rows.equal(inputs.sum(0))
    inputs = torch.stack([_integers(each, world - 3) for each in everyone])
    for kind, op, root, mark, expected in [
        ("all_reduce", "sum", 0, 0, inputs.sum(0)),
        ("all_reduce", "max", 0, 0, inputs.amax(0)),
        *(("push_pull", "min", root, 0, inputs.amin(0)) for root in (0, 7)),
        *(("broadcast", "sum", root, mark, inputs[root]) for root in (0, 9) for mark in (0, 1)),
    ]:
        wire.start(Collective(kind, local := inputs[rank].clone(), None, op, root, mark))()
        assert local.equal(expected), kind
    assert [each.tolist() for each in fc.ragged.all_gather(torch.full([rank % 3], rank))] == [
        [each] * (each % 3) for each in everyone
    ]


def _past_the_mesh(rank, world, port):
    os.environ.update(ranks.launch_variables(rank, world, port))
    with _polite_threads():
        fc.init(backend="gloo", timeout=60)
    opened = scale.descriptors()
    _collectives(rank, world)
    assert scale.descriptors() == opened
    # These have data for every rank, and connect to the rest.
    got = fc.ragged.all_to_all([torch.full([5000], 100 * rank + peer) for peer in range(world)])
    assert [each.unique().item() for each in got] == [100 * peer + rank for peer in range(world)]
    with pytest.raises(fc.FusedCommError, match="count 0: expected 0 to"):
        fc.ragged.offsets([-1 if rank == 4 else 1])
    assert scale.descriptors() == opened + world - 1 - len(neighbours(rank, world))
    with fc.Scheduler(timeout=60) as s:
        sent, received = torch.arange(world) + 100 * rank, torch.empty(world, dtype=torch.int64)
        exchange = Collective("all_to_all", sent, received, splits=([1] * world,) * 2)
        s._session.engine.backend(sent.device).start(exchange)()
        assert received.equal(100 * torch.arange(world) + rank)
    fc.barrier()
    if rank == 5:
        ranks.die()
    with pytest.raises(fc.FusedCommError) as caught:
        fc.barrier()
    assert re.match(r"rank 5 has died \[host .*fc\.barrier\]", str(caught.value)), caught.value


@pytest.mark.skipif(sys.platform != "linux", reason="it counts through /proc")
def test_collectives_relay_through_neighbours():
    ranks.run(11, _past_the_mesh, ranks.free_port(), lost=[5], backend=None)


def _all_differ(rank, world):
    with pytest.raises(fc.MismatchError, match=r"is 100 on rank 0; 101 on rank 1.*107 on rank 7$"):
        fc.Scheduler(credit_bytes=100 + rank)


def test_where_all_differ_only_a_few_are_compared():
    ranks.run(9, _all_differ)
