"""A DataLoader's forked worker calls the model that its parent is training."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

import fusedcomm as fc
from tests.support import ranks
from tests.training.harness import MODES, WHOLE, Run, assert_same, outcome, quick_plans


def _in_a_worker(model, batch):
    collate = lambda _: model(batch).detach()  # noqa: E731
    loader = DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context="fork")
    return next(iter(loader))


def _mining(run):
    net, optimizer = run.build()
    run.train(net, optimizer, steps=range(6))
    optimizer.zero_grad()
    loss = net(run.batch(6)).square().mean()
    time.sleep(0.2 * run.rank)  # So that rank 0 forks before its averages are there.
    loss.backward()
    optimizer.step()
    run.see(_in_a_worker(run.model, run.batch(7)))
    run.train(net, optimizer, steps=range(7, 9))


def _forked(rank, world):
    expected, _ = outcome(_mining, rank, world, None)
    for mode in WHOLE:
        actual, said = outcome(_mining, rank, world, MODES[mode])
        assert_same(actual, expected)
        assert not said

    run = Run(rank, world, MODES["parameters"])
    with quick_plans():
        model, optimizer = run.build()
        run.train(model, optimizer, steps=range(6))
    with pytest.raises(fc.FusedCommError, match=r"a forked process.*inside fc\.gathered"):
        _in_a_worker(model, run.batch(7))
    with fc.gathered(model), torch.no_grad():
        torch.testing.assert_close(_in_a_worker(model, run.batch(7)), model(run.batch(7)))
    run.train(model, optimizer, steps=range(2))


def test_it_gets_the_stepped_weights_or_an_error_and_its_parent_goes_on():
    ranks.run(2, _forked)
