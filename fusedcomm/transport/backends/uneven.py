"""Exchanges of bytes whose lengths differ from rank to rank, over gloo and NCCL.

Note [Notes before data]
Every uneven exchange opens the same way, whatever the call: each rank sends each other a *note*. So
ranks that are in different calls, or of which one has bad input, still meet and can all raise. Over
gloo a small message is *enclosed* in its note, and then that one exchange is the whole call.

A note costs what any gloo message costs, whatever its size. So a few ranks relay theirs through the
first, in 2(n - 1) messages instead of n(n - 1). With more, that rank would have too much to do,
and the notes go from neighbour to neighbour in log(n) rounds: see Note [Few connections].
"""

import contextlib
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ...errors import FusedCommError, InputError
from .. import streams
from ..collective import Collective, Finish
from ..control import watchdog
from ..control.detector import ROLL_CALL_SECONDS, Lost, detector_of
from ..peers import Peers, distances
from . import claims, gloo_groups, nccl
from .gloo_groups import MESH_RANKS
from .select import backend_for

Messages: TypeAlias = Sequence[tuple[int, torch.Tensor]]
"""Pairs of a peer and contiguous bytes on the host."""
_Bytes: TypeAlias = bytes | memoryview

HOST = torch.device("cpu")
# Just below the tags of transport/gloo.py. Messages of one tag and peer arrive in order.
_NOTE_TAG = (1 << 30) - 2
_DATA_TAG = (1 << 30) - 3
# A frame holds a note. Its head has the lengths of the enclosure, of the text, and of the sender's
# longest text for anyone. Text that does not fit follows in a second exchange.
_HEAD = struct.Struct("<iii")
_TEXT_BYTES = 1024 - _HEAD.size
_FAILED = -1  # As the longest text: a relay has lost a rank, and the text says which.
_ENCLOSED_BYTES = 128 << 10
_ENCLOSED_BYTES_IN_ALL = 1 << 20


class Note(NamedTuple):
    text: bytes
    enclosed: torch.Tensor | None = None


class Link:
    """A group's means of moving bytes. The group's timeout bounds every wait."""

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.detector = detector_of(peers)
        self.others = [(peers.rank + step) % peers.world for step in range(1, peers.world)]
        self.has_gloo = _has_gloo(peers)
        share = min(_ENCLOSED_BYTES_IN_ALL // peers.world**2, _ENCLOSED_BYTES)
        self.room = share if self.has_gloo else 0  # The most that a note may enclose.
        if not self.has_gloo and not peers.uses_nccl(self.gpu):
            raise InputError(f"group: expected a gloo or NCCL backend, got {peers.backends()}")

    @cached_property
    def gpu(self) -> torch.device:
        """Where NCCL runs. It never follows the arguments, of which a rank may have none."""
        return self.peers.main_device()

    def uses_nccl(self, device: torch.device) -> bool:
        """Whether data from this type of device travels over NCCL."""
        return not self.has_gloo or self.peers.uses_nccl(device)

    def obstacle(self) -> str | None:
        """Why this rank could not launch on NCCL now; None if it could."""
        try:
            if self.peers.uses_nccl(self.gpu):
                claims.check_free(self.peers, self.gpu)
        except FusedCommError as error:
            return str(error)
        return None

    def swap(self, notes: Sequence[Note]) -> list[Note]:
        """Give each rank its note, and return each rank's note for us. The host waits for them."""
        rank = self.peers.rank
        if not self.others:
            return list(notes)
        longest = max(len(note.text) for note in notes)
        frames = self._swap_frames({peer: _frame(notes[peer], longest) for peer in self.others})
        received, missing = list(notes), [0] * len(notes)
        for peer, frame in frames.items():
            enclosed, length, their_longest = _HEAD.unpack_from(frame)
            start = _HEAD.size + enclosed
            text = bytes(frame[start : start + min(length, _TEXT_BYTES)])
            if their_longest == _FAILED:
                self.detector.progress.wait(True)
                raise Lost(text.decode())
            enclosure = as_tensor(bytearray(frame[_HEAD.size : start])) if enclosed else None
            received[peer], missing[peer] = Note(text, enclosure), length - len(text)
            longest = max(longest, their_longest)
        if longest <= _TEXT_BYTES:  # By now every rank has the same `longest`.
            return received
        rests = [b"" if p == rank else note.text[_TEXT_BYTES:] for p, note in enumerate(notes)]
        return [
            Note(note.text + rest.numpy().tobytes(), note.enclosed)
            for note, rest in zip(received, self._swap_bytes(rests, missing))
        ]

    def post(self, sends: Messages, receives: Messages, tag: int = _DATA_TAG) -> Finish:
        """Start messages over gloo. Receives go first, or their notice would queue behind data.

        If a peer is lost, the others still get their messages, so that none is left waiting for us.
        """
        group: Any = self.peers.group
        messages = [*receives, *sends]
        works, failures = [], []

        def start() -> None:
            for position, (peer, flat) in enumerate(messages):
                call = group.recv if position < len(receives) else group.send
                try:
                    works.append((peer, call([flat], peer, tag)))
                except RuntimeError as error:
                    failures.append((peer, error))

        def finish() -> None:
            with self._waiting():
                for peer, work in works:
                    try:
                        work.wait()
                    except RuntimeError as error:
                        failures.append((peer, error))
                if failures:
                    peer, cause = failures[0]
                    raise Lost(
                        f"gave up waiting for rank {self.peers.global_ranks()[peer]}. Has a rank "
                        f"stopped, or skipped this call? The cause: {cause}"
                    ) from cause

        with self._waiting():
            gloo_groups.reaching(group, [peer for peer, _ in messages], start)
        return finish

    def all_to_all(
        self, into: torch.Tensor, out: torch.Tensor, incoming: list[int], outgoing: list[int]
    ) -> None:
        """Over NCCL. The current stream waits for it, and the host does not.

        That wait also covers both buffers, if they were allocated on the current stream.
        """
        claims.check_free(self.peers, self.gpu)
        backend: Any = nccl.dist  # type: ignore[attr-defined]
        with self._waiting():
            backend.all_to_all_single(into, out, incoming, outgoing, self.peers.group, True).wait()

    def run(self, *collectives: Collective) -> None:
        """Collectives of even size, all on the host or all on `gpu`."""
        backend = backend_for(self.peers, collectives[0].local.device)
        with self._waiting():
            for finish in [backend.start(collective) for collective in collectives]:
                finish()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """An error leaves the flag set, which marks it as the backend's."""
        self.detector.progress.wait(True)
        yield
        self.detector.progress.wait(False)

    def _swap_frames(self, frames: Mapping[int, _Bytes]) -> Mapping[int, _Bytes]:
        size, world = _HEAD.size + self.room + _TEXT_BYTES, self.peers.world
        if not self.has_gloo:
            padded = [bytes(frames.get(peer, b"")).ljust(size) for peer in range(world)]
            arrived = self._swap_bytes(padded, [size] * world)
            return {peer: arrived[peer].numpy().data for peer in self.others}
        if world > MESH_RANKS:
            return self._pass_round(frames, size)
        if world == 2:
            return self._trade({peer: [frames[peer]] for peer in self.others}, self.others, size)
        if self.peers.rank == 0:
            return self._relay(frames, size * (world - 1))
        peers = sorted(self.others)
        bundle = self._trade({0: [frames[peer] for peer in peers]}, [0], size * (world - 1))[0]
        return dict(zip(peers, _frames_in(bundle)))

    def _relay(self, frames: Mapping[int, _Bytes], size: int) -> Mapping[int, _Bytes]:
        """A bundle has a frame for, or from, every rank but the one at the other end, in order."""
        try:
            bundles = self._trade({}, self.others, size)
        except Lost as error:
            notice = [self._notice(error)] * len(self.others)
            with contextlib.suppress(Lost):
                self._trade(dict.fromkeys(self.others, notice), [], 0)
            self.detector.progress.wait(True)
            raise
        inboxes: dict[int, list[_Bytes]] = {0: [], **{peer: [frames[peer]] for peer in self.others}}
        for sender, bundle in bundles.items():
            takers = (inbox for peer, inbox in inboxes.items() if peer != sender)
            for inbox, frame in zip(takers, _frames_in(bundle)):
                inbox.append(frame)
        own = inboxes.pop(0)
        self._trade(inboxes, [], 0)
        return dict(zip(self.others, own))

    def _pass_round(self, frames: Mapping[int, _Bytes], size: int) -> Mapping[int, _Bytes]:
        """The frame for the rank i places on makes a hop for each bit of i, and keeps its slot."""
        rank, world = self.peers.rank, self.peers.world
        slots = {(peer - rank) % world: frames[peer] for peer in self.others}
        for step in distances(world):
            moving, source = [slot for slot in slots if slot & step], (rank - step) % world
            bundle = {(rank + step) % world: [slots[slot] for slot in moving]}
            try:
                arrived = self._trade(bundle, [source], size * len(moving))[source]
                slots.update(zip(moving, _frames_in(arrived)))
            except Lost as error:  # The later rounds still run, and spread the news.
                slots = dict.fromkeys(slots, self._notice(error))
        return {(rank - slot) % world: frame for slot, frame in slots.items()}

    def _notice(self, error: Lost) -> bytes:
        return _frame(Note(ascii(f"rank {self.detector.rank} {error}")[1:-1].encode()), _FAILED)

    def _await_gpu(self) -> None:
        """A copy to the host would wait until torch's watchdog ended the process, naming nobody."""
        moment, began = streams.Moment(self.gpu), time.monotonic()
        with self._waiting():
            while not moment.wait(0.25):
                limit, waited = watchdog.settle_timeout(self.peers, None), time.monotonic() - began
                if waited > limit or (self.detector.lost and waited > ROLL_CALL_SECONDS):
                    how = "timed out" if waited > limit else "was given up"
                    claims.spoil(self.peers, text := f"an exchange over NCCL {how}")
                    raise Lost(f"{text} after {waited:.0f} s")

    def _trade(
        self, bundles: Mapping[int, Sequence[_Bytes]], senders: Sequence[int], size: int
    ) -> dict[int, _Bytes]:
        """Receive up to `size` bytes from each sender: gloo lets a message be shorter."""
        inboxes = {peer: np.empty(size, np.uint8) for peer in senders}
        sends = [(peer, as_tensor(bytearray().join(frames))) for peer, frames in bundles.items()]
        receives = [(peer, torch.from_numpy(inbox)) for peer, inbox in inboxes.items()]
        self.post(sends, receives, _NOTE_TAG)()
        return {peer: inbox.data for peer, inbox in inboxes.items()}

    def _swap_bytes(self, texts: Sequence[bytes], incoming: list[int]) -> Sequence[torch.Tensor]:
        if not self.has_gloo:
            into = torch.empty(sum(incoming), dtype=torch.uint8, device=self.gpu)
            out = as_tensor(bytearray().join(texts)).to(self.gpu)
            self.all_to_all(into, out, incoming, list(map(len, texts)))
            self._await_gpu()
            return into.cpu().split_with_sizes(incoming)
        inbox = [torch.empty(size, dtype=torch.uint8, device=HOST) for size in incoming]
        sends = [(peer, as_tensor(bytearray(texts[peer]))) for peer in self.others if texts[peer]]
        self.post(sends, [(peer, inbox[peer]) for peer in self.others if incoming[peer]])()
        return inbox


def as_tensor(data: bytearray) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device=HOST)
    return torch.frombuffer(data, dtype=torch.uint8)


def _has_gloo(peers: Peers) -> bool:
    """Whether host memory can travel as it is. Alone, it has nowhere to go."""
    return peers.world == 1 or (peers.backends().get("cpu") == "gloo" and not peers.uses_nccl(HOST))


def _frame(note: Note, longest: int) -> bytes:
    enclosed = b"" if note.enclosed is None else note.enclosed.numpy().data
    head = _HEAD.pack(len(enclosed), len(note.text), longest)
    return b"".join((head, enclosed, note.text[:_TEXT_BYTES]))


def _frames_in(bundle: _Bytes) -> Iterator[_Bytes]:
    """The caller knows how many there are, and takes no more."""
    start = 0
    while True:
        enclosed, length, _ = _HEAD.unpack_from(bundle, start)
        stop = start + _HEAD.size + enclosed + min(length, _TEXT_BYTES)
        yield bundle[start:stop]
        start = stop
