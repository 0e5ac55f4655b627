"""A model that is compiled whole keeps the overlap, and never reads a stale weight."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn

import fusedcomm as fc
from fusedcomm.training.api import training_state
from fusedcomm.training.comm.reduce import Reduce
from fusedcomm.training.params.param import ARRIVING, REDUCING
from tests.support import ranks
from tests.training.harness import MODES, assert_same, outcome

WIDTH = 512


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, breaks=False):
        if breaks:
            x = in_eager(x, self.layers[3].bias)
        for layer in self.layers:
            x = layer(x).tanh()
        return x


@torch.compiler.disable
def in_eager(x, bias):
    return x + bias


def loop(run, backend, deferred=None, breaks=False):
    def noting(graph, inputs):
        compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)

        def piece(*args):
            if deferred is not None:
                params = training_state(run.model).params
                deferred.append(sum(param.state in (REDUCING, ARRIVING) for param in params))
            return compiled(*args)

        compilations.append(step)
        return piece

    torch.compiler.reset()
    net, optimizer = run.build(Wide, lambda ps: torch.optim.SGD(ps, 0.5))
    call, compilations = net if run.options is None else torch.compile(net, backend=noting), []
    for step in range(10):
        with torch.compiler.set_stance("force_eager" if step == 7 else "default"):
            call(run.batch(step, 2 + (step == 9), WIDTH), breaks).square().mean().backward()
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
        optimizer.step(), optimizer.zero_grad()
    if deferred is not None:
        assert set(compilations) == {0, 9}, compilations
        needed = [each.needed for each in fc.profile_of(run.model).parameters]
        assert len(set(needed)) > 2 or breaks


def check(rank, world, backend, device="cpu"):
    for breaks in (False, True):
        own = functools.partial(loop, backend=backend, breaks=breaks)
        expected = outcome(own, rank, world, None, device=device)[0]
        for mode in ["replicated, overlap", "optimizer, overlap"][: 2 - breaks]:
            deferred = []
            counted = functools.partial(own, deferred=deferred)
            actual, said = outcome(counted, rank, world, MODES[mode], False, 1, device)
            assert_same(actual, expected)
            assert not said


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_each_piece_waits_for_its_own_weights(backend):
    ranks.run(2, check, backend, deadline=300)


def _later_pieces_stay_deferred(rank, world):
    deferred = []
    own = functools.partial(loop, backend="eager", deferred=deferred)
    with mock.patch.object(Reduce, "complete", False):  # Or all that has arrived is stepped too.
        outcome(own, rank, world, MODES["replicated, overlap"], seed=0)
    assert max(deferred) >= 2


def test_the_first_piece_runs_while_later_weights_travel():
    ranks.run(2, _later_pieces_stay_deferred)
