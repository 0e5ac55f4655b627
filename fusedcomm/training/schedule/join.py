"""The log of launches that a rank replays inside fc.join, once it has run out of batches.

Note [Joining]
A rank that has left its loop listens at every barrier. The others hold one as each pass or step
begins, and if they find a listener there, another before each launch. There they send it an entry
of this log: a method and its arguments. The listener calls that method on its own objects, and so
makes the same transfers, with no gradients of its own.

Nothing here knows any operation. One with rounds or state records the method that repeats it. Any
other collective is logged by itself as the queue starts it, and is repeated with zeros.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..._torch import no_torch_function
from ...errors import FusedCommError
from ...runtime.program_order import ProgramOrderQueue
from ...transport.collective import Collective
from ..params.param import Param

_PARAM = "fusedcomm.param"
_INSIDE = " inside fc.join"
Entry = list[Any]  # The name of a method, and its arguments as JSON takes them.


class JoinLog:
    """See Note [Joining]. Outside fc.join it does nothing."""

    def __init__(self, queue: ProgramOrderQueue, params: list[Param]) -> None:
        self._queue, self._params = queue, params
        self._methods: dict[str, Callable[..., object]] = {}
        self.unsent: list[Entry] = []  # Entries that wait for the next barrier.
        self._reset(active=False)
        self.register(self._start_with_zeros)
        queue.observe_starts(self._record_start)

    def register(self, *methods: Callable[..., object]) -> None:
        """Let a listener find these, which are bound to this rank's objects, by their names."""
        self._methods |= {method.__qualname__: method for method in methods}

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """The block of fc.join."""
        self._reset(active=True)
        try:
            yield
        finally:
            self._reset(active=False)

    def record(
        self, subject: str, method: Callable[..., object], *args: Any, always: bool = False
    ) -> None:
        """Have the listeners call a registered method now. With `always`, look for new ones."""
        if self.active and (always or self.someone):
            self.defer(method, *args)
            self.poll(subject)

    def defer(self, method: Callable[..., object], *args: Any) -> None:
        """As `record`, for a method that launches nothing. It goes with the next entry."""
        if self.active:
            self.unsent.append([method.__qualname__, _encoded(args)])

    def poll(self, subject: str) -> None:
        """Find out whether a rank has run out, and send it what is unsent."""
        if self.active:
            entries, self.unsent = self.unsent, []
            answer = self._queue.barrier(subject + _INSIDE, entries)
            self.someone, self.source = answer.flagged, answer.source

    def listen(self) -> bool:
        """Replay until every rank has run out. Returns whether any went on after this one."""
        self.active, self.listening, outlasted = False, True, False
        while (answer := self._queue.barrier(None, flag=True)).subject is not None:
            self.someone = True
            if answer.subject.endswith(_INSIDE):  # Any other barrier launches nothing by itself.
                self.source, outlasted = answer.source, True
                self.replay(answer.value)
        return outlasted

    def replay(self, entries: Sequence[Entry]) -> None:
        with no_torch_function(), torch.no_grad():
            for name, args in entries:
                self._methods[name](*self._decoded(args))

    def refuse(self, what: str, ask: bool = True) -> None:
        """Stop all ranks at what a listener could not follow. All others call it alike.

        Right after a backward there is no need to `ask` whether there is one.
        """
        if ask:
            self.poll(what)
        if self.active and self.someone:
            message = f"{what} is not supported inside fc.join once a rank has run out of batches"
            self._queue.session.raise_on_all(FusedCommError(message))

    def _reset(self, active: bool) -> None:
        self.active = active  # Inside fc.join, and still in the loop.
        self.listening = False  # Inside fc.join, and out of the loop.
        self.someone = False  # Whether a rank has run out.
        self.source = self._queue.session.peers.world - 1  # The highest of those that have not.
        self.unsent = []

    def _record_start(self, collective: Collective, label: str) -> None:
        if not (self.active and self.someone):
            return
        kind, local, rows, op, root, *_ = collective
        if collective.among or collective.sequel or kind == "all_to_all":
            self.refuse(label, ask=False)  # The listener's part would differ from this rank's.
        shapes = [each.shape for each in (local, rows) if each is not None]
        dtype = str(local.dtype).removeprefix("torch.")
        self.record(
            label, self._start_with_zeros, label, kind, op, root, shapes, dtype, local.is_cpu
        )

    def _start_with_zeros(
        self,
        label: str,
        kind: Any,
        op: str,
        root: int,
        shapes: list[list[int]],
        dtype: str,
        on_cpu: bool,
    ) -> None:
        device = "cpu" if on_cpu else self._params[0].device
        local, *rows = (torch.zeros(s, dtype=getattr(torch, dtype), device=device) for s in shapes)
        self._queue.start(Collective(kind, local, rows[0] if rows else None, op, root), label)()

    def _decoded(self, value: Any) -> Any:
        if isinstance(value, dict) and _PARAM in value:
            return self._params[value[_PARAM]]
        return list(map(self._decoded, value)) if isinstance(value, (list, tuple)) else value


def _encoded(value: Any) -> Any:
    if isinstance(value, Param):
        return {_PARAM: value.index}
    return list(map(_encoded, value)) if isinstance(value, (list, tuple)) else value
