"""With stock torch, the stand-in gives the values that the CPU gives."""

import copy

import pytest
import standin
import torch
import torch.distributed as dist
from torch import nn

from tests.support import ranks
from tests.support.gpus import on_gpus

PAUSE = 10**9  # Half a second.


def train(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("busy", [False, True])
def test_a_model_trains_as_on_the_cpu(busy):
    model = nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 2))
    batches = torch.randn(5, 3, 8)
    twin, on_device = copy.deepcopy(model).cuda(), batches.cuda()
    before = standin.counters()
    if busy:
        torch.cuda._sleep(PAUSE)
    weights = train(twin, on_device)
    assert standin.counters()["sync"] == before["sync"]
    assert (standin.counters()["deferred"] > before["deferred"]) == busy
    torch.testing.assert_close(weights, train(model, batches), check_device=False)


def _ddp(rank, world, device):
    def make(norm):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 4, bias=False), norm(4), nn.Tanh(), nn.Linear(4, 2))

    batches = torch.randn(5, 6, 8)
    wrapped = nn.parallel.DistributedDataParallel(make(nn.SyncBatchNorm).to(device))
    weights = train(wrapped, batches.chunk(world, dim=1)[rank].to(device))
    torch.testing.assert_close(
        weights, train(make(nn.BatchNorm1d), batches), check_device=False, atol=1e-4, rtol=1e-4
    )
    assert standin.counters()["nccl"] > 5 and standin.contexts() == [rank]


def _on_nccl_alone(rank, world):
    torch.cuda.set_device(rank)
    _ddp(rank, world, torch.device("cuda", rank))


def test_ddp_over_nccl_matches_one_cpu_process():
    ranks.run(2, _on_nccl_alone, backend="nccl")


def _reductions(rank, world, device):
    ops = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
    for dtype in torch.int8, torch.uint8, torch.int64, torch.bfloat16, torch.float64:
        rows = torch.tensor([[-3, 100, 7], [5, -128, 9]]).to(dtype)
        for name, combine in ops.items():
            dist.all_reduce(own := rows[rank].to(device), getattr(dist.ReduceOp, name))
            assert torch.equal(own.cpu(), combine(*rows)), (dtype, name)
    dist.all_reduce(own := torch.tensor(60000.0, device=device).half(), dist.ReduceOp.AVG)
    assert own.item() == 60000  # The sum would overflow.


def test_reductions_wrap_and_compare_as_their_type_does():
    on_gpus("nccl", _reductions)


def test_a_graph_replays_work_from_two_streams():
    x, side, graph = torch.ones(3, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.mul_(3)
        torch.cuda.current_stream().wait_stream(side)
    assert x.tolist() == [1] * 3
    graph.replay()
    graph.replay()
    assert x.tolist() == [21] * 3
