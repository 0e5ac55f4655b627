"""Averaging never stops without a word: a model goes on, or its optimizer refuses to step."""

import gc
import weakref

import pytest

import fusedcomm as fc
from tests.integrations import test_trainer
from tests.integrations.common import SHARDED, as_launched, assert_same
from tests.integrations.test_accelerate import adam, batch, make, mlp, whole
from tests.support.ranks import run


def step(net, optimizer, number):
    optimizer.zero_grad()
    net(batch(number)).square().mean().backward()
    optimizer.step()


def _around(accelerator, between):
    model = mlp(0)
    net, optimizer = accelerator.prepare(model, adam(model.parameters()))
    step(net, optimizer, 0)
    between()
    with accelerator.no_sync(net):
        net(batch(1)).sum().backward()
    step(net, optimizer, 2)
    return whole(accelerator, net), weakref.ref(model)


def _after_free_memory(rank, world):
    as_launched(rank, world)
    expected = _around(stock := make(None), stock.free_memory)[0]
    for mode in ({}, *SHARDED):
        found, model = _around(accelerator := make(mode), accelerator.free_memory)
        assert_same(found, expected, mode, 1e-6)
        accelerator.free_memory()
        assert model() is None


def test_a_model_goes_on_after_free_memory_and_is_freed_once_it_is_dropped():
    run(2, _after_free_memory)


def _after_train(rank, world, folder):
    as_launched(rank, world)
    stock = test_trainer.make(folder, None, max_steps=2)
    expected = _around(stock.accelerator, stock.train)[0]
    for mode in ({}, *SHARDED):
        ours = test_trainer.make(folder, mode, max_steps=2)
        assert_same(_around(ours.accelerator, ours.train)[0], expected, mode, 1e-6)
        with pytest.raises(fc.FusedCommError, match=r"to accelerator\.prepare again"):
            ours.optimizer.step()
        gc.collect()


def test_train_ends_only_its_own_model(tmp_path):
    run(2, _after_train, tmp_path)
