"""What each rank holds, and models that are never whole."""

import ctypes
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import fusedcomm as fc
from fusedcomm.measure.memory import PeakMemory
from fusedcomm.training.api import training_state
from fusedcomm.training.params import unsharded
from tests.support import ranks
from tests.support.streams import simulated
from tests.training.harness import MODES, Run, assert_same, outcome, quick_plans
from tests.training.loops import Language

WIDTH, LAYERS = 512, 24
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
    Run(rank, world, None).train(*Run(rank, world, None).build(), steps=[0])  # Loads torch's code.
    with quick_plans(), PeakMemory(torch.device("cpu")) as memory:
        model = _on_meta(_deep) if shard == "parameters" else _deep()
        optimizer = torch.optim.AdamW(model.parameters())
        run.train(run.wrap(model, optimizer), optimizer, 1, WIDTH, steps=range(6))
    state = sum(
        each.nbytes for own in optimizer.state.values() for each in own.values() if each.dim()
    )
    window = fc.plan_of(model).memory_limit_bytes or 0
    return state / MODEL_BYTES, memory.peak_bytes / MODEL_BYTES, window / MODEL_BYTES


@pytest.mark.parametrize("world", [2, 4])
def test_memory_falls_with_the_world_size(world):
    state, *_ = ranks.run(world, _peak, "optimizer")[0]
    assert state == 2 / world
    for state, peak, window in ranks.run(world, _peak, "parameters"):
        assert state == 2 / world
        # Weights, gradients and two moments; then the window, and buffers in flight each way.
        assert window <= 0.25
        assert 4 / world <= peak < 4 / world + 3 * window + 2 / LAYERS


@pytest.mark.parametrize("shard", ["optimizer", "parameters"])
def test_zero_grad_frees_the_shards_of_the_gradients(shard):
    run = Run(0, 1, {"shard": shard})
    with quick_plans():
        run.train(*run.build())
    gradients = [weakref.ref(each.grad) for each in run.optimizer.param_groups[0]["params"]]
    run.optimizer.zero_grad()
    assert [each() for each in gradients] == [None] * len(gradients)
    run.close()


def _large_parameters(rank, world):
    def make():
        """In place; strided, so through a buffer; of a size that the ranks do not divide."""
        model = nn.Sequential(*(nn.Linear(*n) for n in [(512, 512), (512, 513), (513, 513)]))
        model[1].weight = nn.Parameter(model[1].weight.detach().t().contiguous().t())
        return model

    def loop(run):
        model, optimizer = run.build(make, lambda ps: torch.optim.SGD(ps, 0.1, 0.9))
        run.train(model, optimizer, 1, WIDTH, steps=range(7))

    expected, _ = outcome(loop, rank, world, None)
    for mode in ("optimizer", "optimizer, overlap", "parameters"):
        actual, said = outcome(loop, rank, world, MODES[mode])
        assert_same(actual, expected, tolerance=0)
        assert not said


def test_large_parameters_that_are_gathered_alone_give_the_weights_of_ddp():
    ranks.run(2, _large_parameters)


def _one_of_two_optimizers(rank, world):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))
    optimizers = [torch.optim.SGD(part.parameters()) for part in (model[:1], model[1:])]
    with quick_plans():
        fc.parallelize(model, optimizers, "optimizer")
    model(torch.ones(1, WIDTH)).sum().backward()
    engine = training_state(model).session.engine
    before = engine.launched_bytes
    optimizers[0].step()
    assert engine.launched_bytes - before == model[0].weight.nbytes


def test_a_step_gathers_only_the_large_parameters_of_its_optimizer():
    ranks.run(2, _one_of_two_optimizers)


def _limited(rank, world):
    regathered = []
    for layers in (1, 6, LAYERS):
        run = Run(rank, world, {"shard": "parameters", "memory_limit_bytes": layers * LAYER_BYTES})
        with quick_plans():
            run.train(*run.build(_deep), 1, WIDTH, steps=range(6))
        assert (
            training_state(run.model).schedule.prefetcher.unsharded.peak_bytes
            <= layers * LAYER_BYTES
        )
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


class Addressed(nn.Linear):
    """Takes addresses first and reads them later, as the launch of a Triton kernel does."""

    def forward(self, x):
        address = self.weight.data_ptr()
        clutter = [torch.full((self.weight.numel(),), 7.0) for _ in range(8)]
        self.read = ctypes.c_float.from_address(address + 16).value, len(clutter)
        return super().forward(x)


def test_an_address_stays_good_until_the_pass_ends():
    run = Run(0, 1, MODES["parameters"])
    model, _ = run.build(lambda: Addressed(6, 200))
    model(run.batch(0))
    assert model.read[0] == fc.state_dict(model)["model"]["weight"][0, 4].item()


def test_autocast_saves_no_copy_of_the_weights():
    run = Run(0, 1, MODES["parameters"])
    model, _ = run.build(_deep)
    with (
        mock.patch.object(unsharded, "_Kept", wraps=unsharded._Kept) as kept,
        torch.autocast("cpu"),
    ):
        model(run.batch(0, 1, WIDTH))
    assert 0 < sum(call.args[0].nbytes for call in kept.call_args_list) < LAYER_BYTES // 2


def test_a_layer_on_another_stream_keeps_its_memory():
    class Forked(nn.Linear):
        def forward(self, x):
            side.wait_stream(gpu.default)
            with gpu.stream(side):
                self.kept = x, super().forward(x)  # Each is used on a stream that is not its own.
            gpu.default.wait_stream(side)
            return self.kept[1].clone()

    with simulated() as gpu:
        side, run = gpu.Stream(), Run(0, 1, {"shard": "parameters", "memory_limit_bytes": "1MB"})
        model, optimizer = run.build(lambda: nn.Sequential(nn.Linear(6, 6), Forked(6, 6)))
        for step in range(6):
            run.train(model, optimizer, steps=[step])
            with torch.no_grad():
                model(run.batch(0))
        side.wait_stream(gpu.default)
        run.close()
