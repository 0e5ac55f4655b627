"""A new codec is one module: the toy works wherever int8 does, and gives the exact results."""

import contextlib
import copy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import fusedcomm as fc
from tests.codecs.toy import TOY, ToyCodec, registered
from tests.support import ranks
from tests.training import wires
from tests.training.harness import MODES, assert_same, outcome

WIRE = {"wire_dtype": TOY.wire_dtype}


@contextlib.contextmanager
def _used():
    before = ToyCodec.launches
    with registered():
        yield
    assert ToyCodec.launches > before


def _training(rank, world, loop, options, modes):
    expected, _ = outcome(wires.LOOPS[loop], rank, world, None)
    for seed, mode in enumerate(modes):
        with _used(), wires.in_two_levels():
            both = MODES[mode] | WIRE | options
            actual, said = outcome(wires.LOOPS[loop], rank, world, both, seed=seed)
        assert not said, (mode, said)
        assert_same(actual, expected)


@pytest.mark.parametrize(
    ("world", "loop", "options", "modes"),
    [
        (2, "clipped_and_accumulated", {}, list(MODES)),
        (2, "scaled_with_an_overflow", {"error_feedback": True}, list(MODES)[1::2]),
        (4, "clipped_and_accumulated", {"ranks_per_node": 2}, list(MODES)[1::2]),
        (4, "plain", {"shard_ranks": 2}, ["parameters"]),
    ],
    ids=["flat", "feedback", "two levels", "replicas"],
)
def test_training_gives_ddps_result(world, loop, options, modes):
    ranks.run(world, _training, loop, options, modes)


def _calls(rank, world):
    def drawn(seed):
        generator = torch.Generator().manual_seed(seed)
        return [torch.randn(shape, generator=generator) for shape in ((40, 51), (6,))]

    total = [sum(each) for each in zip(*map(drawn, range(world)))]
    with _used():
        fc.all_reduce(tensors := drawn(rank), bucket_bytes=2048, **WIRE)
    torch.testing.assert_close(tensors, total)
    with _used(), fc.Scheduler() as scheduler:
        scheduler.all_reduce(tensors := drawn(rank), **WIRE).wait()
        shards = [torch.empty(each.numel() // world) for each in tensors]
        scheduler.reduce_scatter(shards, drawn(rank), **WIRE).wait()
    torch.testing.assert_close(tensors, total)
    torch.testing.assert_close(shards, [each.view(world, -1)[rank] for each in total])

    torch.manual_seed(0)
    model = wires.Wide()
    plain, hooked = (
        DistributedDataParallel(each, find_unused_parameters=True)
        for each in (model, copy.deepcopy(model))
    )
    batch = torch.randn(2, 7, 4, 4) + rank
    plain(batch).sum().backward()
    with _used():
        fc.register_ddp_hook(hooked, **WIRE)
        hooked(batch).sum().backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (hooked, plain)))


def test_the_blocking_calls_the_scheduler_and_the_hook_take_it():
    ranks.run(2, _calls)
