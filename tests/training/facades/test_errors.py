"""What does not fit a mesh is refused by name, and a rank that dies is named on all of it."""

import os
import signal
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard

import fusedcomm as fc
from fusedcomm.training.api import training_state
from tests.support import ranks
from tests.training.facades import meshes
from tests.training.facades.meshes import alone, build, clipping, prepared, square
from tests.training.harness import quick_plans


def _refusals(rank, world):
    mesh = square()
    model = build().distribute(mesh["tp"])

    def refused(match, model=model, kind=torch.optim.SGD, **options):
        before = [(each, type(each)) for each in model.parameters()]
        optimizer = kind(model.parameters())
        with pytest.raises(fc.InputError, match=match):
            fc.parallelize(model, optimizer, **{"mesh": mesh["dp"], "timeout": 60} | options)
        for (old, was), held in zip(before, optimizer.param_groups[0]["params"]):
            assert held is old and type(old) is was

    refused("'up.weight' is a DTensor: expected mesh=", mesh=None)
    refused("expected a DeviceMesh, got str", mesh="dp")
    refused("got both", group=mesh["dp"].get_group())
    refused("one dimension, or two", mesh=init_device_mesh("cpu", (1, 2, 2)))
    refused("does not fit parameter 'up.weight', which is split over ranks", mesh=mesh["tp"])
    refused("does not fit parameter 'up.weight'", mesh=mesh)
    refused("shard_ranks: expected a mesh of", shard="optimizer", shard_ranks=2)
    refused("'up.weight': a DTensor cannot be placed as", shard={"up": "local"})
    refused("Adafactor cannot step a DTensor", kind=torch.optim.Adafactor)
    refused("wire_dtype", wire_dtype=torch.bool)

    def with_extra(tensor):
        other = build().distribute(mesh["tp"])
        other.extra = nn.Parameter(tensor)
        return other

    partial = DTensor.from_local(torch.ones(2), mesh["tp"], [Partial()])
    refused("'extra': expected Shard or Replicate as placements, got P", with_extra(partial))
    uneven = DTensor.from_local(
        torch.ones(1 + rank % 2 * 2), mesh["tp"], [Shard(0)], shape=(4,), stride=(1,)
    )
    refused(r"'extra': expected a local shape of \(2,\)", with_extra(uneven))
    refused(
        "'extra' differs between ranks that have the same batch",
        with_extra(torch.ones(2) * (rank % 2)),
    )
    refused("is under fully_shard", fully_shard(build(), mesh=mesh["dp"]))

    meshes.check(clipping, model, mesh["dp"], alone(clipping, build()))  # Nothing was lost.
    with quick_plans():
        prepared(model, mesh["dp"])
    with pytest.raises(fc.InputError, match=r"fc\.join: 'up.weight' is split"), fc.join(model):
        pass


def test_refusals_name_the_cause_and_leave_the_model_as_it_was():
    ranks.run(4, _refusals)


def _drifts(rank, world):
    mesh = square()
    with quick_plans(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, optimizer, loss = prepared(build().distribute(mesh["tp"]), mesh["dp"])
        with torch.no_grad():
            model.up.weight.to_local().add_(rank == 3)
        clipping(model, optimizer, loss, range(18))
        fc.synchronize(model)
    (said,) = (str(each.message) for each in caught if "fusedcomm" in str(each.message))
    assert "'up.weight' differs between the ranks" in said


def test_every_rank_hears_of_replicas_that_drift():
    ranks.run(4, _drifts)


def _dies(rank, world):
    mesh = square()
    with quick_plans():
        model, optimizer, loss = prepared(build().distribute(mesh["tp"]), mesh["dp"])
        clipping(model, optimizer, loss)
    fc.barrier()
    if rank == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):  # Ours, or gloo's from a collective of torch's.
        clipping(model, optimizer, loss)
    session = training_state(model).session
    with session.changed:
        assert session.changed.wait_for(lambda: session.failure, 60)
    return str(session.failure)


def test_a_rank_that_dies_is_named_on_the_whole_mesh():
    for said in ranks.run(4, _dies, lost=[3])[:3]:
        assert said.startswith("rank 3 has died")
