"""Rank 0's side of the agreed order: reports come in, and decisions go out."""

import time
from collections import deque
from typing import Any

from ..runtime.failure import Overdue
from ..runtime.session import Session
from ..transport.control.star import Message
from ..transport.peers import first_difference, name_ranks
from .agenda import Agenda, Load, Waiting, is_small
from .pace import Pace
from .settings import Settings, Sizes, default_sizes
from .spec import parse_spec
from .tuner import Tuner


class Leader:
    """Runs on rank 0's scheduler thread. Credit follows rank 0's own completions."""

    def __init__(self, session: Session, settings: Settings) -> None:
        self.tuner: Tuner | None = None
        self._session = session
        self._settings = settings
        self._agenda = Agenda(session.peers.world)
        self._closed: set[int] = set()
        self._flying: deque[tuple[int, int, bool]] = deque()  # Launch number, bytes, small.
        self._load = Load()
        self._sizes: dict[str, Sizes] = {}
        self._news: dict[str, Any] = {}
        on_cpu = session.peers.main_device().type == "cpu" and session.peers.world > 1
        self._pace = (
            Pace() if on_cpu and not any(settings[:2]) and not settings.automatic() else None
        )

    def receive(self, rank: int, message: Message) -> None:
        now, specs, agenda = time.monotonic(), message["specs"], self._agenda
        self._retire()
        for name, spec, priority in message["ready"]:
            if (entry := agenda.report(rank, name, specs[spec], priority, now)) is not None:
                self._admit(name, entry, now)
        if message["last"]:
            self._closed.add(rank)
        if self._closed:
            for name, entry in list(agenda.waiting.items()):
                if gone := self._closed - entry.specs.keys():
                    del agenda.waiting[name]
                    who = name_ranks(self._session.ranks[each] for each in gone)
                    self._refuse(name, entry, f"{who} closed or exited without submitting it")

    def decide(self) -> Message:
        """What every rank is to do next; empty if nothing."""
        self._check_deadline()
        self._retire()
        number = self._session.engine.launched
        for batch in self._agenda.take(self._load):
            nbytes, small = sum(piece.nbytes for piece in batch), is_small(batch)
            served = self._settings.pattern != "all_reduce" and batch[0].kind[0] == "all_reduce"
            owner = self._agenda.next_owner(nbytes) if served else None
            parts = [(piece.name, piece.run, piece.start, piece.stop) for piece in batch]
            self._news.setdefault("launch", []).append((owner, parts))
            number += 1
            self._flying.append((number, nbytes, small))
            self._load = Load(self._load.nbytes + nbytes, self._load.small_batches + small)
        news, self._news = self._news, {}
        return news

    def _retire(self) -> None:
        before = self._load.nbytes
        while self._flying and self._flying[0][0] <= self._session.engine.completed:
            _, nbytes, small = self._flying.popleft()
            self._load = Load(self._load.nbytes - nbytes, self._load.small_batches - small)
        if self._pace and self._pace.note(time.monotonic(), before, before - self._load.nbytes):
            self._sizes["cpu"] = self._settings.sizes(self._pace.sizes)
            self._news["paced"] = list(self._sizes["cpu"])

    def _admit(self, name: str, entry: Waiting, now: float) -> None:
        session = self._session
        if len(set(entry.specs.values())) > 1:
            specs = (parse_spec(entry.specs[rank]) for rank in range(session.peers.world))
            described = [spec.describe(session.ranks) for spec in specs]
            difference = first_difference(described, session.ranks)
            self._refuse(name, entry, f"the ranks differ: {difference}")
            return
        spec = parse_spec(entry.specs[0])
        tuner = self.tuner
        idle = not self._agenda.queue and not self._flying
        if tuner and tuner.observe(name, idle, now):
            self._news["sizes"] = [*tuner.sizes, tuner.settled]
        if spec.device_type not in self._sizes:
            self._sizes[spec.device_type] = self._settings.sizes(default_sizes(spec.device_type))
        nbytes = self._agenda.admit(
            name, entry, tuner.sizes if tuner else self._sizes[spec.device_type]
        )
        if tuner:
            tuner.count(nbytes)
        if not nbytes:
            self._news.setdefault("empty", []).append(name)
        elif session.traced:
            self._news.setdefault("agreed", []).append(name)

    def _refuse(self, name: str, entry: Waiting, reason: str) -> None:
        refusal = name, list(entry.specs), f"{name!r} was not sent, since {reason}"
        self._news.setdefault("refuse", []).append(refusal)

    def _check_deadline(self) -> None:
        session, waiting = self._session, self._agenda.waiting
        oldest = next(iter(waiting.values()), None)
        if oldest is None or time.monotonic() - oldest.since < session.timeout:
            return
        lines = []
        for name, entry in list(waiting.items())[:5]:
            missing = (rank for at, rank in enumerate(session.ranks) if at not in entry.specs)
            lines.append(f"{name!r} is missing from {name_ranks(missing)}")
        more = f"; and so are {len(waiting) - 5} more" if len(waiting) > 5 else ""
        raise Overdue(
            f"timeout after {session.timeout:g} s: {'; '.join(lines)}{more}",
            (rank for at, rank in enumerate(session.ranks) if at not in oldest.specs),
        )
