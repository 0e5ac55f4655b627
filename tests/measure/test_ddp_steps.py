from dataclasses import replace

import torch
import torch.distributed as dist

from fusedcomm.measure import ddp_steps
from fusedcomm.measure.train import Workload
from fusedcomm.planning.builtin import builtin_profile
from tests.support.ranks import run

CPU = torch.device("cpu")


def test_a_rehearsal_spreads_its_work_as_the_profile_does():
    profile = builtin_profile("encoder", world=2, bytes_per_second=1, compute_seconds=0.01)
    gradients = [replace(p, numel=3) for p in profile.parameters[:30]]
    model, done, seen = ddp_steps.rehearsal(profile, gradients, CPU).model, [], {}
    model.units, model.work = 10_000, done.append
    for p, weight in zip(gradients, model.weights):
        weight.register_post_accumulate_grad_hook(lambda _, p=p: seen.update({p: sum(done)}))
    model().backward()
    assert all(abs(seen[p] - 1e6 * (profile.forward_seconds + p.ready)) <= 1 for p in gradients)


def _shared_model(rank, world):
    model = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))
    model.forward = lambda x: model[1](model[0](x))  # The last is unused.
    batch = torch.full((1, 4), float(rank))
    workload = Workload(model, lambda wrapper: wrapper(batch).sum(), None)
    assert list(ddp_steps.sweep(workload, [8, 1 << 20], CPU, rounds=2)) == [None, 8, 1 << 20]
    gradients = [None] * world
    dist.all_gather_object(gradients, model[0].weight.grad)
    assert gradients[0].any() and torch.equal(*gradients)


def test_every_size_really_averages_the_one_model():
    run(2, _shared_model)
