"""The rank at fault is named, and a slow one found, where the host does not wait for NCCL."""

import pytest
import torch

import fusedcomm as fc
from tests.support import ranks
from tests.training.test_blame import _await_files, check, error_of, prepare
from tests.training.test_report import with_a_slow_rank

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"),
]
BOTH = "cpu:gloo,cuda:nccl"


def _device(rank):
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)


def _stall(rank, world, use, folder):
    step = prepare(rank, world, use, _device(rank), timeout=4)
    if rank == 0:
        return _await_files(folder, 1)
    said = error_of(step)
    (folder / "done").touch()
    return said


@pytest.mark.parametrize("use", ["optimizer", pytest.param("scheduler", marks=pytest.mark.full)])
def test_a_rank_that_sleeps_is_named(use, tmp_path):
    check(ranks.run(2, _stall, use, tmp_path, backend=BOTH), use, 0, "has stalled")


def _nccl_alone(rank, world):
    rows = torch.ones(2, device=_device(rank))
    fc.ragged.all_gather(rows)
    torch.cuda.synchronize()
    if rank == 0:
        ranks.exit_over(KeyError("no such batch"))
    return error_of(lambda: fc.ragged.all_gather(rows))


def test_ragged_names_a_rank_that_raises_in_a_group_without_gloo():
    said = ranks.run(2, _nccl_alone, backend="nccl", lost=[0])
    check(said, "ragged", 0, "raised KeyError: 'no such batch'")


def _report(rank, world):
    return with_a_slow_rank(rank, world, "replicated", _device(rank), steps=9)


def test_the_report_times_some_steps_by_events():
    first, second = ranks.run(2, _report, backend=BOTH)
    assert first == second and 1 <= first.steps <= 2
    assert all(each.compute_seconds > 0 for each in first.ranks)
