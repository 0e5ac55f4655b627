"""A kept `state_dict()` and the 8-bit optimizers keep the overlap."""

import functools
import io

import pytest
import torch
from torch import nn

from fusedcomm.training.api import training_state
from fusedcomm.training.params.param import ARRIVING, REDUCING
from tests.support import ranks
from tests.training.harness import MODES, assert_same, outcome


def assert_overlapping(run):
    if run.options is not None:
        assert all(p.state in (REDUCING, ARRIVING) for p in training_state(run.model).params)


def keeping(run):
    """As nanoGPT does, from its first save on."""
    net, optimizer = run.build()
    for step in range(11):
        net(run.batch(step)).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
        if step > 4:
            assert_overlapping(run)
        if step in (2, 6):
            kept = {"model": run.model.state_dict()}
            run.model.state_dict(destination=kept["model"], prefix="again.")
            kept["state"] = optimizer.state_dict()["state"] if run.shard == "none" else None
            assert {type(each) for each in kept["model"].values()} == {torch.Tensor}
        if step == 7:
            run.see(kept["model"]["out.weight"] * 1)
        if step == 8:
            kept["model"]["out.bias"].mul_(0.5)
        if step == 9:
            torch.save(kept, file := io.BytesIO())
            saved = torch.load(io.BytesIO(file.getvalue()))
            run.see(saved["model"])
            for number, own in (saved["state"] or {}).items():
                assert_same(own, optimizer.state_dict()["state"][number], 0)


def viewing(run):
    net, optimizer = run.build()
    for step in range(8):
        net(run.batch(step)).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
        if step == 4:
            kept = optimizer.state_dict()
        if step == 6:
            view = kept["state"][1]["exp_avg"][0]
    run.see(view)


def check(rank, world, simulate=False, device="cpu"):
    expected = outcome(keeping, rank, world, None, device=device)[0]
    for mode in ("replicated, overlap", "optimizer, overlap"):
        actual, said = outcome(keeping, rank, world, MODES[mode], simulate, device=device)
        assert_same(actual, expected)
        assert not said
    actual, [said] = outcome(viewing, rank, world, MODES["replicated, overlap"], device=device)
    assert_same(actual, outcome(viewing, rank, world, None, device=device)[0])
    assert "holds on to the optimizer's state" in said


@pytest.mark.parametrize("simulate", [False, True])
def test_entries_wait_for_the_step_and_a_view_of_one_ends_the_overlap(simulate):
    ranks.run(2, check, simulate)


def _eight_bits(rank, world, library):
    kind = __import__(f"{library}.optim").optim.AdamW8bit

    def loop(run):
        make = lambda: nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64))  # noqa: E731
        net, optimizer = run.build(make, functools.partial(kind, lr=0.01))
        for step in range(8):
            net(run.batch(step, 4, 64)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        assert_overlapping(run)

    actual, said = outcome(loop, rank, world, MODES["replicated, overlap"])
    assert_same({"weights": actual["weights"]}, outcome(loop, rank, world, None)[0])
    assert not said


@pytest.mark.parametrize(
    "library", ["bitsandbytes", pytest.param("torchao", marks=pytest.mark.full)]
)
def test_eight_bit_optimizers(library):
    pytest.importorskip(library)
    ranks.run(2, _eight_bits, library, deadline=400)
