"""What each rank holds, and models that are never whole."""

import pytest
import torch
from torch import nn

import fusedcomm as fc
from fusedcomm.measure.memory import PeakMemory
from fusedcomm.training.api import trainer_of
from tests.support import ranks
from tests.training.harness import MODES, Run, assert_same, outcome, quick_plans
from tests.training.loops import Language

WIDTH, LAYERS = 128, 24
LAYER_BYTES = 4 * (WIDTH + 1) * WIDTH
MODEL_BYTES = LAYERS * LAYER_BYTES


def _deep():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def _on_meta(make):
    with torch.device("meta"):
        return make()


def _peak(rank, world, shard):
    """Of everything, from before the model is made."""
    run = Run(rank, world, {"shard": shard})
    with quick_plans(), PeakMemory(torch.device("cpu")) as memory:
        model = _on_meta(_deep) if shard == "parameters" else _deep()
        optimizer = torch.optim.AdamW(model.parameters())
        run.train(run.wrap(model, optimizer), optimizer, 1, WIDTH, steps=range(6))
    state = sum(
        each.nbytes for own in optimizer.state.values() for each in own.values() if each.dim()
    )
    return state / MODEL_BYTES, memory.peak_bytes / MODEL_BYTES


@pytest.mark.parametrize("world", [2, 4])
def test_memory_falls_with_the_world_size(world):
    state, _ = ranks.run(world, _peak, "optimizer")[0]
    assert state == 2 / world
    for state, peak in ranks.run(world, _peak, "parameters"):
        assert state == 2 / world
        # Weights, gradients and two moments; then the prefetch window and what is in flight.
        assert peak < 4 / world + 12 / LAYERS


def _limited(rank, world):
    regathered = []
    for layers in (1, 6, LAYERS):
        run = Run(rank, world, {"shard": "parameters", "memory_limit_bytes": layers * LAYER_BYTES})
        with quick_plans():
            run.train(*run.build(_deep), 1, WIDTH, steps=range(6))
        assert trainer_of(run.model).wholes.peak_bytes <= layers * LAYER_BYTES
        plan = fc.plan_of(run.model)
        regathered.append(sum(plan.nbytes(op) for op in plan.operations if op.kind == "regather"))
        run.close()
    assert regathered[0] > regathered[1] > regathered[2] == 0


def test_the_limit_bounds_prefetch_and_spare_memory_saves_regathers():
    ranks.run(2, _limited)


class Initialized(Language):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.positions)
        self.frozen.weight.data.mul_(0.5)  # A parent edits what its child has drawn.


def _meta(rank, world):
    torch.manual_seed(rank)
    model = _on_meta(Initialized)
    run = Run(rank, world, MODES["parameters"])
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    with quick_plans():
        run.wrap(model, optimizer)
    start = fc.state_dict(model)["model"]

    torch.manual_seed(0)
    plain = _on_meta(Initialized).to_empty(device="cpu")
    plain.head.weight = plain.embed.weight
    torch.manual_seed(0)
    _on_meta(Initialized)
    plain.apply(lambda m: getattr(m, "reset_parameters", getattr(m, "_reset_parameters", int))())
    torch.testing.assert_close(start, plain.state_dict(), rtol=0, atol=0)

    def loop(other):
        other_optimizer = torch.optim.SGD(plain.parameters(), 0.02)
        other.train(
            other.wrap(plain, other_optimizer, find_unused_parameters=True), other_optimizer, 2, 5
        )

    run.train(model, optimizer, 2, 5)
    assert_same(run.result(), outcome(loop, rank, world, None)[0])


def test_a_model_on_the_meta_device_starts_as_rank_0_would_initialize_it():
    ranks.run(3, _meta)


def test_what_nothing_initializes_is_named():
    model = _on_meta(Language)
    with pytest.raises(fc.InputError, match="'positions' is on the meta device, and nothing"):
        fc.parallelize(model, torch.optim.SGD(model.parameters()), "parameters")
    model = _on_meta(Language)

    def init(module):
        for parameter in module.parameters(recurse=False):
            nn.init.constant_(parameter, 0.25)

    fc.parallelize(model, torch.optim.SGD(model.parameters()), "parameters", init=init)
    assert all(each.eq(0.25).all() for each in fc.state_dict(model)["model"].values())
