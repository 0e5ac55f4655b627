"""A mesh of four devices: its weights, and the order of our collectives with torch's own."""

import functools
import os
from unittest import mock

import pytest
import standin
import torch

import fusedcomm as fc
from fusedcomm.transport.routes import StagedBackend
from tests.standin.checks.test_subgroups import join, unordered_in
from tests.support import ranks
from tests.training.facades import meshes
from tests.training.facades.meshes import Mixture, alone, build, check, clipping, square
from tests.training.harness import assert_same, quick_plans

OVERLAP, SHARDS = {"overlap_forward": True}, {"shard": "parameters"}


def _ordered(rank, world, folder):
    device = join(rank, world, folder)
    mesh, expected = square(device), alone(clipping, build())

    def train(**options):
        model = build(device=device).distribute(mesh["tp"], sequence=True)
        check(clipping, model, mesh["dp"], expected, seed=1, **options)

    for options in OVERLAP, SHARDS:
        assert not unordered_in(functools.partial(train, **options))
    with mock.patch.object(StagedBackend, "_fence"):
        assert unordered_in(functools.partial(train, **SHARDS))
    assert standin.contexts() == [device.index]


def test_our_collectives_never_run_beside_those_of_tensor_parallelism(tmp_path):
    ranks.run(4, _ordered, tmp_path, backend=None)


def _launches(rank, world, folder):
    """Left to order them itself, NCCL needs the same sequence of launches on every rank."""
    os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"
    device = join(rank, world, folder)
    mesh, launches, start = square(device), [], StagedBackend.start
    model = build(Mixture, device).distribute(mesh["tp"])
    with quick_plans(seed=2):
        model, optimizer, loss = meshes.prepared(model, mesh["dp"], shard="optimizer", **OVERLAP)
        noting = lambda *args: launches.append(standin.counters()["nccl"]) or start(*args)  # noqa: E731
        with mock.patch.object(StagedBackend, "start", noting):
            before, seen = standin.counters()["nccl"], clipping(model, optimizer, loss)
    fc.save_checkpoint(folder / "saved", model, optimizer)
    fc.load_checkpoint(folder / "saved", model, optimizer)
    assert_same(meshes.result(model, optimizer, seen), alone(clipping, build(Mixture), 2))
    return [count - before for count in launches]


def test_ranks_with_idle_experts_launch_in_the_same_order(tmp_path):
    first, *others = ranks.run(4, _launches, tmp_path, backend=None)
    assert first and others == [first] * 3


def _wire(rank, world, folder):
    device = join(rank, world, folder)
    mesh, start = square(device), build(width=64)
    exact = alone(clipping, start)["weights"]["up.weight"]
    model = build(device=device, width=64).distribute(mesh["tp"])
    found = meshes.together(clipping, model, mesh["dp"], 1, wire_dtype=torch.int8, **OVERLAP)
    assert (found["weights"]["up.weight"] - exact).norm() < 0.2 * (exact - start.up.weight).norm()


@pytest.mark.full
def test_parts_travel_on_the_int8_wire(tmp_path):
    ranks.run(4, _wire, tmp_path, backend=None)
