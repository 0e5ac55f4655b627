"""Sharded weights whose uses depend on each rank's data, and writes to them through views."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import fusedcomm as fc
from fusedcomm.training.api import training_state
from tests.support import ranks
from tests.training.harness import Run, assert_same, outcome, quick_plans

WIDTH, EXPERTS, STEPS = 6, 4, 8
LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)


def _linear():
    return nn.Linear(WIDTH, WIDTH)


class Experts(nn.Module):
    """`chosen` stands for what a router picks for this rank's tokens."""

    def __init__(self, stacked=False):
        super().__init__()
        self.router = _linear()
        if stacked:
            self.up, self.down = (nn.Parameter(torch.randn(EXPERTS, WIDTH, 1)) for _ in range(2))
        else:
            self.experts = nn.ModuleList(_linear() for _ in range(EXPERTS))

    def forward(self, x, chosen):
        x = self.router(x)
        if hasattr(self, "experts"):
            return x + sum(self.experts[at](x).tanh() for at in chosen)
        return x + sum((x @ self.up[at]).tanh() @ self.down[at].t() for at in chosen)


class Model(nn.Module):
    def __init__(self, stacked=False, frozen=False, reentrant=None, sums=False):
        super().__init__()
        self.first = _linear()
        self.blocks = nn.ModuleList(Experts(stacked) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), _linear()
        self.blocks[1].requires_grad_(not frozen)
        self.reentrant, self.sums = reentrant, sums

    def forward(self, x, chosen=(0,), chunks=1):
        x = self.first(x)
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x, chosen)
            else:
                x = checkpoint(block, x, chosen, use_reentrant=self.reentrant)
            if self.sums:  # As a load-balancing loss does.
                dist.all_reduce(mean := x.detach().mean())
                x = x - mean / 8
        return self.loss(x, chunks) if chunks else x

    def loss(self, x, chunks):
        def of(part):
            return self.head(self.norm(part)).square().sum() / x.numel()

        if self.reentrant is None:
            return sum(map(of, x.chunk(chunks)))
        return sum(checkpoint(of, part, use_reentrant=self.reentrant) for part in x.chunk(chunks))


def _some(dice, step):
    return sorted(dice.sample(range(EXPERTS), dice.randint(0, EXPERTS)))


def _any_order(dice, step):
    return dice.choices(range(EXPERTS), k=dice.randint(1, 5))


def _late(early):
    return lambda dice, step: early if step < 5 else _some(dice, step)


def _chunks(dice, step):
    return dice.randint(1, 3)


def _late_chunks(dice, step):
    return 1 if step < 5 else _chunks(dice, step)


# The model's options, which experts and how many chunks, and the memory limit in layers.
CASES = {
    "experts and chunks": ({}, _some, _chunks, 2),
    "experts in any order, and again": ({}, _any_order, _chunks, 5),
    "stacked experts": ({"stacked": True}, _some, _chunks, 2),
    "all begins after the first steps": ({}, _late(range(EXPERTS)), _late_chunks, 2),
    "experts that were idle at first": ({}, _late([1]), lambda *_: 1, 2),
    "frozen experts": ({"frozen": True}, _some, _chunks, 2),
    "checkpoints": ({"reentrant": False}, _some, _chunks, 7),
    "reentrant checkpoints": ({"reentrant": True}, _some, _chunks, 7),
    "collectives of the program": ({"sums": True}, _some, _chunks, 2),
    "a loss after the model": ({}, _some, _chunks, 2),
    "no call of the model": ({}, _some, _chunks, 2),
}


def _train(run, case):
    options, chosen, chunks, _ = CASES[case]
    torch.manual_seed(0)
    model = Model(**options).to(run.device)
    optimizer = optim.SGD(model.parameters(), 0.05, 0.9)
    if run.options is None:  # DDP refuses unused parameters under reentrant checkpoints.
        run.model, run.optimizer = model, optimizer
    else:
        run.wrap(model, optimizer)

    def loss_of(step):
        dice, x = random.Random(100 * step + run.rank), run.batch(step, 6, WIDTH)
        picked, count = chosen(dice, step), chunks(dice, step)
        if case == "a loss after the model":
            return model.loss(model(x, picked, 0), count)
        return (model.forward if case == "no call of the model" else model)(x, picked, count)

    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(step).backward()
        if run.options is None:
            _average(model, run.world)
        optimizer.step()
        if step in (2, 6) and case != "no call of the model":
            with torch.no_grad():
                run.see(loss_of(step))


def _average(model, world):
    for parameter in model.parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        dist.all_reduce(present := gradient.new_tensor(parameter.grad is not None))
        dist.all_reduce(gradient)
        parameter.grad = gradient / world if present else None


def same_as_averaging(rank, world, cases, seed=None, simulate=False, device="cpu", shard=None):
    for case in cases:
        limit, peaks = CASES[case][3] * LAYER_BYTES, []

        def loop(run, case=case, peaks=peaks):
            _train(run, case)
            if run.options is not None:
                peaks.append(training_state(run.model).schedule.prefetcher.unsharded.peak_bytes)

        options = {"shard": shard or "parameters", "memory_limit_bytes": limit, "timeout": 20}
        try:
            expected, _ = outcome(loop, rank, world, None, device=device)
            actual, said = outcome(loop, rank, world, options, simulate, seed, device)
            assert_same(actual, expected)
            assert not said and peaks[0] <= limit, (said, peaks, limit)
        except Exception as error:
            error.add_note(f"in the case {case!r}")
            raise


def test_uses_that_depend_on_data_give_the_average_within_the_memory_limit():
    ranks.run(2, same_as_averaging, list(CASES))


def test_on_three_ranks_with_a_random_plan_and_other_placements():
    shard = {"": "parameters", "first": "none", "blocks.0.experts.1": "optimizer"}
    ranks.run(3, same_as_averaging, list(CASES)[:2], seed=1, shard=shard)


def test_on_simulated_streams():
    ranks.run(2, same_as_averaging, list(CASES)[1:4], simulate=True)


def _too_tight(rank, world):
    run = Run(rank, world, {"shard": "parameters", "memory_limit_bytes": 2 * LAYER_BYTES})
    with quick_plans(), pytest.raises(fc.FusedCommError, match=r"largest layer \('blocks.0.exp"):
        _train(run, "experts in any order, and again")

    run = Run(rank, world, {"shard": "parameters", "memory_limit_bytes": LAYER_BYTES})
    with quick_plans(), pytest.raises(fc.MismatchError, match="the first steps did not show"):
        model, optimizer = run.build(Model)
        for step in range(STEPS):
            model(run.batch(step), [1, 0] if step == 6 and rank else [0, 1]).backward()
            optimizer.step()
    assert step == 6


def test_what_the_memory_limit_cannot_serve_is_refused_on_every_rank():
    ranks.run(2, _too_tight)


class Listed(nn.Module):
    """One call covers all its weights, which must still come and go one by one."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) for _ in range(8))

    def forward(self, x):
        for weight in self.weights:
            x = (x @ weight.t()).tanh() @ weight
        return x


def test_weights_that_one_module_uses_in_turn_are_not_whole_together():
    run = Run(0, 1, {"shard": "parameters", "memory_limit_bytes": LAYER_BYTES})
    with quick_plans():
        run.train(*run.build(Listed), steps=range(6))
    assert (
        training_state(run.model).schedule.prefetcher.unsharded.peak_bytes
        == run.model.weights[0].nbytes
    )


WRITES = [
    lambda weight: weight[-1].zero_(),
    lambda weight: weight[-1].data.zero_(),
    lambda weight: weight.detach().numpy()[-1].fill(0),
    lambda weight: weight.view(torch.int32).chunk(2)[1].data.zero_(),
]


def _written(rank, world):
    for write, steps in zip([*WRITES, None], (0, 5, 0, 5, 5)):
        run = Run(rank, world, {"shard": "parameters", "memory_limit_bytes": LAYER_BYTES})
        with quick_plans():
            model, optimizer = run.build(lambda: nn.Sequential(*(_linear() for _ in range(3))))
            run.train(model, optimizer, steps=range(steps))
        kept, write = [], torch.no_grad()(write) if write else None
        if write:
            model[0].register_forward_hook(lambda m, *_, w=write: [w(m.weight), None][1])
        else:  # The view outlasts the weight's time.
            model[0].register_forward_hook(lambda m, *_, k=kept: k.append(m.weight[-1]))
            model[2].register_forward_hook(lambda *_, k=kept: [k.pop().data.zero_(), None][1])
        with pytest.raises(fc.FusedCommError, match=r"'0\.weight' was written during a pass"):
            run.train(model, optimizer, steps=[steps])


def test_a_write_through_a_view_stops_every_rank_before_the_step():
    ranks.run(2, _written)
