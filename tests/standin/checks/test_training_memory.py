"""What training holds on the device by torch's own count, and what it asks of the host."""

import pytest
import standin
import torch
from torch import nn

import fusedcomm as fc
from fusedcomm.planning.simulate import simulate
from tests.standin.checks.test_subgroups import join
from tests.support import ranks
from tests.support.gpus import on_gpus
from tests.training import generator
from tests.training.harness import MODES, Run, quick_plans
from tests.training.loops import Branches

WIDTH, LAYERS = 256, 24
MODEL_BYTES = 4 * LAYERS * (WIDTH + 1) * WIDTH


def _peak(rank, world, folder, options):
    """In model sizes, and as predicted. The host is a whole step ahead of the device."""
    device = join(rank, world, folder)
    run = Run(rank, world, {**options, "timeout": 300}, device)
    with quick_plans():
        model, optimizer = run.build(
            lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        )
        batch = run.batch(0, 1, WIDTH)
        run.batch = lambda *_: batch
        run.train(model, optimizer, steps=range(4))
    torch.cuda.synchronize()
    observing = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda._sleep(4 * 10**9)
    run.train(model, optimizer, steps=range(2))
    fc.synchronize(model)
    torch.cuda.synchronize()
    overlap = options.get("overlap_forward", False)
    predicted = simulate(fc.plan_of(model), fc.profile_of(model), overlap_forward=overlap)
    peaks = observing, torch.cuda.max_memory_allocated(), predicted.peak_bytes
    return [each / MODEL_BYTES for each in peaks]


@pytest.mark.parametrize(
    "mode",
    [pytest.param(m, marks=() if m == "optimizer, overlap" else pytest.mark.full) for m in MODES],
)
def test_the_peak_on_four_ranks_is_the_planner_s(mode, tmp_path):
    results = ranks.run(4, _peak, tmp_path, MODES[mode], backend=None)
    observing, steady, predicted = map(max, zip(*results))
    print(f"{mode}: first steps {observing:.2f}, steady {steady:.2f}, predicted {predicted:.2f}")
    assert steady == pytest.approx(predicted, rel=0.1)
    assert "optimizer" not in mode or max(observing, steady) <= 3.2


def _unused(rank, world, device):
    for options in MODES.values():
        run = Run(rank, world, options, device)
        with quick_plans():
            model, optimizer = run.build(Branches)
            batch = run.batch(0)
            for step in range(9):
                if step == 6:
                    before = standin.counters()
                optimizer.zero_grad()
                model(batch, False).sum().backward()
                optimizer.step()
        after = standin.counters()
        assert [after[name] - before[name] for name in ("sync", "blocking copy")] == [0, 0]
        assert model.never.weight.grad is None
        run.close()


def test_an_unused_parameter_costs_no_synchronisation():
    on_gpus("nccl", _unused)


def _captured(rank, world, device):
    for mode in ("replicated, overlap", "parameters"):
        run = Run(rank, world, MODES[mode], device)
        with quick_plans():
            model, optimizer = run.build()
            run.train(model, optimizer, steps=range(5))
        batch = run.batch(0)
        with pytest.raises(fc.InputError, match="cannot be captured"):  # noqa: SIM117
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                model(batch).sum().backward()
        run.train(model, optimizer, steps=range(2))
        run.close()


def test_a_step_says_that_it_cannot_be_captured():
    on_gpus("nccl", _captured)


def _generated(rank, world, device, seeds):
    generator.check(rank, world, seeds, device=device)


@pytest.mark.parametrize(
    "seeds", [range(200, 203), pytest.param(range(203, 223), marks=pytest.mark.full)], ids=str
)
def test_generated_loops(seeds):
    on_gpus("nccl", _generated, seeds)
