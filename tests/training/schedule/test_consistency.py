"""What ranks must do alike: the plan under determinism, launches on NCCL, edits, and replicas."""

import gc
import itertools
import tracemalloc
from unittest import mock

import pytest
import torch
from torch import nn, optim

import fusedcomm as fc
from fusedcomm.runtime import probe
from fusedcomm.training.api import training_state
from fusedcomm.training.autotune import replanning
from fusedcomm.transport.streams import Moment
from tests.support import ranks
from tests.support.streams import maybe_simulated
from tests.training.harness import MODES, Net, Run, quick_plans


def _planned(shard, slowness):
    """On a machine whose clock and link are off by that factor, and more so as time goes on."""
    clock, run = itertools.count(1), Run(0, 1, {"shard": shard, "overlap_forward": True})
    with (
        mock.patch.object(probe, "measure", lambda *_: probe.Speed(slowness, 1e6 / slowness, 0)),
        mock.patch.object(Moment, "seconds_since", lambda *_: slowness * next(clock)),
        mock.patch.object(replanning.Voter, "_pace_has_changed", lambda _: True),
    ):
        run.train(*run.build(), steps=range(5))
        plan = fc.plan_of(run.model)
        run.train(run.model, run.optimizer, steps=range(14))
    assert fc.plan_of(run.model) is plan
    return fc.profile_of(run.model), plan, run.close()


def _deterministic(rank, world):
    torch.use_deterministic_algorithms(True)
    for shard in ("none", "parameters"):
        assert _planned(shard, 1e-4) == _planned(shard, 1.0)


def test_with_deterministic_algorithms_no_clock_decides_the_plan():
    ranks.run(1, _deterministic)


@pytest.mark.parametrize("shard", ["none", "parameters"])
def test_evaluation_before_the_first_plan_leaks_nothing(shard):
    run = Run(0, 1, {"shard": shard})
    with quick_plans():
        model, _ = run.build(lambda: nn.Sequential(nn.Linear(6, 6)))
    batch = run.batch(0)
    with torch.no_grad():
        model(batch), model[0](batch)
        tracemalloc.start()
        for module in [model] * 300 + [model[0]] * 300:
            module(batch)
    gc.collect()
    kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/recorder.py")])
    tracemalloc.stop()
    assert sum(trace.size for trace in kept.traces) < 3000
    run.close()


def _trained(rank, world, options, steps, make=Net):
    run = Run(rank, world, options)
    with quick_plans():
        run.train(*run.build(make, lambda ps: optim.SGD(ps, 0.1)), steps=range(steps))
    return run, run.model, run.optimizer


class Renormed(nn.Embedding):
    def __init__(self):
        super().__init__(40, 3, max_norm=0.1)

    def forward(self, x):
        return super().forward((x.abs() * 20).long() % 40)


def _parting(rank, world):
    run, model, optimizer = _trained(rank, world, MODES["optimizer, overlap"], 5)
    with torch.no_grad():  # As for a rank that evaluates an average of the weights.
        model.out.weight.neg_().neg_() if rank else model.first.bias.mul_(1)
    with fc.gathered(model.out), torch.no_grad():
        model.out.bias.add_(rank)
    run.train(model, optimizer, steps=[5])
    before = model.first.weight.tolist()
    model.out.weight.data[0, 0] += rank  # That element is in the other rank's shard.
    with pytest.raises(fc.MismatchError, match=r"'out\.weight' was not edited alike.* step 7"):
        run.train(model, optimizer, steps=[6])
    assert model.first.weight.tolist() == before

    with pytest.warns(match="'weight' differs between the ranks"):
        _trained(rank, world, MODES["optimizer"], 9, Renormed)

    run, model, optimizer = _trained(rank, world, MODES["parameters"], 6)
    optimizer.param_groups[0]["lr"] += rank
    with pytest.raises(fc.MismatchError, match="differ between the ranks at step 7"):
        run.train(model, optimizer)


def test_one_rank_s_edit_stops_all_before_the_step_that_the_error_names():
    ranks.run(2, _parting)


def _replicas(rank, world):
    options = {"shard": "parameters", "shard_ranks": 2, "drift": "error"}
    run, model, optimizer = _trained(rank, world, options, 17)
    optimizer.param_groups[0]["params"][1].data[0] += rank == 3
    with pytest.raises(fc.MismatchError, match=r"'out\.weight' differs between the ranks"):
        run.train(model, optimizer, steps=range(17))


def test_replicas_of_a_shard_are_compared():
    ranks.run(4, _replicas)


class Marked(torch.autograd.Function):
    """In place of SyncBatchNorm: where it would make its collective, it calls `note`."""

    @staticmethod
    def forward(ctx, x, gain, note):
        ctx.note = note
        return x + gain

    @staticmethod
    def backward(ctx, gradient):
        ctx.note()
        return gradient, gradient.sum(0), None


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.gains = nn.ParameterList(torch.zeros(6) for _ in range(4))

    def forward(self, x, skipped, note):
        for at, (layer, gain) in enumerate(zip(self.layers, self.gains)):
            x = Marked.apply(x if at == skipped else layer(x), gain, note)
        return x


def launches_between_collectives(rank, world, simulate=False, device="cpu"):
    counts = []
    for seed, shard in enumerate(["none", "none", "optimizer", "parameters"]):
        run = Run(rank, world, {"shard": shard}, device)
        with quick_plans(seed), maybe_simulated(simulate, rank):
            model, optimizer = run.build(Skipping)
            replay = training_state(model).queue
            for step in range(9):
                skipped, began = step - 5 if rank else None, replay.count
                note = lambda: counts.append(replay.count - began)  # noqa: B023, E731
                model(run.batch(step), skipped, note).sum().backward()
                optimizer.step(), optimizer.zero_grad()
            run.close()
    return counts


def test_a_rank_that_skips_a_layer_late_launches_where_the_others_do():
    first, second = ranks.run(2, launches_between_collectives, simulate=True)
    assert first == second and len(set(first[16:36] + first[52:72])) > 2
