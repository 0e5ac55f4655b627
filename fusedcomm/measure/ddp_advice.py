"""The one recommendation of `bench fusion` for stock DDP."""

from collections.abc import Sequence

import torch

from ..planning.profile import Parameter, Profile
from ..units import format_bytes
from . import ddp_steps, together
from .advice import advise_ddp
from .fusion import DDP, Tick
from .results import Report
from .train import Workload


def add(
    report: Report,
    profile: Profile,
    gradients: Sequence[Parameter],
    own: Workload | None,
    sizes: Sequence[int],
    device: torch.device,
    rounds: int,
    tick: Tick,
    timed: bool,
) -> None:
    """Without the user's `own` model, the profile is rehearsed. Its times may not be `timed`."""
    total = sum(p.nbytes for p in gradients)
    while len(sizes) > 2 and not _fits((len(sizes) + 4) * total, device):
        sizes = sizes[::2]
        report.notes.append(f"To fit in memory, DDP ran at {', '.join(map(format_bytes, sizes))}.")
    workload = own or ddp_steps.rehearsal(profile, gradients, device)
    timings = ddp_steps.sweep(workload, sizes, device, rounds, tick)
    found = advise_ddp(timings[None], {size: timings[size] for size in sizes})
    cap = found.size and found.size / 2**20
    report.summary["advice"][DDP] = {
        "verdict": "change" if cap else "noise" if found.high > 1 else "keep",
        "size": found.size,
        "gain": cap and found.gain,
    }
    report.summary["ddp_step"] = {
        "bucket_cap_mb": cap,
        "seconds": timings[found.size].median,
        "default_seconds": timings[None].median,
        "line": f"DistributedDataParallel(model{f', bucket_cap_mb={cap:g}' if cap else ''})",
        "fastest_bytes": found.fastest,
        "gain": found.gain,
        "gain_quartiles": [found.low, found.high],
        "compute": "model" if own else "rehearsed" if timed else "assumed",
        "compute_seconds": profile.forward_seconds + profile.backward_seconds,
        "sweep": [
            {"setting_bytes": size, "seconds": each.median, "spread": each.spread}
            for size, each in timings.items()
        ],
    }


def _fits(nbytes: int, device: torch.device) -> bool:
    try:
        together.require_memory(nbytes, device, "DDP at every size")
    except together.SharedError:
        return False
    return True
