"""`overlap_forward` permits overlap, and the ranks drop it together where it loses."""

import functools
import time
from unittest import mock

import torch

import fusedcomm as fc
from fusedcomm.training.api import training_state
from fusedcomm.training.autotune import tuner
from fusedcomm.training.autotune.stopwatch import Pace, Stopwatch
from tests.support import ranks
from tests.training.harness import MODES, Net, assert_same, outcome

FIND_RIVAL = tuner.Tuner._find_rival


def loop(run, paces=(), overlapped=None, plans=None, clip=False):
    """Rank 0's stopwatch gives these paces in turn, and the other ranks' the opposite."""
    given, lap = iter(paces if run.rank == 0 else paces[::-1]), Stopwatch.lap
    with (
        mock.patch.object(tuner.Tuner, "_find_rival", FIND_RIVAL),
        mock.patch.object(Stopwatch, "lap", lambda *a: lap(*a) and Pace(*[next(given)] * 2)),
    ):
        net, optimizer = run.build(Net)
        for step in range(17):
            net(run.batch(step)).square().mean().backward()
            if clip:
                run.see(torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.1))
            optimizer.step(), optimizer.zero_grad()
            if overlapped is not None:
                overlapped.append(training_state(net).deferred.defers)
        if plans is not None:
            plans.append(fc.plan_of(net))


def _contests(rank, world):
    everything = [True] * 14
    for clip, mode in (
        (False, "replicated, overlap"),
        (True, "replicated, overlap"),
        (True, "optimizer, overlap"),
    ):
        expected, plans = outcome(functools.partial(loop, clip=clip), rank, world, None)[0], []

        def run(paces, options=MODES[mode], clip=clip, expected=expected, plans=plans):
            own = functools.partial(
                loop, paces=paces, overlapped=(seen := []), plans=plans, clip=clip
            )
            actual, said = outcome(own, rank, world, options)
            assert_same(actual, expected)
            assert not said
            return seen[3:]

        assert run([2.0, 1.0, 1.9]) == [True] * 4 + [False] * 4 + [True] * 4 + [False] * 2
        assert run([2.0, 1.0, 1.0]) == [True] * 4 + [False] * 4 + [True] * 6
        assert run([2.0, 1.99]) == [True] * 4 + [False] * 4 + [True] * 6
        assert run([1e-9]) == everything  # Nothing could beat that.
        assert run([], MODES[mode] | {"plan": plans[-1]})[-1]  # Without a lap.
    torch.use_deterministic_algorithms(True)
    assert run([]) == everything


def test_the_ranks_follow_rank_0s_clock():
    ranks.run(2, _contests)


def test_the_stopwatch_leaves_out_the_first_step():
    stopwatch = Stopwatch(torch.device("cpu"))
    with mock.patch.object(time, "perf_counter", side_effect=[50, 53, 54, 56]):
        assert [stopwatch.lap(1) for _ in range(4)] == [None, None, None, Pace(1, 2)]
