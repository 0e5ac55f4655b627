"""A sharded optimizer's own `state_dict()` is saved by all ranks, or the job stops."""

import io
import warnings

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from tests.support import ranks
from tests.training.harness import Run, quick_plans


def _trained(rank, world, **options):
    run = Run(rank, world, {"shard": "optimizer", "timeout": 8, **options})
    warnings.filterwarnings("ignore", ".*only this rank's shards")
    with quick_plans():
        run.train(*run.build(), steps=range(2))
    return run, run.model, run.optimizer


def _in_turns(rank, world):
    """The second time, one group of replicas saves for both."""
    for options, savers in (({}, world), ({"shard_ranks": 2}, 2)):
        run, model, optimizer = _trained(rank, world, **options)
        for turn in range(savers):
            if turn == rank:
                torch.save({"optimizer": optimizer.state_dict()}, file := io.BytesIO())
            dist.barrier()
        run.train(model, optimizer, steps=[2])
        if rank == 0:
            assert optimizer.state_dict()["param_groups"][0]["lr"] == 0.01
        run.train(model, optimizer, steps=[3])
        if rank < savers:
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()))["optimizer"])
            assert all(each["step"] == 2 for each in optimizer.state.values())
        fc.release(model)


def test_ranks_may_save_in_turns_and_one_may_read_the_rate():
    ranks.run(4, _in_turns)


def _on_rank_0(rank, world):
    run, model, optimizer = _trained(rank, world)
    state = optimizer.state_dict()
    if rank == 0:
        torch.save({"optimizer": state}, io.BytesIO())
    with pytest.raises(fc.FusedCommError, match=r"rank 0 has saved .* step 2, and rank 1 did not"):
        run.train(model, optimizer)

    run, model, optimizer = _trained(rank, world, shard="parameters")
    if rank == 0:
        assert optimizer.state_dict()["state"]
    with pytest.raises(fc.FusedCommError, match=r"rank 0 has taken .* fc\.save_checkpoint"):
        run.train(model, optimizer)


def test_rank_0_alone_stops_the_job_in_its_next_step():
    ranks.run(2, _on_rank_0)


_LAST = """
import io, time
from unittest import mock
from fusedcomm.runtime import probe
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.Adam(model.parameters())
with mock.patch.object(probe, "measure", lambda *_: probe.Speed(1e-5, 1e6, 1e-5)):
    fc.parallelize(model, optimizer, "optimizer")
model(torch.ones(4)).sum().backward()
optimizer.step()
time.sleep(0.3 * (rank == {late}))
if rank < {savers}:
    torch.save(optimizer.state_dict(), io.BytesIO())
{end}
"""


def test_a_last_save_by_rank_0_alone_fails_its_process():
    cases = {
        "all": _LAST.format(savers=2, late=1, end=""),
        "before the other exits": _LAST.format(savers=1, late=1, end=""),
        "after the other exits": _LAST.format(savers=1, late=0, end=""),
        "released": _LAST.format(savers=1, late=0, end="fc.release(model)"),
    }
    results = ranks.run_scripts(2, cases)
    assert [status for status, _ in results.pop("all")] == [0, 0]
    for name, ((status, output), _) in results.items():
        assert status == 1 and "and rank 1 did not" in output, (name, output)
