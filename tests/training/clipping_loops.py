"""Loops that look at their gradients between backward and step, as torch's own calls do."""

import copy
import io
import math

import torch
from torch import nn, optim

import fusedcomm as fc
from fusedcomm.training.api import training_state
from fusedcomm.training.params.param import ARRIVING, REDUCING, SHARDED
from tests.training.harness import MODES, REPLICATED, Net
from tests.training.loops import OVERLAP, Loop

CLIPPING = {}
STEADY = 4  # The first step under the plan.


def loop(modes=MODES, tolerance=1e-5, gives_up=None):
    def register(function):
        CLIPPING[function.__name__] = Loop(function, list(modes), tolerance, {OVERLAP: gives_up})
        return function

    return register


def sgd(parameters):
    """Unlike Adam, it does not forgive a wrong factor."""
    return optim.SGD(parameters, 0.3, 0.9)


def overlaps(run):
    """Right after a step: whether all of it is still to come, in a mode that overlaps."""
    if not (run.options or {}).get("overlap_forward"):
        return True
    params = [p for p in training_state(run.model).params if p.trainable]
    pending = {"none": REDUCING, "optimizer": ARRIVING, "parameters": SHARDED}
    return all(p.state is pending[p.placement] for p in params)


def _train(run, between, steps=8, keeps=range(STEADY, 8), make=Net, optimizer=sgd):
    model, optimizer = run.build(make, optimizer, find_unused_parameters=make is not Net)
    for step in range(steps):
        model(run.batch(step)).square().mean().backward()
        between(step, list(model.parameters()))
        optimizer.step()
        optimizer.zero_grad(set_to_none=step != 5)
        assert step not in keeps or overlaps(run), step


@loop()
def by_norm(run):
    _train(run, lambda _, ps: run.see(nn.utils.clip_grad_norm_(ps, 0.1, error_if_nonfinite=True)))


@loop()
def by_other_norms_one_tensor_at_a_time(run):
    def between(_, ps):
        run.see(nn.utils.clip_grad_norm_(ps, 0.05, math.inf, foreach=False))
        run.see(nn.utils.clip_grad_norm_(ps[:3], 0.2, 1))
        run.see(nn.utils.clip_grad_norm_(ps[2:], 0.04, 3.5, foreach=True))

    _train(run, between)


@loop()
def in_two_calls_with_the_gradients_kept(run):
    kept = []

    def between(_, ps):
        kept[:] = [p.grad for p in ps if p.grad is not None]
        run.see(norm := nn.utils.get_total_norm(kept))
        nn.utils.clip_grads_with_norm_(ps, 0.1, norm)
        norm.fill_(math.nan)

    # Zeroed in place, the kept gradients are those of the next step, which then cannot overlap.
    _train(run, between, steps=6)


@loop()
def by_value(run):
    _train(run, lambda step, ps: nn.utils.clip_grad_value_(ps, 0.02, foreach=bool(step % 2)))


@loop()
def by_value_and_then_by_norm(run):
    def between(_, ps):
        nn.utils.clip_grad_value_(ps, 0.02)
        run.see(nn.utils.clip_grad_norm_(ps, 0.1))

    _train(run, between, keeps=())


@loop()
def through_the_optimizer_s_groups(run):
    def between(*_):
        run.see(nn.utils.clip_grad_norm_(run.optimizer.param_groups[0]["params"], 0.1))

    _train(run, between)


@loop()
def by_hand(run):
    def between(_, ps):
        factor = (0.1 / sum(p.grad.data.norm(2) ** 2 for p in ps).sqrt()).clamp(max=1)
        ps[0].grad.mul_(factor)
        ps[1].grad *= factor.item()
        ps[2].grad.data /= 1 / factor.view(1)
        ps[3].grad.detach().div_(-2)
        ps[4].grad.zero_()
        run.see(torch.stack([p.grad.norm() for p in ps]))
        ps[5].grad.nan_to_num_().clamp_(max=0.01)
        factor.zero_()

    _train(run, between)


@loop()
def norms_logged_by_one_rank(run):
    norms = [
        torch.norm,
        torch.linalg.norm,
        lambda g: g.detach().float().norm(p="fro"),
        lambda g: torch.linalg.vector_norm(g, dtype=torch.float64),
    ]

    def between(step, ps):
        for p in ps if run.rank == 1 else ():
            run.see(norms[step % 4](p.grad))

    _train(run, between)


class _Branches(Net):
    def __init__(self):
        super().__init__()
        self.never, self.seldom = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        y = super().forward(x)
        return self.seldom(y) if torch.distributed.get_rank() else y


@loop(list(MODES)[:4])
def with_unused_parameters(run):
    def between(step, ps):
        run.see([p.grad is None for p in ps])
        run.see(nn.utils.clip_grad_norm_(ps, 0.1))
        if step >= STEADY and run.options == MODES[OVERLAP]:
            assert all(p.state is REDUCING for p in training_state(run.model).params)

    _train(run, between, make=_Branches, keeps=())


def _scaled(run, fused, init_scale=64.0):
    model, optimizer = run.build(optimizer=lambda ps: optim.SGD(ps, 0.3, 0.9, fused=fused))
    scaler = torch.amp.GradScaler(torch.device(run.device).type, init_scale, growth_interval=3)
    for step in range(9):
        # One element overflows on one rank, and so reaches one shard.
        spike = [1.0, 1.0, {2: math.inf, 6: math.nan}.get(step, 1.0) if run.rank else 1.0]
        handle = run.model.out.bias.register_hook(torch.tensor(spike, device=run.device).mul)
        scaler.scale(model(run.batch(step)).square().mean()).backward()
        handle.remove()
        if step % 2 or not fused:
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            run.see(norm.nan_to_num(nan=-1, posinf=-2) if step in (2, 6) else norm)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        run.see(scaler.get_scale())
        assert step < STEADY or step == 6 or overlaps(run), step


@loop()
def scaled(run):
    _scaled(run, fused=False)


@loop()
def scaled_and_fused(run):
    _scaled(run, fused=True)


@loop()
def scaled_until_the_squares_overflow(run):
    _scaled(run, fused=False, init_scale=2.0**90)


def _saved(gradient):
    torch.save(gradient, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@loop(REPLICATED, gives_up="read between backward and step")
def and_read_in_other_ways(run):
    ways = [
        lambda g: torch.as_tensor(g, dtype=torch.float64),
        lambda g: g.norm(dim=0),
        lambda g: torch.linalg.norm(g, 1),
        lambda g: torch.cat([g, g]),
        lambda g: torch.tensor(g.tolist()),
        lambda g: g.mul_(g).clone(),
        lambda g: g.add_(run.model.out.weight.detach()).clone(),
        copy.deepcopy,
        _saved,
    ]

    def between(step, ps):
        nn.utils.clip_grad_norm_(ps, 0.1)
        if step >= STEADY:
            run.see(ways[step - STEADY](run.model.out.weight.grad))
            run.see(nn.utils.clip_grad_norm_(ps, 0.05))
            run.see([p.grad.sum().item() for p in ps])

    _train(run, between, steps=STEADY + len(ways), keeps=())


@loop(REPLICATED)
def and_written_past_the_version_counter(run):
    def between(step, ps):
        if step == 6:
            ps[0].grad.view(-1).data.mul_(5)
        run.see(nn.utils.clip_grad_norm_(ps, 0.1))
        if step == 6 and run.options:
            training_state(run.model).notices.overlap_forward = False  # Whether it warns is timing.

    _train(run, between, keeps=())


@loop(REPLICATED)
def with_gradients_that_outlive_their_step(run):
    kept = []

    def between(step, ps):
        nn.utils.clip_grad_norm_(ps, 0.1)
        if step < 5:
            kept.append(ps[0].grad)
        if step == 7:
            run.see(torch.stack(kept))
            run.see(kept[-1].norm())

    _train(run, between)


@loop([OVERLAP])
def only_for_a_while(run):
    """The ranks agree on a plan with norms once the loop clips, and on one without afterwards."""

    def between(step, ps):
        if 6 <= step < 26:
            run.see(nn.utils.clip_grad_norm_(ps, 0.1))
        if run.options == MODES[OVERLAP] and step in (5, 25, 109):
            assert fc.profile_of(run.model).clips == (step == 25)

    _train(run, between, 110, keeps=(5, 24, 25, 109))
