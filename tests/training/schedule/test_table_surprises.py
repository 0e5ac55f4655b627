"""What a loop does with a table only once the plan has taken it by rows."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedcomm as fc
from fusedcomm.training.api import training_state
from tests.support import ranks
from tests.training.harness import MODES, assert_same, outcome
from tests.training.schedule.test_tables import Model, ids_of


def build(run, tied, kind=Model):
    sgd = functools.partial(torch.optim.SGD, lr=0.5)
    return run.build(functools.partial(kind, tied), sgd)


def by_rows(net):
    return {p.name: p.tied for p in fc.plan_of(net).parameters if p.rows is not None}


def same_as_ddp(rank, world, loop):
    expected = outcome(loop, rank, world, None)[0]
    assert_same(outcome(loop, rank, world, MODES["replicated, overlap"])[0], expected)


def retained(run, tied=False):
    net, optimizer = build(run, tied)
    for step in range(6):
        loss = net(ids_of(run, step))
        if run.options is not None:  # DDP averages only one backward for each forward.
            loss.backward(retain_graph=True)
            optimizer.zero_grad()
        loss.backward()
        optimizer.step(), optimizer.zero_grad()


def probed(run):
    """As GradNorm does."""
    net, optimizer = build(run, tied=True)
    for step in range(14):
        loss = net(ids_of(run, step))
        run.see(torch.autograd.grad(loss, run.model.words.weight, retain_graph=True)[0])
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
        if run.options is not None and step > 4:
            assert not training_state(net).schedule.tables._misses


def late_head(run):
    net, optimizer = build(run, tied=True)
    for step in range(18):
        net(ids_of(run, step), "no head" if step < 5 else None).backward()
        optimizer.step(), optimizer.zero_grad()
    assert run.options is None or by_rows(net)["words.weight"]


def hooked_once(run):
    def once(gradient):
        handle.remove()
        return gradient + 1e-2 * run.rank

    net, optimizer = build(run, tied=False)
    for step in range(6):
        if step == 5:
            handle = run.model.words.weight.register_hook(once)
        net(ids_of(run, step)).backward()
        optimizer.step(), optimizer.zero_grad()


class Reentrant(Model):
    def forward(self, ids):
        x = checkpoint(lambda x: x + self.words(ids).mean(1), self.bags(ids), use_reentrant=True)
        return self.head(self.body(x)).square().mean()


def reentrant(run):
    net, optimizer = build(run, False, Reentrant)
    run.train(lambda _: net(ids_of(run, 0)), optimizer, steps=range(6))
    assert run.options is None or list(by_rows(net)) == ["bags.weight"]


LOOPS = {
    "a second backward through one graph": retained,
    "a second backward, tied": functools.partial(retained, tied=True),
    "autograd.grad of a tied table": probed,
    "a head that the first steps leave out": late_head,
    "a hook that removes itself": hooked_once,
    "a lookup in a reentrant checkpoint": reentrant,
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_weights_are_those_of_ddp(name):
    ranks.run(2, same_as_ddp, LOOPS[name])
