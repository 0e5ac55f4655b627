"""Subgroups' communicators, on four devices in two nodes: their GPUs, order, errors and end."""

import functools
import os
from unittest import mock

import pytest
import standin
import torch
import torch.distributed as dist

import fusedcomm as fc
from fusedcomm.training.api import training_state
from fusedcomm.training.autotune import nodes
from fusedcomm.transport.collective import Collective
from fusedcomm.transport.routes import StagedBackend
from tests.gpu.test_training import sync_batch_norm
from tests.support import ranks
from tests.training import wires
from tests.training.harness import assert_same, outcome, quick_plans

NODES = {"ranks_per_node": 2}
SHARDS = {"shard": "parameters", "shard_ranks": 2}


def join(rank, world, folder, bind=True):
    """No rank is on the GPU of its number, in the job or in a subgroup."""
    os.environ["STANDIN_GPUS"] = "4"
    torch.cuda.set_device(device := torch.device("cuda", (rank + 2) % 4 if bind else rank))
    dist.init_process_group(
        "cpu:gloo,cuda:nccl", store=dist.FileStore(f"{folder}/store", world), rank=rank,
        world_size=world, pg_options=dist.ProcessGroupNCCL.Options(is_high_priority_stream=True),
        device_id=device if bind else None,
    )  # fmt: skip
    return device


def unordered_in(call):
    before = standin.counters()["unordered nccl"]
    call()
    total = torch.tensor(standin.counters()["unordered nccl"] - before)
    dist.all_reduce(total)
    return int(total)


def _trains(rank, world, folder):
    device = join(rank, world, folder)
    expected, _ = outcome(sync_batch_norm, rank, world, None, device=device)

    def train(**options):
        with wires.in_two_levels():
            actual, _ = outcome(sync_batch_norm, rank, world, options, seed=1, device=device)
        assert_same(actual, expected)

    assert not unordered_in(lambda: train(overlap_forward=True, **NODES))
    # Gathers stand between SyncBatchNorm's collectives in every pass, so these need the fences.
    for options in (SHARDS, {"shard": "parameters", **NODES}):
        assert not unordered_in(functools.partial(train, **options))
        with mock.patch.object(StagedBackend, "_fence"):
            assert unordered_in(functools.partial(train, **options))
    assert standin.contexts() == [device.index] and standin.counters()["communicators"] == 1


def test_subgroups_give_the_weights_of_ddp_and_keep_their_order_with_sync_batch_norm(tmp_path):
    ranks.run(4, _trains, tmp_path, backend=None)


def _communicators(rank, world, folder):
    device = join(rank, world, folder, bind=False)

    def count(two_levels, **options):
        rates = nodes.Rates(1, 1, 1, 2 if two_levels else 1)
        with quick_plans(), mock.patch.object(nodes, "measure", lambda *_: rates):
            model = torch.nn.Linear(2, 2).to(device)
            fc.parallelize(model, torch.optim.SGD(model.parameters()), **options)
        return model, standin.counters()["communicators"]

    for two_levels, options, expected in [
        (False, NODES, 1),
        (False, {**NODES, **SHARDS}, 3),
        (True, {**NODES, **SHARDS}, 3),
    ]:
        model, communicators = count(two_levels, **options)
        assert communicators == expected
        fc.release(model)

    session = training_state(count(True, **NODES)[0]).session
    subgroup = session.routes.replicated.inner
    backend = session._connections._communicators[subgroup][0]._get_backend(device)
    assert backend.options.is_high_priority_stream
    with pytest.raises((RuntimeError, ValueError), match="contiguous"):
        session._subgroup(subgroup).start(
            Collective("all_reduce", torch.ones(3, 2, device=device).t())
        )
    dist.all_reduce(total := torch.ones(1, device=device), group=dist.new_group())
    assert total.item() == world


def test_a_team_has_the_groups_options_and_errors_and_goes_when_the_flat_route_wins(tmp_path):
    ranks.run(4, _communicators, tmp_path, backend=None)
