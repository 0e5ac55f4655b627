"""Loops for the narrow wires and for levels, which the CPU and a GPU share."""

import contextlib
import math
from unittest import mock

import torch
from torch import nn

from fusedcomm.training.autotune import nodes
from tests.codecs.test_quantized_collectives import assert_same_on_all
from tests.training.harness import MODES, assert_same, outcome

STEPS = 8


class Wide(nn.Module):
    """Sizes that fill neither blocks nor shards, one in channels_last, and one that is unused."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(53, 21)
        self.unused = nn.Linear(40, 40)
        self.middle = nn.Linear(4 * 19, 53)
        self.first = nn.Conv2d(7, 19, 3).to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.out(self.middle(self.first(x).flatten(1).tanh()).tanh())


def _build(run):
    sgd = lambda parameters: torch.optim.SGD(parameters, 0.3, momentum=0.5)  # noqa: E731
    return run.build(Wide, sgd, find_unused_parameters=True)


def _loss(run, model, step):
    return (model(run.batch(step, 16, 7, 4, 4)) - run.batch(step + 99, 16, 21)).square().mean()


def plain(run):
    model, optimizer = _build(run)
    for step in range(STEPS):
        optimizer.zero_grad()
        _loss(run, model, step).backward()
        optimizer.step()


def clipped_and_accumulated(run):
    model, optimizer = _build(run)
    for step in range(STEPS):
        with model.no_sync():
            _loss(run, model, step + 20).backward()
        _loss(run, model, step).backward()
        run.see(nn.utils.clip_grad_norm_(model.parameters(), 0.2))
        optimizer.step()
        optimizer.zero_grad()


def scaled_with_an_overflow(run):
    """The skipped step also has huge gradients that are finite, which no residual may keep."""
    model, optimizer = _build(run)
    scaler = torch.amp.GradScaler(torch.device(run.device).type)
    for step in range(STEPS + 1):
        loss = _loss(run, model, step)
        if step == 6 and run.rank == 1:
            hook = run.model.out.bias.register_hook(lambda gradient: gradient * math.inf)
            scaler.scale(loss * 1e9).backward()
            hook.remove()
        else:
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    run.see(torch.tensor(scaler.get_scale()))


LOOPS = {loop.__name__: loop for loop in (plain, clipped_and_accumulated, scaled_with_an_overflow)}


@contextlib.contextmanager
def in_two_levels():
    """Whatever the link is like."""

    def choose(session, device, levels, codec):
        nodes.take(session, levels)
        return levels

    with mock.patch.object(nodes, "choose", choose):
        yield


def compare(rank, world, loop, options, modes=MODES, simulate=False, seed=None, device="cpu"):
    """DDP's result, the same on all ranks; to 2% of each weight's way on int8, and 20% on int4."""
    most = 0.2 if options.get("wire_dtype") == torch.int4 else 0.02
    expected, _ = outcome(LOOPS[loop], rank, world, None, device=device)
    torch.manual_seed(0)
    start = Wide().state_dict()
    for mode in modes:
        with in_two_levels():
            both = {**MODES[mode], **options}
            actual, said = outcome(LOOPS[loop], rank, world, both, simulate, seed, device)
        assert not said, (mode, said)
        assert_same_on_all([*actual["weights"].values(), *actual["seen"]])
        if "wire_dtype" not in options:
            assert_same(actual, expected)
            continue
        torch.testing.assert_close(actual["seen"], expected["seen"], rtol=most / 2, atol=0)
        for name, weight in expected["weights"].items():
            weight = weight.cpu()
            off, way = (actual["weights"][name] - weight).norm(), (weight - start[name]).norm()
            assert off <= most * way, (mode, name, off / way)
            assert off > most / 200 * way or name != "middle.weight", "the wire was exact"
