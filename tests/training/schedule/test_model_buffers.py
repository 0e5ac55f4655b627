"""Every training pass starts from the buffers that it would have under DDP."""

import contextlib

import torch
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

from tests.support import ranks
from tests.training.harness import MODES, assert_same, outcome


class Drifting(nn.Linear):
    """Every pass reads its buffer, and moves it by this rank's own data."""

    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("shift", torch.zeros(6))

    def forward(self, x):
        y = super().forward(x) + self.shift
        self.shift += x.detach().mean(0) * self.training
        return y


def _edited(run):
    net, optimizer = run.build(Drifting, lambda ps: optim.SGD(ps, 0.1))
    model, first = run.model, run.rank == 0
    for step in range(15):
        if step in (1, 5, 10) and first:
            model.shift = model.shift + 1
        if step == 6 and not first:
            model.shift.zero_()
        if step == 7 and first and run.device == "cpu" and not run.simulated:
            model.shift.data.mul_(2)
        if step in (0, 9, 10):  # On all ranks, so that DDP skips its next broadcast.
            with torch.no_grad():
                net.train(step < 10)(run.batch(50 + step)), net(run.batch(70 + step))
            net.train()
        if step == 11 and first:
            with torch.no_grad():
                model(run.batch(90))
        with net.no_sync() if step == 12 else contextlib.nullcontext():
            run.see(y := net(run.batch(step)))
        y.square().mean().backward()
        if step != 12:
            optimizer.step(), optimizer.zero_grad()


def _two_models(run):
    torch.manual_seed(run.rank)
    models = nn.ModuleList([Drifting(), Drifting()]).to(run.device)
    optimizer = optim.SGD(models.parameters(), 0.02)
    if run.options is None:
        run.model, run.optimizer = models, optimizer
        first, second = map(DistributedDataParallel, models)
    else:
        first, second = run.wrap(models, optimizer)
    for step in range(7):
        if step == 5 and run.rank == 0:
            models[1].shift.add_(1)
        run.see(y := second(first(run.batch(step))))
        y.square().mean().backward()
        optimizer.step(), optimizer.zero_grad()


def same_buffers_as_ddp(rank, world, modes, simulate=False, device="cpu"):
    for function in (_edited, _two_models):

        def loop(run, function=function):
            run.simulated = simulate
            function(run)

        expected, _ = outcome(loop, rank, world, None, device=device)
        for mode in modes:
            actual, said = outcome(loop, rank, world, MODES[mode], simulate, device=device)
            assert_same(actual, expected)
            assert not said, said


def _both(rank, world):
    same_buffers_as_ddp(rank, world, ["replicated", "replicated, overlap", "optimizer, overlap"])
    same_buffers_as_ddp(rank, world, ["replicated, overlap"], simulate=True)


def test_after_edits_and_evaluations_and_in_a_list_of_models():
    ranks.run(2, _both)
