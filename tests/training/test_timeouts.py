"""A `timeout` that is left out is the process group's."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fusedcomm as fc
from fusedcomm.training.api import training_state
from tests.support import ranks
from tests.training.harness import quick_plans


def _timeouts(rank, world):
    long, short = (dist.new_group(timeout=timedelta(seconds=each)) for each in (7200, 60))
    with quick_plans():
        for group, given, expected in (long, None, 7200), (long, 90, 90), (short, None, 60):
            model, _ = fc.parallelize(nn.Linear(2, 2), None, group=group, timeout=given)
            assert training_state(model).session.timeout == expected
    with fc.Scheduler(long) as s:
        assert s._session.timeout == 7200

    short.set_timeout(timedelta(seconds=2))
    dist.barrier()
    with fc.Scheduler(short) as s:
        if rank:
            while s._session.failure is None:
                time.sleep(0.05)
        with pytest.raises(fc.DeadlineError, match="2 s"):
            s.all_reduce(torch.ones(1)).wait()


def test_waits_take_as_long_as_the_group_allows():
    ranks.run(2, _timeouts)
