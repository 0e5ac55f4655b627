"""Training's memory across streams, and its launch order, on torch's own allocator and NCCL."""

import gc
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.gpus import on_gpus
from tests.training.harness import MODES, Net, Run, compare, quick_plans
from tests.training.loops import Loop, Synchronized


def _dropped(rank, world, device):
    run = Run(rank, world, MODES["optimizer, overlap"], device)
    with quick_plans():
        run.train(*run.build(), steps=range(5))
    run.model(run.batch(0)).sum().backward()
    torch.cuda.synchronize()
    if rank:
        torch.cuda._sleep(4 * 10**9)  # Rank 0's gathers wait for this.
    run.optimizer.step()
    del run
    gc.collect()
    fresh = [torch.zeros(64, device=device) for _ in range(60)]
    torch.cuda.synchronize()
    assert not torch.cat(fresh).any()


def test_a_model_that_is_dropped_keeps_its_memory_until_its_gathers_end():
    on_gpus("nccl", _dropped)


class Viewing(nn.Sequential):
    """A view of a weight outlives the call that made it."""

    def forward(self, x):
        self.side = getattr(self, "side", None) or torch.cuda.Stream()
        for number, layer in enumerate(self):
            if number % 2:
                self.side.wait_stream(torch.cuda.current_stream())
                x.record_stream(self.side)
                with torch.cuda.stream(self.side):
                    view = layer.weight.T
                    torch.cuda._sleep(10**8)
                    x = x @ view
                    del view
                filler = [torch.zeros_like(x[:1].expand(6, 6)) for _ in range(4)]
                torch.cuda.current_stream().wait_stream(self.side)
                x.record_stream(torch.cuda.current_stream())
                del filler
            else:
                x = layer(x)
        return x


def _viewing(rank, world, device):
    run = Run(rank, world, {"shard": "parameters", "memory_limit_bytes": 400}, device)
    with quick_plans():
        model, optimizer = run.build(lambda: Viewing(*(nn.Linear(6, 6, False) for _ in range(6))))
        run.train(model, optimizer, steps=range(5))
    with torch.no_grad():
        model(run.batch(0))
    torch.cuda.synchronize()


def _buffers_on_a_side_stream(rank, world, device):
    run, side = Run(rank, world, MODES["replicated, overlap"], device), torch.cuda.Stream()
    with quick_plans():
        model, optimizer = run.build(lambda: nn.Sequential(Net(), nn.BatchNorm1d(3)))
        run.train(model, optimizer, steps=range(5))
    batch = run.batch(0)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.no_grad():
        torch.cuda._sleep(10**9)
        model.eval()(batch)
    fresh = [torch.zeros(8, device=device) for _ in range(60)]
    torch.cuda.synchronize()
    assert not torch.cat(fresh).any()


@pytest.mark.parametrize("function", [_viewing, _buffers_on_a_side_stream])
def test_memory_that_another_stream_uses_is_not_reused_under_it(function):
    on_gpus("nccl", function)


class Lopsided(Synchronized):
    def __init__(self):
        super().__init__()
        self.extra = nn.Linear(3, 3)
        # Slow enough for the search to send `extra` ahead of the collective in backward.
        self.middle.register_full_backward_hook(lambda *_: time.sleep(0.2))

    def forward(self, x):
        return super().forward(x) if dist.get_rank() else self.extra(super().forward(x))


def _lopsided(rank, world, device):
    MODES["mixed"] = {"shard": {"first": "parameters"}}

    def loop(run):
        run.train(*run.build(Lopsided, find_unused_parameters=True), steps=range(6))

    compare(rank, world, Loop(loop, ["mixed"], 1e-5, {}), device=device)


def test_a_layer_that_one_rank_skips_keeps_the_order_of_launches_beside_sharded_weights():
    on_gpus("nccl", _lopsided)
