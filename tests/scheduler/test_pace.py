import pytest
import torch

import fusedcomm as fc
from fusedcomm.scheduler import pace
from fusedcomm.scheduler.settings import default_sizes
from tests.support.ranks import run

MIB = 1 << 20


def carry(own, bytes_per_second, now=0.0, pause=0.0):
    for _ in range(200):
        own.note(now := now + pause, 0, 0)
        own.note(now := now + MIB / bytes_per_second, 4 * MIB, MIB)
    return now


@pytest.mark.parametrize("pause", [0, 1])
@pytest.mark.parametrize(("rate", "factor"), [(125e6, 1), (450e6, 2), (50e9, 4)])
def test_the_sizes_follow_the_link_and_not_the_programs_pauses(rate, factor, pause):
    now = carry(own := pace.Pace(), rate, pause=pause)
    assert own.sizes.partition_bytes == factor * MIB
    carry(own, 125e6, now)
    assert own.sizes == default_sizes("cpu")


def _grows(rank, world):
    pace._PARTITION_SECONDS = 100  # So that any link is fast.
    values = torch.arange(5_000_000) % 251
    for given, expected in (({}, 4 * MIB), ({"partition_bytes": MIB}, MIB)):
        with fc.Scheduler(**given) as scheduler:
            for _ in range(4):
                scheduler.all_reduce(tensor := values.float() + rank, name="x").wait()
                assert torch.equal(tensor, 2.0 * values + 1)
            assert scheduler.sizes["partition_bytes"] == expected


def test_every_rank_takes_the_new_sizes_unless_the_user_gave_some():
    run(2, _grows)
