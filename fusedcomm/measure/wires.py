"""What the narrow wires and two levels gain on this link."""

import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ..codecs import registry
from ..codecs.cast import EXACT
from ..collectives.blocking import all_reduce
from ..planning.profile import Parameter
from ..runtime.program_order import ProgramOrderQueue
from ..runtime.session import Session
from ..training.autotune import nodes
from ..transport.peers import Peers
from .together import slowest
from .turns import in_turns, speedup


def gain_of(
    wire: str, parameters: Sequence[Parameter], device: torch.device, rounds: int
) -> dict[str, float] | None:
    """An average of normal values in those sizes, beside the exact one. None if it serves none."""
    codec = registry.named(wire)
    generator = torch.Generator().manual_seed(dist.get_rank())
    # A profile has no shapes. Each is taken for a matrix, so only small tensors travel exactly.
    tensors = [
        torch.randn(1, p.numel, generator=generator).to(device, getattr(torch, p.dtype))
        for p in parameters
        if not codec.refusal("avg", getattr(torch, p.dtype))
    ]
    if not tensors:
        return None
    exact = [tensor.clone() for tensor in tensors]
    calls = {
        "exact": functools.partial(all_reduce, exact, "avg"),
        wire: functools.partial(all_reduce, tensors, "avg", wire_dtype=codec.wire_dtype),
    }
    for call in calls.values():
        call()
    off = torch.stack([(a - b).float().norm() for a, b in zip(tensors, exact)]).norm()
    error = float(off / torch.stack([each.float().norm() for each in exact]).norm())
    results = in_turns(calls, device, rounds=rounds, warmup=0, before=dist.barrier)
    timings = slowest({name: result.wall for name, result in results.items()})
    gain = speedup(timings[wire], timings["exact"])
    return {"seconds": timings[wire].median, "gain": gain, "error": error}


def levels(
    device: torch.device, ranks_per_node: int | None, notes: list[str]
) -> dict[str, float] | None:
    """In bytes per second, what fc.parallelize would choose by. None without equal nodes."""
    session = Session(Peers.of(None), 300.0, [], what="measure the levels")
    session.start(queue := ProgramOrderQueue(session))
    try:
        route = nodes.find_levels(queue, device, ranks_per_node, notes.append)
        return None if route is None else nodes.measure(session, device, route, EXACT)._asdict()
    finally:
        session.close()
