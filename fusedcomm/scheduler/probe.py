"""Measures the link by timing collectives, with all ranks in step."""

import time
from typing import NamedTuple

import torch

from ..transport.collective import Collective, Kind
from .session import Session
from .ticket import Bare

_FIRST_BYTES, _MOST_BYTES = 1 << 20, 64 << 20
_MOST_CPU_BYTES = 16 << 20  # Fresh pages cost more there than the link does.
_LONG_ENOUGH = 0.015  # Seconds for one collective.


class Speed(NamedTuple):
    latency: float
    bytes_per_second: float
    host_seconds: float  # What one collective takes from compute.
    busy: float = 0.0  # The share of a core that the link takes while it runs.


def _run_now(session: Session, collectives: list[Collective], label: str) -> None:
    """Launch and wait for the device. Every rank must be here, with nothing else left to launch."""
    transfers = [Bare(session, collective, label) for collective in collectives]
    for transfer in transfers:
        session.launch(transfer)
    transfers[-1].wait_complete()


def measure(session: Session, device: torch.device, kind: Kind = "all_reduce") -> Speed:
    """The same on every rank. Bytes count the whole buffer, not a shard."""
    world = session.peers.world
    if world == 1:
        return Speed(0.0, 1e15, 0.0)

    def seconds(nbytes: int, count: int) -> float:
        """Per collective, with `count` of them launched back to back."""
        rows = torch.zeros(
            count, world, max(nbytes // 4 // world, 1), dtype=torch.float32, device=device
        )
        if kind == "all_reduce":
            collectives = [Collective(kind, each.view(-1)) for each in rows]
        else:
            collectives = [Collective(kind, each[0].clone(), each) for each in rows]
        began = time.perf_counter()
        _run_now(session, collectives, "a measurement of the link")
        return (time.perf_counter() - began) / count

    def slowest(value: float) -> float:
        shared = torch.tensor([round(value * 1e9)], device=device)
        _run_now(session, [Collective("all_reduce", shared, op="max")], "a measurement of the link")
        return int(shared) / 1e9

    seconds(4, 1)  # Connects, and brings the ranks into step.
    clock = time.process_time if device.type == "cpu" else time.thread_time
    began = clock()
    latency = min(seconds(4, 4) for _ in range(3))
    host_seconds = slowest((clock() - began) / 12)
    latency = slowest(latency)
    nbytes, most = _FIRST_BYTES, _MOST_CPU_BYTES if device.type == "cpu" else _MOST_BYTES
    while (took := slowest(seconds(nbytes, 2))) < _LONG_ENOUGH and nbytes < most:
        nbytes *= 4
    cpu, wall = time.process_time(), time.perf_counter()
    took = min(took, *(slowest(seconds(nbytes, 2)) for _ in range(3)))  # Noise only ever adds.
    busy = slowest((time.process_time() - cpu) / (time.perf_counter() - wall))
    return Speed(latency, nbytes / max(took - latency, took / 2), host_seconds, min(busy, 1.0))
