"""Inside fc.join, tells the ranks that have run out of batches what the others do next.

Note [Joining]
A rank that has left its loop listens at every meeting. The others hold one as each pass or step
begins, and if they find a listener there, another before each transfer. The listener then makes
the same transfers, with no gradients of its own, and steps its shards with their settings.
"""

from typing import Any

from ...errors import FusedCommError
from ...runtime.program_order import ProgramOrderQueue
from ..comm.reduce import Range


class JoinLog:
    """See Note [Joining]. Outside fc.join it does nothing."""

    def __init__(self, queue: ProgramOrderQueue) -> None:
        self._queue = queue
        self.reset(active=False)

    def reset(self, active: bool) -> None:
        self.active = active  # Inside fc.join, and still in the loop.
        self.listening = False  # Inside fc.join, and out of the loop.
        self.someone = False  # Whether a rank has run out.
        self.source = self._queue.session.peers.world - 1  # The highest of those that have not.
        self.zeroed: dict[int, bool] = {}  # Shards' gradients since the last meeting, and how.

    def announce(self, action: str, *details: Any, always: bool = False) -> None:
        if not self.active or not (always or self.someone):
            return
        plain = [
            [(part.param.index, *part[1:]) for part in each] if _are_ranges(each) else each
            for each in details
        ]
        zeroed, self.zeroed = list(self.zeroed.items()), {}
        answer = self._queue.barrier(f"{action} inside fc.join", [action, plain, zeroed])
        self.someone, self.source = answer.flagged, answer.source

    def listen(self) -> tuple[str, list[Any], list[tuple[int, bool]]] | None:
        """The next action, its details and what was zeroed; None once every rank has run out."""
        while (answer := self._queue.barrier(None, flag=True)).subject is not None:
            self.someone = True
            if answer.subject.endswith("inside fc.join"):  # Any other launches nothing by itself.
                self.source = answer.source
                return tuple(answer.value)
        return None

    def refuse(self, what: str, ask: bool = True) -> None:
        """For what a rank that has run out could not follow. All others call it alike.

        Right after a backward there is no need to `ask` whether one has.
        """
        if ask:
            self.announce(what, always=True)
        if self.active and self.someone:
            error = FusedCommError(
                f"{what} is not supported inside fc.join once a rank has run out of batches"
            )
            self._queue.session.fail(error)
            raise error


def _are_ranges(detail: object) -> bool:
    return isinstance(detail, list) and bool(detail) and isinstance(detail[0], Range)
