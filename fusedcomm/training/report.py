"""fc.report: where each rank's steps go, so that a rank that is only slow can be found.

The ranks' clocks are not compared. In each step, the rank that waited least was the last to come,
and so waited for the link alone. What another rank waited beyond that, it waited for peers.
"""

import socket
import statistics
from dataclasses import dataclass

import torch
from torch import nn

from ..runtime.meter import WINDOW
from ..transport.collective import Collective
from .api import training_state

_HOST_BYTES = 64
_SLOW = 1.1  # Of the other ranks' median compute.


@dataclass(frozen=True)
class RankReport:
    """Seconds per step. Compute is all that is not waiting, so it includes loading data."""

    rank: int
    host: str
    compute_seconds: float
    link_seconds: float
    peer_seconds: float


@dataclass(frozen=True)
class Report:
    """Means over `steps` timed steps. `slow_rank`, if any, computes a tenth longer than most."""

    steps: int
    ranks: tuple[RankReport, ...]
    slow_rank: int | None

    def __str__(self) -> str:
        if not self.steps:
            return "No step has been timed since the plan last changed. Ask again in a few steps."
        width = max(len("host"), *(len(each.host) for each in self.ranks))
        lines = [
            f"Milliseconds per step, over {self.steps} timed:",
            f"rank  {'host':{width}}    compute  waits for link  waits for peers",
        ]
        for each in self.ranks:
            lines.append(
                f"{each.rank:4}  {each.host:{width}}  {each.compute_seconds * 1e3:9.1f}  "
                f"{each.link_seconds * 1e3:14.1f}  {each.peer_seconds * 1e3:15.1f}"
                + ("  slow" if each.rank == self.slow_rank else "")
            )
        return "\n".join(lines)


def report(model: nn.Module) -> Report:
    """Each rank's compute and waiting in the latest steps. All ranks call it, and get the same."""
    training = training_state(model)
    queue, session = training.queue, training.session
    training.refuse_in_join("fc.report")
    session.meter.skip()
    queue.barrier("fc.report")
    # A row for each of the latest steps, by its number: whether it was timed, and its two times.
    own = torch.zeros(WINDOW, 3, dtype=torch.float64, device="cpu")
    for step, seconds, waiting in session.meter.read(session.timeout):
        if (age := session.step - 1 - step) < WINDOW:
            own[age] = own.new_tensor([1, seconds, waiting])
    host = bytearray(socket.gethostname().encode()[:_HOST_BYTES].ljust(_HOST_BYTES))
    sent = torch.cat([torch.frombuffer(host, dtype=torch.uint8), own.view(-1).view(torch.uint8)])
    rows = torch.empty(session.peers.world, len(sent), dtype=torch.uint8, device=training.device)
    queue.start(Collective("all_gather", sent.to(training.device), rows), "fc.report")()
    rows = rows.cpu()
    hosts = [row[:_HOST_BYTES].numpy().tobytes().decode(errors="replace").strip() for row in rows]
    table = rows[:, _HOST_BYTES:].contiguous().view(torch.float64).view(len(rows), WINDOW, 3)
    return _summarize(table, session.ranks, hosts)


def _summarize(table: torch.Tensor, ranks: list[int], hosts: list[str]) -> Report:
    _, seconds, waiting = table[:, table[:, :, 0].all(dim=0)].unbind(2)
    steps = seconds.shape[1]
    link = waiting.amin(dim=0).expand_as(waiting)
    means = torch.stack([seconds - waiting, link, waiting - link], 1).sum(2) / max(steps, 1)
    each = tuple(RankReport(r, host, *row) for r, host, row in zip(ranks, hosts, means.tolist()))
    *others, last = sorted(each, key=lambda entry: entry.compute_seconds)
    usual = statistics.median(entry.compute_seconds for entry in others or [last])
    return Report(steps, each, last.rank if last.compute_seconds > _SLOW * usual else None)
