import itertools
import logging
import math
from unittest import mock

import pytest
import torch

import fusedcomm as fc
from fusedcomm.scheduler.settings import Settings, Sizes
from fusedcomm.scheduler.tuner import Tuner, starting_sizes
from tests.support import ranks

MIB = 1 << 20


def tune(settings, seconds, names=("a", "b")):
    """Feed the tuner steps that take `seconds(sizes)`. Returns it, and the steps it took."""
    tuner, now, numbers = Tuner(settings, Sizes(MIB, 3 * MIB, MIB)), 0.0, itertools.count()
    for step in range(300):
        for position, name in enumerate(names):
            changed = tuner.observe(name.format(next(numbers)), position == 0, now)
            assert not (changed and position)  # Sizes change only as a step begins.
            tuner.count(1000)
        if tuner.settled:
            return tuner, step
        now += seconds(tuner.sizes)
    raise AssertionError("tuning did not end")


@pytest.mark.parametrize("names", [("a", "b"), ("#{}", "#{}"), ("step {}", "step {}")])
@pytest.mark.parametrize("best", [MIB // 4, MIB, 8 * MIB])
def test_it_finds_the_best_partition_and_leaves_fixed_sizes(best, names):
    tuner, _ = tune(Settings.read("auto"), lambda s: 1 + math.log2(s[0] / best) ** 2, names)
    assert tuner.sizes == (best, 3 * MIB, MIB)


def test_it_ends_even_if_larger_is_always_better():
    _, steps = tune(Settings.read("auto", "auto", "auto"), lambda sizes: 1e20 / math.prod(sizes))
    assert steps <= 48


def test_the_start_follows_latency_times_bandwidth():
    assert starting_sizes(1e-3, 125e6).partition_bytes == MIB
    assert starting_sizes(1e-4, 40e9).partition_bytes == 32 * MIB


def _train(rank, world):
    logger = logging.getLogger("fusedcomm")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler := mock.Mock(level=logging.INFO))
    tensor, steps = torch.zeros(MIB), []
    start = mock.patch("fusedcomm.scheduler.agreed.starting_sizes", lambda *_: Sizes(*[MIB] * 3))
    with start, fc.Scheduler(partition_bytes="auto", credit_bytes="64MiB", timeout=60) as s:
        while s.tuning:
            before = s.counters()["collectives"]
            s.all_reduce(tensor.fill_(1), name="gradient").wait()
            assert tensor[-1] == 2
            steps.append((s.sizes["partition_bytes"], s.counters()["collectives"] - before))
    assert "has settled on partition_bytes=" in handler.handle.call_args[0][0].getMessage()
    return steps


def test_all_ranks_switch_at_the_same_step_and_the_size_takes_effect():
    first, second = ranks.run(2, _train)
    assert first == second
    assert len({size for size, _ in first}) > 1
    assert all(count == math.ceil(4 * MIB / size) for size, count in first)
