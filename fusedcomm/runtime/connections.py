"""What a session opens as it is made: its connections to the other ranks, and its timeline."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..errors import FusedCommError, InputError
from ..transport.backends import communicators, gloo_groups
from ..transport.backends.gloo import GlooBackend
from ..transport.backends.nccl import NcclBackend
from ..transport.bounded import within
from ..transport.collective import Backend, LocalBackend, Subgroup
from ..transport.control.detector import detector_of
from ..transport.control.star import Control, Message
from ..transport.control.watchdog import MARGIN_SECONDS
from ..transport.peers import Peers, name_ranks
from .engine import BackendError
from .handshake import agree, compare, decline, rendezvous
from .timeline import Timeline, Window, path_for_rank

_TOPIC = "connecting"


class Connections:
    """`open` is a collective call. Beside NCCL, gloo connects only if a CPU tensor needs it."""

    def __init__(self, peers: Peers, timeout: float) -> None:
        self.control: Control | None = None
        self.timeline: Timeline | None = None
        self.traced = False  # Whether any rank writes a timeline.
        self.connecting = False
        self._peers, self._timeout = peers, timeout
        self._detector = detector_of(peers)
        self._data: Any = None
        self._backend: GlooBackend | None = None
        self.subgroups: dict[Subgroup, Backend] = {}
        self._communicators: dict[Subgroup, tuple[dist.ProcessGroup, torch.device]] = {}

    def open(
        self,
        terms: Sequence[tuple[str, str]],
        what: str,
        path: str | None,
        window: Window,
        deliver: Callable[[int, Message | None], None],
    ) -> None:
        peers, timeout = self._peers, self._timeout
        self.control = control = Control(peers, deliver) if peers.world > 1 else None
        writers = f"writers/{hashlib.blake2b(ascii(path).encode(), digest_size=12).hexdigest()}"
        with rendezvous(peers, timeout, what) as place:
            if control is not None and peers.rank == 0:
                place.ask("set", "control", json.dumps(control.address))
            for key in ("writers", writers) if path else ():
                place.ask("add", key, 1)
            compare(place, terms, what)
            self.number, self._store = place.number, place.store
            self.traced = place.ask("add", "writers", 0) > 0
            shared = bool(path) and place.ask("add", writers, 0) > 1
            address = json.loads(place.ask("get", "control")) if control else {}
        if self.traced:
            rank = peers.global_ranks()[peers.rank]
            try:
                if path:
                    self.timeline = Timeline(path_for_rank(path, rank, shared), rank, window)
            except InputError as error:
                decline(peers, error, what)
                raise
            agree(peers, [], timeout, what)
        try:
            if control is not None:
                self._connect(control, address)
                if not peers.uses_nccl(torch.device("cuda")):
                    self.gloo()
        except BackendError as error:
            verdict = self._detector.accuse(_TOPIC, overdue=False)
            raise FusedCommError(f"{verdict}. {error}" if verdict else str(error)) from error

    def gloo(self) -> GlooBackend:
        """The first call waits for the other ranks' first."""
        if self._backend is None:
            limit, self.connecting = self._timeout + MARGIN_SECONDS, True
            try:
                self._data = within(
                    limit + MARGIN_SECONDS,
                    lambda: gloo_groups.private_group(self._store, "data", self._peers, limit),
                    lambda: self._detector.lost,
                )
            except (RuntimeError, TimeoutError) as error:
                raise BackendError(
                    "the ranks could not connect over gloo; on a machine with several networks, "
                    f"name the right one in GLOO_SOCKET_IFNAME. The cause: {error}"
                ) from error
            self._backend, self.connecting = GlooBackend(self._data), False
        return self._backend

    def form(self, subgroup: Subgroup, device: torch.device) -> None:
        """Give it a backend. Its ranks call this together."""
        if subgroup in self.subgroups:
            return
        on_nccl = self._peers.uses_nccl(device)
        try:
            if subgroup.size == 1:
                self.subgroups[subgroup] = LocalBackend()
            elif on_nccl:
                store = dist.PrefixStore(f"subgroup {hash(subgroup.ranks)}", self._store)
                limit, detector = self._timeout + MARGIN_SECONDS, self._detector
                group = communicators.connect(
                    self._peers, subgroup, store, device, limit, lambda: detector.lost
                )
                self._communicators[subgroup] = group, device
                self.subgroups[subgroup] = NcclBackend(group, inline=True)
            else:
                self.gloo()
                gloo_groups.connect_subgroup(self._data, subgroup)
                self.subgroups[subgroup] = GlooBackend(self._data, subgroup)
        except (RuntimeError, TimeoutError) as error:
            ranks = name_ranks(self._peers.global_ranks()[each] for each in subgroup.ranks)
            library = "NCCL" if on_nccl else "gloo"
            raise BackendError(f"{ranks} could not connect over {library}: {error}") from error

    def disband(self, subgroup: Subgroup, failed: bool = False) -> None:
        self.subgroups.pop(subgroup, None)
        if subgroup in self._communicators:
            communicators.close(*self._communicators.pop(subgroup), failed)

    def hang_up(self, failed: bool = False) -> None:
        for subgroup in reversed(list(self.subgroups)):
            self.disband(subgroup, failed)
        if self.control is not None:
            self.control.close(0.5)
        if self._data is not None:
            gloo_groups.abort(self._data)
        self.control = self._data = self._backend = self._store = None

    def _connect(self, control: Control, address: Message) -> None:
        ranks, limit = self._peers.global_ranks(), self._timeout + MARGIN_SECONDS
        try:
            if self._peers.rank:
                control.connect(address, limit)
            else:
                control.await_calls(limit, lambda: self._detector.lost)
        except OSError as error:
            late = sorted(control.absent) or [self._peers.rank]
            raise BackendError(
                f"{name_ranks(ranks[each] for each in late)} could not connect to rank {ranks[0]}; "
                "on a machine with several networks, name the right one in GLOO_SOCKET_IFNAME or "
                f"NCCL_SOCKET_IFNAME. The cause: {error}"
            ) from error
