"""Two levels, and shards within groups of ranks."""

import logging
import os
from unittest import mock

import pytest
import torch
from torch import nn

import fusedcomm as fc
from fusedcomm.runtime import probe
from fusedcomm.training.api import training_state
from fusedcomm.transport.routes import TwoLevels
from tests.codecs import test_quantized_training
from tests.codecs.test_quantized_training import FEEDBACK
from tests.support import ranks
from tests.training import wires
from tests.training.harness import MODES, Run, assert_same, outcome, quick_plans

NODES, GROUPS = {"ranks_per_node": 2}, {"shard_ranks": 2}
SHARDED = list(MODES)[2:]
CLIPPED = "clipped_and_accumulated"


@pytest.mark.parametrize(
    ("world", "loop", "options", "modes", "simulate", "seed"),
    [
        (4, "plain", NODES, MODES, False, None),
        (6, CLIPPED, NODES, MODES, False, 1),
        (4, CLIPPED, {**NODES, **FEEDBACK}, MODES, True, 2),
        (6, "scaled_with_an_overflow", {"ranks_per_node": 3, **FEEDBACK}, MODES, False, 3),
        (6, CLIPPED, {**GROUPS, **NODES}, SHARDED, False, 5),
        (4, CLIPPED, {**GROUPS, **FEEDBACK}, SHARDED, True, 6),
        (2, "scaled_with_an_overflow", {"shard_ranks": 1}, SHARDED, False, None),
        (10, CLIPPED, {"ranks_per_node": 5, **FEEDBACK}, ["optimizer, overlap"], False, 7),
    ],
)
def test_same_result_as_ddp(world, loop, options, modes, simulate, seed):
    ranks.run(world, wires.compare, loop, options, modes, simulate, seed)


def _feedback_and_join(rank, world, options):
    test_quantized_training.feedback_beside_none(rank, world, **options)
    test_quantized_training.joined(rank, world, **options)
    test_quantized_training.skip_while_joined(rank, world, **options)


@pytest.mark.parametrize("options", [NODES, GROUPS], ids=str)
def test_feedback_and_join(options):
    ranks.run(4, _feedback_and_join, options)


def _with_owners(run):
    model, optimizer = run.build(optimizer=lambda each: torch.optim.Adafactor(each, 0.01))
    run.train(model, optimizer)


def _owners_and_mixed(rank, world):
    expected, _ = outcome(_with_owners, rank, world, None)
    for shard in ("optimizer", {"first": "parameters", "middle": "optimizer"}, "auto"):
        with wires.in_two_levels():
            actual, _ = outcome(_with_owners, rank, world, {"shard": shard, **GROUPS, **NODES})
        assert_same(actual, expected)


def test_groups_with_owners_and_mixed_placements():
    ranks.run(4, _owners_and_mixed)


def _checkpoints(rank, world, folder):
    ways = [{"shard": "parameters", **GROUPS}, {}, {"shard": "optimizer", **GROUPS}]
    ways += [{"shard": "parameters"}, {"shard": "optimizer", **GROUPS}, ways[0]]
    for make in (torch.optim.AdamW, torch.optim.Adafactor):
        reference = Run(rank, world, None)
        reference.train(*reference.build(optimizer=make), steps=range(2 * len(ways)))
        for number, options in enumerate(ways):
            run = Run(rank, world, options)
            with quick_plans():
                pair = run.build(optimizer=make)
                if number:
                    fc.load_checkpoint(folder, *pair)
                run.train(*pair, steps=range(2 * number, 2 * number + 2))
            if handle := fc.save_checkpoint(folder, *pair, wait=bool(number % 2)):
                handle.wait()
        assert len(training_state(run.model).params[1].shard) == 20  # Half of 39 elements.
        assert_same(run.result(), reference.result())
        fc.release(run.model)
        torch.testing.assert_close(run.model.state_dict(), reference.model.state_dict())


def test_checkpoints_move_between_groups_and_every_other_mode(tmp_path):
    ranks.run(4, _checkpoints, tmp_path)


def _route(**options):
    model = nn.Linear(2, 2)
    fc.parallelize(model, None, **options)
    route = training_state(model).session.routes.replicated
    fc.release(model)
    return route


def _finding(rank, world):
    def launched(local_rank):
        return mock.patch.dict(
            os.environ, RANK=str(rank), WORLD_SIZE="4", LOCAL_RANK=str(local_rank)
        )

    def speeds(two_levels):
        def measure(session, device, kind, route, *_):
            return probe.Speed(1e-5, two_levels if isinstance(route, TwoLevels) else 1e6, 1e-5)

        return mock.patch.object(probe, "measure", measure)

    with speeds(2e6):
        with launched(rank % 2):
            assert _route().inner.ranks == ((0, 1), (2, 3))[rank // 2]
        with launched(rank):
            assert _route().inner is None
            with pytest.warns(match="from 1 to 3 ranks"):
                assert _route(ranks_per_node=3).inner is None
        with launched(rank % 3), pytest.warns(match="need equal nodes"):
            assert _route().inner is None
        with mock.patch.dict(os.environ), mock.patch("socket.gethostname", lambda: str(rank % 2)):
            os.environ.pop("LOCAL_RANK", None)
            assert _route().inner.ranks == ((0, 2), (1, 3))[rank % 2]
            test_quantized_training.joined(rank, world)
    with speeds(1.02e6):
        assert _route(**NODES).inner is None

    logger = logging.getLogger("fusedcomm")
    with mock.patch.object(probe, "_MOST_CPU_BYTES", 0), mock.patch.object(logger, "info") as said:
        _route(**NODES, **test_quantized_training.INT8)
    assert any("within a node" in call.args[0] for call in said.call_args_list)


def test_nodes_are_found_and_the_faster_route_is_taken():
    ranks.run(4, _finding)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shard_ranks": 2}, "shard_ranks: expected a divisor of the 1 ranks, got 2"),
        ({"shard_ranks": True}, "shard_ranks: expected a positive whole number"),
        ({"ranks_per_node": 0}, "ranks_per_node: expected a positive whole number"),
    ],
)
def test_bad_counts(options, words):
    with pytest.raises(fc.InputError, match=words):
        _route(**options)


def _lost(rank, world):
    run = Run(rank, world, {"shard": "optimizer", **NODES, **FEEDBACK})
    with quick_plans(), wires.in_two_levels():
        pair = run.build()
        run.train(*pair, steps=range(6))
        fc.barrier()
        if rank == 3:
            ranks.die()
        with pytest.raises(fc.FusedCommError, match=r"^rank 3 has died"):
            run.train(*pair)


def test_a_lost_rank_is_named_also_by_one_that_shares_no_team_with_it():
    ranks.run(4, _lost, lost=[3])
