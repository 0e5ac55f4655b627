"""Ranks that torchrun has restarted never read what their predecessors left in its store."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import fusedcomm as fc
from fusedcomm.transport.launch.attempts import enter


def _attempt(store, world, late):
    def rank(number):
        time.sleep(0.05 * (number == late))
        own = enter(store, number, world, 30)
        assert not own.check([f"address/{number}"])
        own.set(f"address/{number}", "here")
        return own

    with ThreadPoolExecutor(world) as pool:
        for own in list(pool.map(rank, range(world))):
            assert own.check([f"address/{number}" for number in range(world)])


def test_each_attempt_starts_empty_whoever_is_late_and_in_any_world():
    store = dist.HashStore()
    for world, late in [(3, 0), (3, 0), (3, 2), (4, 0), (1, 0), (2, 0)]:
        _attempt(store, world, late)


def test_an_attempt_that_some_never_entered_is_passed_over():
    store = dist.HashStore()
    with pytest.raises(fc.DeadlineError, match="only 1 of 3 ranks"):
        enter(store, 0, 3, 0.01)
    with pytest.raises(fc.DeadlineError, match="not all 3 ranks"):
        enter(store, 1, 3, 0.01)
    _attempt(store, 3, late=0)
