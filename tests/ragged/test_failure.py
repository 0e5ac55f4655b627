"""When one rank's input is bad, or a rank is lost, every rank raises with the cause."""

import time
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from fusedcomm.transport.backends import claims, uneven
from tests.support import ranks
from tests.support.streams import maybe_simulated, simulated

ROWS = torch.ones(2, 3)


def _broken():
    yield ROWS
    raise KeyError("no such batch")


def _bad_input(rank, world, simulate):
    ragged, odd, good = fc.ragged, rank == 1, [ROWS] * world
    refused = [
        (ragged.all_to_all, good, good[1:], f"one tensor per rank, {world} in all"),
        (ragged.all_to_all, good, ROWS, "a list of one tensor per rank, got Tensor"),
        (ragged.all_to_all, good, [*good[1:], ROWS.long()], "torch.int64"),
        (ragged.all_to_all, good, [*good[1:], ROWS.t()], r"got \(shape \(\*, 2\)"),
        (ragged.all_to_all, good, [3, *good[1:]], "tensor 0: expected a tensor, got int"),
        (lambda e: ragged.all_to_all(good, empty=e), "keep", "skip", "empty: expected"),
        (ragged.all_gather, ROWS, None, "expected a tensor, got None"),
        (ragged.all_gather, ROWS, torch.ones(2, device="meta"), "meta device"),
        (ragged.gather, ROWS, np.ones(3), "got ndarray"),
        (lambda t: ragged.broadcast(t, src=1), None, None, "got None"),
        (lambda t: ragged.scatter(t, src=1), None, torch.tensor(1), "0-d"),
        (lambda src: ragged.scatter(ROWS, src), 0, world, "src: expected one of"),
        (lambda d: ragged.scatter(ROWS, device=d), None, "gpu", "device: cannot use 'gpu'"),
        (ragged.offsets, [1], [-1], "count 0: expected 0 to"),
        (ragged.gather_object, 1, {"a": [ROWS]}, r"obj\['a'\]\[0\].*got Tensor"),
        (ragged.gather_object, 1, {"é" * 3000: {1}}, "got set"),
    ]
    differing = [
        (ragged.all_to_all, good, [ROWS.half()] * world, r"float16, cpu\) on rank 1"),
        (ragged.all_gather, ROWS, torch.ones(0, 4), r"\(\*, 4\).* on rank 1"),
        (ragged.all_gather, torch.ones(1), torch.tensor(1.0), r"shape \(\).* on rank 1"),
        (ragged.gather, [ROWS, ROWS], [ROWS, ROWS.long()], "tensor 1 is .*int64"),
        (ragged.gather, [ROWS], [ROWS, ROWS], "a list of 2 on rank 1"),
        (ragged.gather, {"x": ROWS}, {"y": ROWS}, r"a dict of \['y'\] on rank 1"),
        (lambda src: ragged.broadcast(ROWS, src), 0, 1, r"broadcast\(src=1\) on rank 1"),
        (lambda f: f(), lambda: ragged.gather(ROWS), fc.barrier, "fc.barrier on rank 1"),
        (ragged.offsets, [1], [1, 2], "number of counts is .*2 on rank 1"),
    ]
    with maybe_simulated(simulate):
        for function, usual, bad, message in refused:
            kind, prefix = (fc.InputError, "") if odd else (fc.MismatchError, "rank 1 was given.*")
            with pytest.raises(kind, match=prefix + message):
                function(bad if odd else usual)
        for function, usual, bad, message in differing:
            with pytest.raises(fc.MismatchError, match=message):
                function(bad if odd else usual)
        with pytest.raises(KeyError if odd else fc.MismatchError, match="no such batch"):
            ragged.gather(_broken() if odd else good)
        # Nothing is left on the wire, so the group still works.
        assert [each.item() for each in ragged.all_gather(torch.tensor(rank))] == [*range(world)]


@pytest.mark.parametrize(("world", "simulate"), [(2, False), (3, False), (3, True)])
def test_bad_input_raises_on_every_rank(world, simulate):
    ranks.run(world, _bad_input, simulate)


class Busy:
    def outstanding(self, device):
        return "'layer3'"


def _beside_a_scheduler(rank, world):
    busy = Busy()
    with simulated() as gpu:
        if rank == 1:
            claims.claim(busy)
            with pytest.raises(fc.FusedCommError, match="'layer3' outstanding"):
                fc.barrier()  # With NCCL alone, even a note would be a launch.
        with mock.patch.object(uneven, "_has_gloo", lambda peers: True):
            fc.barrier()
            for function in (fc.ragged.all_gather, fc.ragged.broadcast, fc.ragged.gather):
                with pytest.raises(fc.FusedCommError, match=r"on rank 1 .*'layer3' outstanding"):
                    function(ROWS)
    assert not gpu.launches


def test_nothing_is_launched_beside_a_scheduler():
    ranks.run(2, _beside_a_scheduler)


def _dead_peer(rank, world, victim):
    fc.barrier()
    if rank == victim:
        ranks.die()
    began = time.monotonic()
    with pytest.raises(fc.FusedCommError, match=f"waiting for rank {victim}"):
        fc.ragged.all_gather(ROWS)
    assert time.monotonic() - began < 30  # Long before the group's timeout.


@pytest.mark.parametrize(("world", "victim"), [(2, 1), (3, 0), (4, 2)])
def test_a_dead_rank_is_named_on_every_other(world, victim):
    ranks.run(world, _dead_peer, victim, lost=[victim])


def _absent_peer(rank, world):
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=2))
    if rank != 2:
        with pytest.raises(fc.FusedCommError, match=f"waiting for rank {0 if rank else 2}") as info:
            time.sleep(0.3 * rank)  # The relay's time runs out first.
            fc.barrier(group=group)
        assert rank or isinstance(info.value, fc.DeadlineError)
    dist.barrier()


def test_a_rank_that_skips_a_call_runs_into_the_timeout():
    ranks.run(3, _absent_peer)
