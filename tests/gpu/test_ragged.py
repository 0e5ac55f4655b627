"""fc.ragged on real GPUs, in each arrangement that the machine allows."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from fusedcomm.ragged import call
from tests.ragged.cases import DTYPES, check_all
from tests.support.gpus import ARRANGEMENTS, on_gpus

pytestmark = pytest.mark.gpu


def test_alone():
    check_all(range(len(DTYPES)), torch.device("cuda", torch.cuda.current_device()))


def _values(rank, world, device):
    check_all(range(len(DTYPES)), device)
    with mock.patch.object(call, "_COPIES_BYTES", 0):
        check_all(range(100, 108), device)
    counts = fc.ragged.offsets(torch.tensor([2], device=device))
    assert (counts.device, counts.tolist()) == (device, list(range(0, 2 * world + 1, 2)))
    for source, target in [(device, torch.device("cpu")), (torch.device("cpu"), device)]:
        whole = torch.arange(100_000, device=source)
        own = fc.ragged.scatter([whole, whole.half()], device=target)
        assert [each.device for each in own] == [target] * 2
        assert torch.equal(own[0].to(source), whole.tensor_split(world)[rank])
    if world > 1:
        with pytest.raises(fc.MismatchError, match="cpu"):
            fc.ragged.all_gather(torch.ones(2, device=device if rank else "cpu"))


def _nccl_alone(rank, world, device):
    group = dist.new_group(backend="nccl")
    check_all(range(12), device, group)
    check_all(range(12, 20), "cpu", group)
    objects = fc.ragged.gather_object(rank, group=group)
    assert objects == (None if rank else list(range(world)))
    fc.barrier(group=group)


def _slow_producer(rank, world, device):
    with torch.cuda.stream(torch.cuda.Stream(device)):
        for step in range(5):
            messages = [torch.zeros(256, 1000 + peer, device=device).t() for peer in range(world)]
            torch.cuda._sleep(20_000_000)
            received = fc.ragged.all_to_all([each.fill_(step + rank) for each in messages])
            assert all(each.eq(step + peer).all() for peer, each in enumerate(received))


@pytest.mark.parametrize("function", [_values, _slow_producer])
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_on_ranks(arrangement, function):
    on_gpus(arrangement, function)


@pytest.mark.parametrize("arrangement", [each for each in ARRANGEMENTS if "nccl" in each])
def test_a_group_without_gloo(arrangement):
    on_gpus(arrangement, _nccl_alone)
