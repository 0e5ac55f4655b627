"""Times contenders in turns, so that a change in the machine's speed touches all of them alike."""

import gc
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter

import torch

from .. import _torch
from ..errors import InputError

Contenders = Mapping[str, Callable[[], object]]

# More than any GPU's clock, so a pause counted in cycles is never shorter than was asked for.
_CYCLES_PER_SECOND = 3e9


@dataclass(frozen=True)
class Timing:
    """Seconds per call, one sample a round."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range, as a fraction of the median."""
        if len(self.samples) < 2 or not self.median:
            return 0.0
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.median


@dataclass(frozen=True)
class Result:
    """One contender's times. On the CPU the three are the same."""

    wall: Timing  # From the call until its work is done.
    host: Timing  # Until the call returns.
    device: Timing  # What the GPU takes when it never has to wait for the host.


def in_turns(
    contenders: Contenders,
    device: torch.device | str = "cpu",
    *,
    rounds: int = 15,
    calls: int = 1,
    warmup: int = 2,
    before: Callable[[], object] | None = None,
) -> dict[str, Result]:
    """Give each contender one turn of `calls` calls in each round.

    `before` runs untimed ahead of every turn: a barrier, say. The number and order of the calls
    depend on the arguments alone, so ranks that time collectives stay in step. On a GPU each turn
    runs twice, the second time for the device's own time.
    """
    if not contenders or rounds < 1 or calls < 1:
        raise InputError("expected at least one contender, one round and one call")
    device = torch.device(device)
    names = list(contenders)
    for _ in range(warmup):
        for name in names:
            if before:
                before()
            contenders[name]()
    samples: dict[str, list[tuple[float, float, float]]] = {name: [] for name in names}
    collecting = gc.isenabled()
    gc.disable()  # A collection would be charged to whoever happened to be running.
    try:
        for number in range(rounds):
            # Each takes every place in the order, and follows more than one of the others.
            first = number // 2 % len(names)
            order = names[first:] + names[:first]
            for name in reversed(order) if number % 2 else order:
                samples[name].append(_turn(contenders[name], calls, device, before))
    finally:
        if collecting:
            gc.enable()
    return {name: Result(*map(Timing, zip(*turns))) for name, turns in samples.items()}


def speedup(ours: Timing, theirs: Timing) -> float:
    """How many times faster `ours` is: the median over the rounds, each compared within itself."""
    return statistics.median(other / own for own, other in zip(ours.samples, theirs.samples))


def _turn(
    call: Callable[[], object],
    calls: int,
    device: torch.device,
    before: Callable[[], object] | None,
) -> tuple[float, float, float]:
    on_gpu = device.type == "cuda"
    if before:
        before()
    if on_gpu:
        torch.cuda.synchronize(device)
    start = perf_counter()
    for _ in range(calls):
        call()
    host = (perf_counter() - start) / calls
    if not on_gpu:
        return host, host, host
    torch.cuda.synchronize(device)
    wall = (perf_counter() - start) / calls
    if before:
        before()
    return wall, host, _device_time(call, calls, device, head_start=1.5 * host * calls + 1e-4)


def _device_time(
    call: Callable[[], object], calls: int, device: torch.device, head_start: float
) -> float:
    """Hold the stream back while the host queues the calls, which then run back to back."""
    with torch.cuda.device(device):
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        _torch.hold_stream(int(head_start * _CYCLES_PER_SECOND))
        begin.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
    return float(begin.elapsed_time(end)) / 1e3 / calls
