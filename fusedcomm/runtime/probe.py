"""Measures the link by timing collectives, with all ranks in step."""

import functools
import time
from typing import NamedTuple

import torch

from ..codecs.base import Codec
from ..codecs.cast import EXACT
from ..errors import DeadlineError
from ..transport import streams
from ..transport.collective import Collective, Kind
from ..transport.routes import Route
from .session import Session
from .work import FlatWork

_FIRST_BYTES, MOST_BYTES = 1 << 20, 64 << 20
_MOST_CPU_BYTES = 16 << 20  # Fresh pages cost more there than the link does.
_LONG_ENOUGH = 0.015  # Seconds for one collective.
_LABEL = "a measurement of the link"


class Speed(NamedTuple):
    latency: float
    bytes_per_second: float
    host_seconds: float  # What one collective takes from compute.
    busy: float = 0.0  # The share of a core that the link takes while it runs.


def measure(
    session: Session,
    device: torch.device,
    kind: Kind = "all_reduce",
    route: Route | None = None,
    largest_bytes: int = MOST_BYTES,
    codec: Codec = EXACT,
) -> Speed:
    """The same on every rank. Bytes count the whole buffer in fp32, before any `codec`.

    Every rank must be here, with nothing else left to launch. On the CPU, where this takes long,
    it stops at the first size that covers the `largest_bytes` that will be sent.
    """
    world = session.peers.world
    if world == 1:
        return Speed(0.0, 1e15, 0.0)

    collective = functools.partial(
        _pattern, kind, codec, route or Route(session.peers.rank, world), device
    )

    def seconds(nbytes: int, count: int, lead_bytes: int) -> float:
        timed = [collective(nbytes) for _ in range(count)]
        return _time(session, timed[0] if lead_bytes == nbytes else collective(lead_bytes), timed)

    def slowest(value: float) -> float:
        shared = torch.tensor([round(value * 1e9)], device=device)
        _launch(session, Collective("all_reduce", shared, op="max")).wait_complete()
        return int(shared) / 1e9

    seconds(4, 1, 4)  # Connects, which is no cost of a collective.
    on_cpu = device.type == "cpu"
    clock = time.process_time if on_cpu else time.thread_time
    began = clock()
    latency = min(seconds(4, 4, 4) for _ in range(3))
    host_seconds = slowest((clock() - began) / 15)
    latency = slowest(latency)
    nbytes, most = _FIRST_BYTES, min(_MOST_CPU_BYTES, largest_bytes) if on_cpu else MOST_BYTES
    # NCCL picks an algorithm by size, and stalls to connect each at first use. The lead takes that.
    while (took := slowest(seconds(nbytes, 2, nbytes))) < _LONG_ENOUGH and nbytes < most:
        nbytes *= 4
    on_stream = streams.runtime(device) is not None
    # A shaped link lets a burst through after a pause. The lead uses that up.
    lead_bytes = nbytes if on_stream else _FIRST_BYTES // 2
    cpu, wall = time.process_time(), time.perf_counter()
    # Noise only ever adds.
    took = min(took, *(slowest(seconds(nbytes, 2, lead_bytes)) for _ in range(3)))
    busy = slowest((time.process_time() - cpu) / (time.perf_counter() - wall))
    # `latency` has the host's time to launch in it, which a long lead has kept out of `took`.
    fixed = min(latency, slowest(seconds(4, 2, nbytes))) if on_stream else latency
    return Speed(latency, nbytes / max(took - fixed, took / 2), host_seconds, min(busy, 1.0))


def _pattern(
    kind: Kind, codec: Codec, route: Route, device: torch.device, nbytes: int
) -> Collective:
    count = route.world if kind == "all_reduce" else route.shards
    rows = torch.zeros(count, max(nbytes // 4 // count, 1), dtype=torch.float32, device=device)
    if kind == "all_reduce":
        return codec.rehearsal(route, rows)
    if kind == "all_gather":
        return route.all_gather(rows)
    return route.reduce_scatter(rows[0].clone(), rows)


def _launch(session: Session, collective: Collective) -> FlatWork:
    work = FlatWork(session, collective, _LABEL)
    session.launch(work)
    return work


def _time(session: Session, lead: Collective, timed: list[Collective]) -> float:
    """Seconds for each of `timed`, launched back to back, by the device's own clock.

    The clock starts when `lead` ends. That brings the ranks into step, and on a GPU lets the host
    launch the rest meanwhile.
    """
    device = lead.local.device
    _launch(session, lead).wait()
    began = streams.Moment(device)
    last = [_launch(session, collective) for collective in timed][-1]
    last.wait()
    ended = streams.Moment(device)
    last.wait_complete()
    if not ended.wait(session.timeout):
        raise DeadlineError(f"timeout: {_LABEL} did not finish within {session.timeout:g} s")
    return ended.seconds_since(began) / len(timed)
