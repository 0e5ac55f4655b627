"""The side channel of a session: a star of TCP lines, with rank 0 in the middle."""

import resource
import threading
import time
from collections.abc import Callable

from ..peers import Peers
from . import network
from .bus import Message, MessageBus

__all__ = ["Control", "Message", "allow_descriptors"]


class Control:
    """JSON messages, in order, between rank 0 and each other rank.

    A thread calls `deliver` with each message, and with None once a connection is gone. Rank 0
    listens from the start, and the others `connect` to its `address`.
    """

    def __init__(self, peers: Peers, deliver: Callable[[int, Message | None], None]) -> None:
        self.absent = set() if peers.rank else set(range(1, peers.world))  # Those yet to call.
        self._complete = threading.Event()
        self._neighbours = [0] if peers.rank else range(1, peers.world)
        self._rank, self._deliver = peers.rank, deliver
        if peers.rank == 0:
            allow_descriptors(peers.world)
        assert peers.group is not None
        local = network.stays_here(peers.group.get_group_store())
        self._board = MessageBus("fusedcomm-listen", self._receive, self.absent, local)
        self.address = self._board.address

    def connect(self, address: Message, timeout: float) -> None:
        self._board.dial(0, self._rank, address, timeout)

    def await_calls(self, timeout: float, hopeless: Callable[[], object]) -> None:
        deadline = time.monotonic() + timeout
        while not self._complete.wait(0.25):
            if hopeless() or time.monotonic() > deadline:
                raise TimeoutError("no call came")

    def send(self, message: Message) -> None:
        """To every neighbour. It never blocks."""
        self._board.send(self._neighbours, message)

    def close(self, patience: float) -> None:
        """Give the last messages `patience` seconds to leave, then hang up."""
        self._board.close(patience)

    def _receive(self, peer: int, message: Message | None) -> None:
        if message != {}:
            return self._deliver(peer, message)
        self.absent.discard(peer)
        if not self.absent:
            self._complete.set()


def allow_descriptors(world: int) -> None:
    """The usual limit of 1,024 has no room for a line, and one of the store's, to every rank."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 8 * world:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else 8 * world, hard))
