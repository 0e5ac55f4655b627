"""Transfers that their maker waits for directly, without a handle."""

import zlib

import torch

from ..transport import streams
from ..transport.collective import Collective
from ..transport.streams import Event
from .engine import Transfer
from .session import Session


class Work(Transfer):
    """Make it on the stream that produced its input, with the same label on every rank."""

    def __init__(self, session: Session, label: str, device: torch.device, nbytes: int) -> None:
        self.label = label
        self.mark = zlib.crc32(ascii(label).encode())
        self.device = device
        self.nbytes = nbytes
        self.ready = [streams.record(device)]
        self.usable = False  # By a stream that waits for it.
        self.complete = False
        self._session = session
        self._done: Event | None = None

    def wait(self) -> None:
        """Return once the current stream may use the result."""
        if self.complete:
            return
        with self._session.meter.waiting():
            if not self.usable:
                self._session.wait_until(lambda: self.usable)
            if not self.complete:
                streams.wait(self.device, [self._done])  # The consumer wait.

    def wait_complete(self) -> None:
        """Block the host until the device has finished it."""
        if self.complete:
            return
        self._session.engine.awaited.set()
        try:
            with self._session.meter.waiting():
                self._session.wait_until(lambda: self.complete)
        finally:
            self._session.engine.awaited.clear()

    def release(self) -> None:
        """Drop the memory that only the transfer needed."""

    def enqueued(self, done: Event | None) -> None:
        if done is not None:
            with self._session.changed:
                self._done, self.usable = done, True
                self._session.changed.notify_all()

    def finished(self) -> None:
        self.release()
        with self._session.changed:
            self.usable = self.complete = True
            self._session.changed.notify_all()


class FlatWork(Work):
    """A collective on memory that is already flat."""

    def __init__(
        self, session: Session, collective: Collective, label: str, nbytes: int | None = None
    ) -> None:
        """The ranks compare `nbytes`, which is by default the size of the largest buffer."""
        largest = collective.local if collective.rows is None else collective.rows
        super().__init__(
            session, label, largest.device, largest.nbytes if nbytes is None else nbytes
        )
        self._collective = [collective]

    def pack(self) -> Collective:
        return self._collective[0]

    def release(self) -> None:
        self._collective = []
