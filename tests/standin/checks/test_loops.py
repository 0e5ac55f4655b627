"""Every training loop gives DDP's result with no race, as it is and with delayed hand-offs."""

import contextlib
import os

import pytest
import torch

from tests.support.delays import delayed
from tests.support.gpus import full_except, on_gpus
from tests.training.harness import MODES, STEPS, compare
from tests.training.loops import LOOPS, Loop


def _on_a_side_stream(run):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        run.train(*run.build())
    torch.cuda.current_stream().wait_stream(side)


def _forward_on_a_side_stream(run):
    (model, optimizer), side = run.build(), torch.cuda.Stream()
    for step in range(STEPS):
        optimizer.zero_grad()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            loss = model(run.batch(step)).square().mean()
        torch.cuda.current_stream().wait_stream(side)
        loss.backward()
        optimizer.step()


def _host_far_ahead(run):
    model, optimizer = run.build()
    batches = [run.batch(step) for step in range(STEPS)]
    run.batch = batches.__getitem__
    for step in range(STEPS):
        torch.cuda._sleep(10**8)
        run.train(model, optimizer, steps=[step])


OWN = _on_a_side_stream, _forward_on_a_side_stream, _host_far_ahead
ALL = {each.__name__[1:]: Loop(each, list(MODES), 1e-5, {}) for each in OWN} | LOOPS
if not hasattr(torch.jit, "script"):
    del ALL["scripted"]


CHOSEN = [each.__name__[1:] for each in OWN] + ["our_clipping", "edited_weights"]


def _compare(rank, world, device, name, delays):
    os.environ["STANDIN_LAG_MS"] = "20"
    seed = list(ALL).index(name)
    with delayed(seed * world + rank, device) if delays else contextlib.nullcontext():
        compare(rank, world, ALL[name], seed=seed, device=device)
    torch.cuda.synchronize()


@pytest.mark.full
@pytest.mark.parametrize("name", ALL)
def test_as_it_is(name):
    on_gpus("nccl", _compare, name, False)


@pytest.mark.parametrize("name", full_except(CHOSEN, ALL))
def test_with_delays(name):
    on_gpus("nccl", _compare, name, True)
