"""Times whole passes of stock DDP at each bucket size, with backward running beside the link."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from ..planning.profile import Parameter, Profile
from .fusion import Tick
from .together import gather, slowest
from .train import Workload
from .turns import Timing, in_turns

_UNIT_SIDE, _UNIT_CYCLES = 96, 20_000  # A unit of work takes some tens of microseconds.
_UNITS_TIMED = 300


def sweep(
    workload: Workload,
    sizes: Sequence[int],
    device: torch.device,
    rounds: int,
    tick: Tick = lambda _: None,
) -> dict[int | None, Timing]:
    """Forward and backward on the slowest rank, by bucket size. None is DDP's default.

    All wrappers share the one model. Each reduces only in the passes that it has begun.
    """
    model = workload.model
    model.zero_grad()
    workload.loss(model).backward()
    unused = any(gather(any(p.grad is None for p in model.parameters() if p.requires_grad)))

    def run(wrapper: nn.Module) -> None:
        model.zero_grad()
        workload.loss(wrapper).backward()

    settings, calls = [None, *sizes], {}
    for size in settings:
        cap: Any = size and size / 2**20
        wrapper = DistributedDataParallel(model, bucket_cap_mb=cap, find_unused_parameters=unused)
        calls[str(size)] = functools.partial(run, wrapper)
        calls[str(size)]()  # It then rebuilds its buckets, in the order of the gradients.
    turns = len(calls) * (1 + rounds * (2 if device.type == "cuda" else 1))
    done = iter(range(turns))

    def before() -> None:
        tick(next(done, turns) / turns)
        dist.barrier()

    results = in_turns(calls, device, rounds=rounds, warmup=1, before=before)
    timings = slowest({name: result.wall for name, result in results.items()})
    return dict(zip(settings, timings.values()))


def rehearsal(profile: Profile, gradients: Sequence[Parameter], device: torch.device) -> Workload:
    """For a model that cannot be run: one that yields such gradients, at the profile's times."""
    model = _Rehearsal(profile, gradients, device)

    def run() -> None:
        model.zero_grad()
        model().backward()

    run()
    # Writing the gradients is part of the profile's time.
    idle = profile.forward_seconds + profile.backward_seconds - _seconds(run, device)
    unit = _seconds(functools.partial(model.work, _UNITS_TIMED), device) / _UNITS_TIMED
    model.units = max(idle, 0.0) / unit
    return Workload(model, lambda wrapper: wrapper(None), nn.Module.children)


class _Rehearsal(nn.Module):
    def __init__(
        self, profile: Profile, gradients: Sequence[Parameter], device: torch.device
    ) -> None:
        super().__init__()
        self.units = 0.0  # Of work in both passes.
        self.weights = nn.ParameterList(
            torch.zeros(p.numel, dtype=getattr(torch, p.dtype), device=device) for p in gradients
        )
        self._square = torch.zeros(_UNIT_SIDE, _UNIT_SIDE, device=device)
        total = profile.forward_seconds + profile.backward_seconds or 1.0
        self._forward = profile.forward_seconds / total
        # For each gradient, the last first: which it is, and the share of the work before it.
        readies = sorted(((p.ready / total, -at) for at, p in enumerate(gradients)), reverse=True)
        self._stages = [(-at, ready) for ready, at in readies]

    def forward(self, nothing: None = None) -> torch.Tensor:
        self.work(round(self._forward * self.units))
        marks = [*(round(ready * self.units) for _, ready in self._stages), 0]
        chain = self._square.new_zeros(())
        for (index, _), mark, earlier in zip(self._stages, marks, marks[1:]):
            work = functools.partial(self.work, mark - earlier)
            chain = _Stage.apply(chain, self.weights[index], work)
        return chain

    def work(self, units: int) -> None:
        """On a CPU it is real, since gloo has to share the cores with it."""
        if self._square.is_cuda:
            return _torch.hold_stream(units * _UNIT_CYCLES)
        for _ in range(units):
            self._square.mm(self._square)


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, chain: torch.Tensor, weight: torch.Tensor, work: Callable[[], None]
    ) -> torch.Tensor:
        ctx.weight, ctx.work = weight, work
        return chain.view_as(chain)

    @staticmethod
    def backward(ctx: Any, chain: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        ctx.work()
        return chain, torch.zeros_like(ctx.weight), None


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    return in_turns({"": call}, device, rounds=3, warmup=0)[""].wall.median
