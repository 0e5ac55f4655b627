"""The messages between a session's scheduler thread and those of the other ranks."""

import queue
import threading
import time

from ..transport.control.star import Control, Message
from .failure import Failure

Event = tuple[int, Message | None]
"""A rank and its message. None stands for a connection that has closed."""


class Mailbox:
    """Any thread may deliver to it. Only the scheduler thread takes from it, and sends."""

    def __init__(self) -> None:
        self.heard = time.monotonic()  # When a message was last taken.
        self.sent = 0
        self.reason: Failure | None = None  # Another rank's, even if it has not been taken yet.
        self.broken = threading.Event()  # Set once that has come, or cannot any more.
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()

    def deliver(self, rank: int, message: Message | None) -> None:
        if message is not None and "fail" in message:
            self.reason = self.reason or Failure.of(message)
        if message is None or "fail" in message:
            self.broken.set()
        self._events.put((rank, message))

    def wake(self) -> None:
        self._events.put(None)

    def take(self, seconds: float) -> list[Event | None]:
        """All that has come, with None for each `wake`. It waits that long for the first."""
        try:
            first = self._events.get(timeout=seconds)
        except queue.Empty:
            return []
        events = [first, *(self._events.get() for _ in range(self._events.qsize()))]
        self.heard = time.monotonic() if any(events) else self.heard
        return events

    def send(self, control: Control | None, message: Message) -> None:
        if control is not None:
            self.sent += 1
            control.send(message)
