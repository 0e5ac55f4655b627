"""NCCL ranks start, train and name a fault whatever the host's name resolves to."""

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from tests.support import ranks
from tests.training.harness import MODES, Run, quick_plans
from tests.training.test_blame import error_of
from tests.transport.control.test_network import NAMES, become_a_machine, skip_without_namespaces


def _train(rank, world, folder, name, own_group):
    become_a_machine(rank, folder, name, apart=False)  # The stand-in's NCCL crosses no network.
    if own_group:
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
    run = Run(rank, world, {**MODES["optimizer"], "timeout": 60}, fc.init(timeout=120))
    assert "cuda:nccl" in dist.get_backend_config()
    with quick_plans(0):
        model, optimizer = run.build()
        batch = run.batch(0)
        run.batch = lambda *_: batch  # An upload would block the host behind the lost collective.
        run.train(model, optimizer, steps=range(2))
    fc.barrier()
    torch.cuda.synchronize()
    if rank:
        ranks.die()
    return error_of(lambda: run.train(model, optimizer, steps=[0]))


@pytest.mark.parametrize(
    ("name", "own_group"),
    [
        (NAMES[1], False),
        pytest.param(NAMES[0], False, marks=pytest.mark.full),
        *(pytest.param(name, True, marks=pytest.mark.full) for name in NAMES),
    ],
)
def test_a_name_that_leads_nowhere(name, own_group, tmp_path):
    skip_without_namespaces()
    said, _ = ranks.run(2, _train, tmp_path, name, own_group, lost=[1], backend=None, deadline=150)
    assert said.startswith(f"rank 1 has died [host {name}, step 2, last operation: "), said
