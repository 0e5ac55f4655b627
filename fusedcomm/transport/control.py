"""The side channel: ranks meet through the store, then talk to rank 0 over private gloo."""

import contextlib
import json
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from .. import _torch
from ..errors import DeadlineError, FusedCommError
from . import gloo
from .peers import Peers, name_ranks

Message: TypeAlias = dict[str, Any]

_FRAME_BYTES = 16384
_HEADER = struct.Struct("<I?")  # The payload's length, and whether the message ends with it.
# gloo sends only into a posted receive. With several posted, a message takes one trip, not three.
_POSTED = 4
_UNCONFIRMED = 64
_GAVE_UP = b"gave up"
# Listening is no wait for anyone: it ends when either side closes. Deadlines are on the work.
_LISTEN = timedelta(days=3650)


def meet(peers: Peers, value: object, timeout: float, what: str) -> tuple[list[Any], Any]:
    """Every rank's value, and a store for this meeting alone. Names the ranks that never come."""
    if peers.world == 1:
        return [json.loads(json.dumps(value))], None
    try:
        return _meet(peers, value, timeout, what)
    except dist.DistError as error:
        raise FusedCommError(f"a rank stopped before it could {what}: {error}") from error


def _meet(peers: Peers, value: object, timeout: float, what: str) -> tuple[list[Any], Any]:
    assert peers.group is not None
    shared = _torch.store_of(peers.group)
    number = shared.add(f"fusedcomm/meetings/{peers.rank}", 1)
    store = dist.PrefixStore(f"fusedcomm/{number}", shared)
    keys = [f"rank{rank}" for rank in range(peers.world)]
    store.set(keys[peers.rank], json.dumps(value))
    deadline = time.monotonic() + timeout
    pause = 0.0005
    try:
        while not store.check(keys):  # Polled, since Ctrl-C cannot end the store's own wait.
            if time.monotonic() > deadline:
                late = [r for r, key in zip(peers.global_ranks(), keys) if not store.check([key])]
                if late:
                    raise DeadlineError(f"{name_ranks(late)} did not {what} within {timeout:g} s")
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
    except (DeadlineError, KeyboardInterrupt):
        store.set(keys[peers.rank], _GAVE_UP.decode())
        raise
    texts = [store.get(key) for key in keys]
    if gone := [rank for rank, text in zip(peers.global_ranks(), texts) if text == _GAVE_UP]:
        raise DeadlineError(f"{name_ranks(gone)} gave up waiting for this rank to {what}")
    values = [json.loads(text) for text in texts]
    # Rank 0 may host the store, and may exit over what it reads: it leaves last.
    store.add("read", 1)
    while peers.rank == 0 and store.add("read", 0) < peers.world and time.monotonic() < deadline:
        time.sleep(0.001)
    return values, store


class Control:
    """JSON messages, in order, between rank 0 and each other rank.

    One thread sends. A thread per neighbour listens, asleep in gloo, and calls `deliver` with each
    message, and with None once the connection is gone.
    """

    def __init__(
        self,
        peers: Peers,
        store: Any,
        timeout: float,
        deliver: Callable[[int, Message | None], None],
    ) -> None:
        self.neighbours = list(range(1, peers.world)) if peers.rank == 0 else [0]
        self._group = gloo.private_group(store, "control", peers, timeout)
        self._timeout = timeout
        self._deliver = deliver
        self._sent: dict[int, deque[tuple[Any, float]]] = {p: deque() for p in self.neighbours}
        self._threads = [
            threading.Thread(
                target=self._listen, args=(peer,), name=f"fusedcomm-listen-{peer}", daemon=True
            )
            for peer in self.neighbours
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: Message) -> None:
        """To every neighbour. Blocks only on one that has stopped reading, up to the timeout."""
        text = json.dumps(message, separators=(",", ":")).encode()
        room = _FRAME_BYTES - _HEADER.size
        for start in range(0, len(text), room):
            payload = text[start : start + room]
            frame = bytearray(_HEADER.pack(len(payload), start + room >= len(text)) + payload)
            tensors = [torch.frombuffer(frame, dtype=torch.uint8)]
            now = time.monotonic()
            for peer, sent in self._sent.items():
                with contextlib.suppress(RuntimeError):  # The listener reports a lost neighbour.
                    sent.append((self._group.send(tensors, peer, 0), now))
                    if len(sent) > _UNCONFIRMED:
                        work, when = sent.popleft()
                        work.wait(timedelta(seconds=max(when + self._timeout - now, 1.0)))

    def close(self, patience: float) -> None:
        """Give the last messages `patience` seconds to leave, then hang up."""
        deadline = time.monotonic() + patience
        for sent in self._sent.values():
            with contextlib.suppress(RuntimeError):
                while sent:
                    left = max(deadline - time.monotonic(), 0.001)
                    sent.popleft()[0].wait(timedelta(seconds=left))
        gloo.abort(self._group)
        for thread in self._threads:
            thread.join(5.0)
        self._sent.clear()
        self._group = None

    def _listen(self, peer: int) -> None:
        frames = torch.empty(_POSTED, _FRAME_BYTES, dtype=torch.uint8, device="cpu")
        text = bytearray()
        with contextlib.suppress(RuntimeError):
            posted = deque((self._group.recv([frame], peer, 0), frame) for frame in frames)
            while True:
                work, frame = posted.popleft()
                work.wait(_LISTEN)
                data = frame.numpy().data
                length, last = _HEADER.unpack_from(data)
                text += data[_HEADER.size : _HEADER.size + length]
                if last:
                    self._deliver(peer, json.loads(text))
                    text.clear()
                # What has arrived is still read after the connection has closed.
                with contextlib.suppress(RuntimeError):
                    posted.append((self._group.recv([frame], peer, 0), frame))
                if not posted:
                    break
        self._deliver(peer, None)
