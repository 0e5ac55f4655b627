"""Ranks meet through the store. While they agree, what each sends and reads is of constant size."""

import contextlib
import hashlib
import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from ..bounded import within
from ..peers import Peers

_STORE_SECONDS = 2.0  # The least that one call to the store is given.
_MOST_PAUSE = 0.5


class GaveUp(NamedTuple):
    rank: int
    absent: list[int]
    overdue: bool = False


class Rendezvous:
    """One rendezvous: each rank makes its offers, attends, reads, and leaves.

    A store that is lost raises RuntimeError, and one that is frozen TimeoutError.
    """

    def __init__(self, peers: Peers, timeout: float) -> None:
        self.peers, self.timeout = peers, timeout
        self._deadline = time.monotonic() + timeout
        self._offered: dict[str, Any] = {}
        self.store: Any = dist.HashStore() if peers.group is None else peers.group.get_group_store()
        self.number: int = self.ask("add", f"fusedcomm/meetings/{peers.rank}", 1)
        self.store = dist.PrefixStore(f"fusedcomm/{self.number}", self.store)

    def ask(self, method: str, *arguments: object) -> Any:
        """A call to the store, which would block for as long as its host is frozen."""
        seconds = max(self._deadline - time.monotonic(), _STORE_SECONDS)
        return within(seconds, lambda: getattr(self.store, method)(*arguments))

    def offer(self, topic: str, value: object) -> None:
        """Every rank offers one for the topic. Only the first that has a value stores it."""
        text = json.dumps(value)
        digest = hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
        self._offered[topic] = json.loads(text)
        self.ask("set", f"{topic}/rank/{self.peers.rank}", digest)
        if self.ask("add", f"{topic}/holders/{digest}", 1) == 1:
            self.ask("set", f"{topic}/value/{digest}", text)
            self.ask("add", f"{topic}/kinds", 1)

    def offers(self, topic: str, most_kinds: int | None = None) -> dict[int, Any]:
        """By rank. With `most_kinds`, of only those ranks that have one of the first few values."""
        everyone = range(self.peers.world)
        if self.ask("add", f"{topic}/kinds", 0) == 1:
            return dict.fromkeys(everyone, self._offered[topic])
        digests = self.ask("multi_get", [f"{topic}/rank/{rank}" for rank in everyone])
        kinds = list(dict.fromkeys(digests))[:most_kinds]
        texts = self.ask("multi_get", [f"{topic}/value/{kind.decode()}" for kind in kinds])
        values = dict(zip(kinds, map(json.loads, texts)))
        return {rank: values[digest] for rank, digest in enumerate(digests) if digest in values}

    def attend(self, hopeless: Callable[[], object]) -> GaveUp | None:
        """Wait for all. If a rank gave up first, returns that, and for whom it was waiting."""
        peers = self.peers
        self.ask("set", f"here/{peers.rank}", "1")
        if self.ask("add", "arrived", 1) == peers.world:
            return self._decide(None)
        try:
            if self._poll(lambda: self.ask("check", ["outcome"]), hopeless):
                return self._decide(None)
        except KeyboardInterrupt:
            self._deadline = 0.0
            self._decide(GaveUp(peers.rank, []))
            raise
        absent = self._absent(list(range(peers.world)))
        overdue = time.monotonic() > self._deadline
        return self._decide(GaveUp(peers.rank, absent, overdue) if absent else None)

    def leave(self, expected: int) -> None:
        """Rank 0 may host the store, and may exit over what it has read: it leaves last."""
        self._deadline = 0.0
        with contextlib.suppress(RuntimeError, TimeoutError):
            self.ask("add", "left", 1)
            if self.peers.rank == 0:
                self._deadline = time.monotonic() + _STORE_SECONDS + 0.01 * expected
                self._poll(lambda: self.ask("add", "left", 0) >= expected, bool)

    def _decide(self, outcome: GaveUp | None) -> GaveUp | None:
        """The first to decide does so for all."""
        decided = json.loads(self.ask("compare_set", "outcome", "", json.dumps(outcome)))
        return GaveUp(*decided) if decided else None

    def _poll(self, done: Callable[[], object], hopeless: Callable[[], object]) -> bool:
        """The store's own wait would lock it. Pauses grow with the wait, so polls are few."""
        began = time.monotonic()
        while not done():
            now = time.monotonic()
            if now > self._deadline or hopeless():
                return False
            time.sleep(min(0.001 + (now - began) / 4, _MOST_PAUSE, self._deadline - now))
        return True

    def _absent(self, ranks: list[int]) -> list[int]:
        if self.ask("check", [f"here/{rank}" for rank in ranks]):
            return []
        half = len(ranks) // 2
        return self._absent(ranks[:half]) + self._absent(ranks[half:]) if half else ranks
