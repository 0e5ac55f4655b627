"""Keys in a process group's store, through which ranks agree without their training connections.

Those are in use behind a background save, and may be in any state under a signal's handler. The
store outlives them, but its host may be gone or frozen, so no call here raises or waits long.
"""

import json
import time
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import torch.distributed as dist

from ..runtime import slow_io
from ..transport.peers import Group

_CALL_SECONDS = 3.0
_MOST_PAUSE = 0.25


class Board:
    """The keys under one topic. A value is JSON, and the first one posted for a key stays."""

    def __init__(self, group: Group, topic: str) -> None:
        self.lost = False  # Whether the store has failed.
        store = dist.HashStore() if group is None else group.get_group_store()
        self._store = dist.PrefixStore(f"fusedcomm/{topic}", store)

    def post(self, key: str, value: object) -> Any:
        """Returns the value that stays: this one, unless another rank's came first."""
        stays = self._ask("compare_set", key, "", json.dumps(value))
        return value if stays is None else json.loads(stays)

    def peek(self, key: str) -> Any:
        """None if nothing has been posted."""
        found = self._ask("check", [key]) and self._ask("get", key)
        return json.loads(found) if found else None

    def count(self, key: str, amount: int = 0) -> int:
        """Add to a counter, and return its total."""
        return int(self._ask("add", key, amount) or 0)

    def _ask(self, method: str, *arguments: object) -> Any:
        if self.lost:
            return None
        call = slow_io.start(lambda: getattr(self._store, method)(*arguments), "fusedcomm-call")
        if not futures.wait([call], _CALL_SECONDS).done:
            return None
        self.lost = call.exception() is not None
        return None if self.lost else call.result()


def polls(seconds: float) -> Iterator[None]:
    """Yields at once, and then after pauses that grow, until the time is up."""
    deadline, pause = time.monotonic() + seconds, 0.002
    yield
    while time.monotonic() < deadline:
        time.sleep(pause := min(1.2 * pause, _MOST_PAUSE))
        yield
