"""Finds out whether overlap pays on this machine. `overlap_forward` permits it, and no more.

A prediction cannot tell: overlap costs the host some time, which matters only where the host is the
limit. So a few steps are timed under the plan, and unless those clearly beat all that could be done
without overlap, a few under a plan without. A machine's speed drifts, so if those win, overlap is
timed again and must lose again. Rank 0's clock decides for all.
"""

from collections.abc import Callable

import torch

from ...planning.plan import Plan
from ...runtime.program_order import ProgramOrderQueue
from .stopwatch import Pace, Stopwatch


class Contest:
    """All ranks make each of its calls together."""

    def __init__(
        self,
        queue: ProgramOrderQueue,
        device: torch.device,
        find_rival: Callable[[Pace], Plan | None],
    ) -> None:
        """On rank 0, `find_rival` gives a plan without overlap, if one might beat that pace."""
        self.rival: Plan | None = None  # While it is being timed, and afterwards if it has won.
        self.over = False
        self._queue, self._device, self._find_rival = queue, device, find_rival
        self._stopwatch, self._last = Stopwatch(device), Pace(0.0, 0.0)
        self._leading: Plan | None = None  # The rival, while overlap has its second turn.

    def after_backward(self) -> bool:
        """Returns whether `rival` has come or gone."""
        queue, session = self._queue, self._queue.session
        if (pace := self._stopwatch.lap(session.timeout)) is None:
            return False
        leads, before = session.peers.rank == 0, self.rival
        if self._leading is not None:
            wins = queue.barrier("the pace with overlap", flag=leads and self._last.beats(pace))
            self.rival, self.over = self._leading if wins.flagged else None, True
        elif self.rival is not None:
            wins = queue.barrier("the pace without overlap", flag=leads and pace.beats(self._last))
            self.rival, self._leading, self.over = None, self.rival, not wins.flagged
        else:
            rival = self._find_rival(pace) if leads else None
            found = queue.barrier("the pace with overlap", rival and rival.to_json()).value
            self.rival, self.over = found and Plan.from_json(found), found is None
        self._stopwatch, self._last = Stopwatch(self._device), pace
        return self.rival is not before
