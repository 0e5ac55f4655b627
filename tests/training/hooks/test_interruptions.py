"""Passes that an exception cuts short, and threads that read in the middle of one."""

import contextlib
import sys
import threading
from unittest import mock

import pytest
import torch
from torch import nn, optim

import fusedcomm as fc
from fusedcomm.runtime.work import Work
from fusedcomm.training.schedule.reductions import Reductions
from tests.support import ranks
from tests.training.harness import MODES, STEPS, Run
from tests.training.params.test_placements import same_as_ddp
from tests.training.test_divergence import trained


def _raising(kind):
    def hook(*_):
        raise kind

    return hook


@contextlib.contextmanager
def _failing(model, where):
    """The block's pass raises before any gradient has been sent."""
    if where == "forward":
        hook = _raising(KeyboardInterrupt)  # It skips even the hooks that are always called.
    else:
        hook = lambda _, x, y: y.register_hook(_raising(FloatingPointError)) and None  # noqa: E731
    module = model.middle if where == "forward" else model.first
    with module.register_forward_hook(hook), pytest.raises((KeyboardInterrupt, FloatingPointError)):
        yield


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("then", ["load", "release"])
def test_a_failed_pass_leaves_no_weights_or_hooks_behind(where, then):
    run = Run(0, 1, MODES["parameters"])
    model, optimizer = run.build()
    saved, expected = fc.state_dict(model, optimizer), model(run.batch(0)).detach()
    run.train(model, optimizer)
    with _failing(model, where):
        model(run.batch(0)).sum().backward()
    if then == "release":
        fc.release(model)
        model.load_state_dict(saved["model"])
        torch.func.grad(torch.sin)(torch.tensor(1.0))  # It refuses saved-tensor hooks.
    else:
        fc.load_state_dict(model, optimizer, saved)
    assert model(run.batch(0)).equal(expected)


def _retried(run):
    """The loop never calls the model itself, so only backward shows that a new pass has begun."""
    net, optimizer = run.build()
    forward = net if run.options is None else run.model.forward
    for step in range(STEPS):
        if step in (1, 6) and run.options is not None:
            with _failing(run.model, "backward"):
                forward(run.batch(step)).sum().backward()
        optimizer.zero_grad()
        forward(run.batch(step)).square().mean().backward()
        optimizer.step()


def _retry(rank, world):
    with mock.patch.object(Reductions, "gradient_ready"):  # Nothing is sent early.
        same_as_ddp(rank, world, _retried, ["replicated", "optimizer, overlap"])


def test_the_backward_after_a_failed_one_is_averaged():
    ranks.run(2, _retry)


def test_ctrl_c_while_the_averages_arrive_does_not_bring_them_back_later():
    run, model, optimizer = trained(0, 1, {})
    loss = model(run.batch(0)).sum()
    with mock.patch.object(Work, "wait", _raising(KeyboardInterrupt)):  # noqa: SIM117
        with pytest.raises(KeyboardInterrupt):
            loss.backward()
    with pytest.raises(fc.FusedCommError, match="an error ended the last backward"):
        run.train(model, optimizer)


def _with_a_reader(run):
    def make():
        return nn.Sequential(*(nn.Linear(6, 6) for _ in range(20)))

    net, optimizer = run.build(make, lambda ps: optim.SGD(ps, 0.1))
    done, interval = threading.Event(), sys.getswitchinterval()

    def read():
        while not done.wait(0.0002):
            run.model[0].weight.sum()

    sys.setswitchinterval(1e-5)
    (reader := threading.Thread(target=read)).start()
    try:
        run.train(net, optimizer, steps=range(60))
    finally:
        done.set(), reader.join(), sys.setswitchinterval(interval)


def test_a_thread_that_reads_a_weight_at_any_moment_loses_no_update():
    ranks.run(2, same_as_ddp, _with_a_reader, ["replicated, overlap"])


def _too_late(rank, world, call):
    run, model, optimizer = trained(rank, world, MODES["optimizer"], steps=0)
    with pytest.raises(fc.FusedCommError, match=r"not supported inside fc\.join"), fc.join(model):
        run.train(model, optimizer, steps=range(2))
        if rank:
            fc.state_dict(model) if call == "state_dict" else fc.gathered(model).__enter__()


@pytest.mark.parametrize("call", ["state_dict", "gathered"])
def test_what_a_rank_that_has_just_run_out_cannot_follow_is_named(call):
    ranks.run(2, _too_late, call)
