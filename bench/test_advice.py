"""The recommendation of `bench fusion`, tried on stock DDP with the real model.

The advice gets the hard case: it sees only the model's profile, and rehearses that.
"""

import pytest

from bench import models
from bench.ranks import on_ranks, once
from fusedcomm.measure import advice, ddp_steps, network
from fusedcomm.measure.models import record_profile
from fusedcomm.measure.train import Contender
from fusedcomm.measure.turns import speedup
from fusedcomm.measure.wire import fit_link

SIZES = [1 << power for power in (19, 21, 23, 25)]
WIRES = (None, 0.7, 1.5)  # An open link, and two set to these multiples of the compute.


def trials(model):
    workload, found = models.make(model), []
    profile = record_profile(workload)
    for wire in WIRES:
        if wire:
            fit_link(Contender("compute", workload), wire, models.CPU)
        rehearsal = ddp_steps.rehearsal(profile, profile.parameters, models.CPU)
        timings = ddp_steps.sweep(rehearsal, SIZES, models.CPU, rounds=5)
        advised = advice.advise_ddp(timings.pop(None), timings)
        real = ddp_steps.sweep(models.make(model), SIZES, models.CPU, rounds=5)
        chosen, best = real[advised.size], min(real.values(), key=lambda each: each.median)
        loss = speedup(best, chosen) - 1
        cap = f"{advised.size / 2**20:g} MB" if advised.size else "the default"
        gains = f"expected {advised.gain:.2f}x, got {speedup(chosen, real[None]):.2f}x"
        found.append((wire, loss, max(chosen.spread, best.spread), f"{cap}: {gains}"))
    return found


@pytest.mark.parametrize("model", models.UNSEEN)
def test_advice(benchmark, targets, model):
    if obstacle := network.obstacle():
        pytest.skip(obstacle)
    gbit = network.OPEN_BITS_PER_SECOND * 1e-9
    _, [found, _] = once(benchmark, on_ranks, 2, trials, gbit, model=model)
    for wire, loss, noise, detail in found:
        target = f"{model}, wire {wire or 'open'}: behind the best size"
        needed = f"<= 3%, or the spread of {noise:.0%}"
        targets.record(target, needed, f"{loss:.1%}", loss <= max(0.03, noise), detail)
