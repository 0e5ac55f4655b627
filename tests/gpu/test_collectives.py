"""The collectives and the scheduler on real GPUs, in each arrangement that the machine allows."""

import pytest
import torch

import fusedcomm as fc
from tests.support.data import assert_same, reduced, values
from tests.support.gpus import ARRANGEMENTS, full_except, on_gpus
from tests.support.stress import stress

pytestmark = pytest.mark.gpu


def _blocking(rank, world, device):
    cases = list(
        enumerate([((5, 3), torch.float16), ((70000,), torch.float32), ((9,), torch.int16)])
    )
    tensors = [values(i, rank, *case).to(device) for i, case in cases]
    fc.all_reduce(tensors, bucket_bytes=65536)
    fc.broadcast(tensors, src=world - 1, check=True)
    for tensor, (i, case) in zip(tensors, cases):
        assert_same(tensor.cpu(), reduced([values(i, r, *case) for r in range(world)], "sum"))
    weight = torch.nn.Parameter(torch.ones(4, dtype=torch.float16, device=device))
    weight.grad = torch.full_like(weight, 40000)
    fc.average_gradients([weight, torch.nn.Parameter(weight.detach().clone())])
    assert weight.grad.eq(40000).all()


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_blocking_collectives(arrangement):
    on_gpus(arrangement, _blocking)


def _stress(rank, world, device):
    stress(rank, world, 1, device, partition_bytes=1000, credit_bytes=3000, cases=15)
    stress(rank, world, 2, device, pattern="parameter_server", fusion_bytes="auto", cases=15)


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_scheduler_stress(arrangement):
    on_gpus(arrangement, _stress)


def _slow_producer(rank, world, device):
    side = torch.cuda.Stream(device)
    with fc.Scheduler(timeout=60) as s:
        for step in range(10):
            with torch.cuda.stream(side):
                tensor = torch.zeros(1024, 1024, device=device).t()
                torch.cuda._sleep(20_000_000)
                handle = s.all_reduce(tensor.fill_(step))
            handle.wait()
            assert tensor.eq(step * world).all()


@pytest.mark.parametrize("arrangement", full_except(["nccl"], ARRANGEMENTS))
def test_a_slow_producer_on_another_stream(arrangement):
    on_gpus(arrangement, _slow_producer)
