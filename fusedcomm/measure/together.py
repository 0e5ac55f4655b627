"""What ranks that measure together have to share: failures, times and the machine's memory."""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import FusedCommError, InputError
from ..transport.backends.select import gather_json
from ..transport.peers import Peers, by_value
from ..units import format_bytes
from .turns import Timing


class SharedError(InputError):
    """Every rank raises it at the same point with the same text, so one of them can report it."""


def gather(value: object) -> list[Any]:
    return gather_json(Peers.of(None), value)


@contextlib.contextmanager
def all_or_none() -> Iterator[None]:
    """If this block, which must not communicate, fails on any rank, all raise SharedError."""
    problem = None
    try:
        yield
    except (FusedCommError, torch.OutOfMemoryError) as error:
        problem = str(error)
    problems = gather(problem)
    if failed := [rank for rank, each in enumerate(problems) if each is not None]:
        if len(failed) == len(problems):
            raise SharedError(problems[0])
        raise SharedError(by_value([problems[rank] for rank in failed], failed))


def slowest(timings: Mapping[str, Timing]) -> dict[str, Timing]:
    """Each round's time on the rank that took longest in that round."""
    ranks = gather([timing.samples for timing in timings.values()])
    return {name: Timing(tuple(map(max, zip(*own)))) for name, own in zip(timings, zip(*ranks))}


def require_memory(nbytes: int, device: torch.device, what: str) -> None:
    """Refuse what cannot fit. On the CPU an allocation would succeed, and the kernel kill us."""
    place = [socket.gethostname(), "cpu"]
    if device.type == "cuda":  # Under a launcher that shows each rank one GPU, all have index 0.
        place[1] = str(torch.cuda.get_device_properties(device).uuid)
    sharers = gather(place).count(place)
    with all_or_none():
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _free_host_bytes()
        if nbytes * sharers > free:
            raise InputError(
                f"{what} needs about {format_bytes(nbytes)} on each rank, but {device} has "
                f"{format_bytes(free)} free for {sharers} rank{'s' * (sharers > 1)}"
            )


def _free_host_bytes() -> int:
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError, IndexError):
        free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    with contextlib.suppress(OSError, ValueError):  # A container's limit, or the word "max".
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free
