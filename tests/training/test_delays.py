"""Loops give DDP's result when every hand-off is delayed. The stand-in does this for all loops."""

import pytest
import torch

from fusedcomm.transport import streams
from tests.support import ranks
from tests.support.delays import PLACES, delayed, pause
from tests.support.streams import simulated
from tests.training.harness import compare
from tests.training.loops import LOOPS

CPU = torch.device("cpu")
CHOSEN = ["fused_adamw", "our_clipping", "unused_on_one_rank"]


def _compare(rank, world, name, simulate, seed):
    with delayed(seed * world + rank) as made:
        compare(rank, world, LOOPS[name], simulate, seed)
    return set(made)


@pytest.mark.parametrize("simulate", [False, True], ids=["cpu", "streams"])
@pytest.mark.parametrize("name", CHOSEN)
def test_same_result_as_ddp(name, simulate):
    seed = 2 * CHOSEN.index(name) + simulate
    assert set.union(*ranks.run(2, _compare, name, simulate, seed)) == set(PLACES)


def test_a_seed_gives_the_same_delays_again():
    def delays(seed):
        with delayed(seed, longest=0) as made:
            for _ in range(100):
                streams.wait(CPU, [streams.record(CPU)])
        return made

    assert delays(1) == delays(1) != delays(2)


def test_a_pause_holds_up_one_simulated_stream_and_not_the_host():
    with simulated(delay=0) as gpu:
        side = gpu.Stream()
        pause(CPU, 3600, side)
        assert streams.record(CPU).query()
        assert not streams.record(CPU, side).query()
