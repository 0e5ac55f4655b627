"""One call on one rank: its checks, the ranks' agreement, and the delivery of its messages.

See Note [Notes before data]. Every verdict here is drawn from what all ranks have, so that either
all go on to the data or all raise.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from itertools import chain
from types import TracebackType
from typing import Any

import torch

from ..errors import FusedCommError, InputError, MismatchError
from ..transport import streams
from ..transport.backends.uneven import HOST, Link, Note
from ..transport.collective import Collective, Finish
from ..transport.peers import Group, Peers, by_value
from . import packing
from .forms import Form
from .packing import Landing, Pieces, size_of

# Over gloo, a piece of this size is cheaper to send on its own than to pack with others.
_ALONE_BYTES = 1 << 20
# Up to here, an uneven all-gather over NCCL spends memory on a copy per rank to take one launch.
_COPIES_BYTES = 32 << 20


class Call:
    """Use it in a `with` block, which names the rank at fault in a backend's error."""

    def __init__(self, name: str, group: Group) -> None:
        self.peers = Peers.of(group)
        self.rank, self.world = self.peers.rank, self.peers.world
        self.ranks = self.peers.global_ranks()
        self._name = name
        self._link = Link(self.peers)
        self._obstacles: list[str | None] = []
        self._sent: set[int] = set()  # Peers whose message went with its note.
        self._arrived: dict[int, torch.Tensor] = {}
        self._watched = self._link.detector.call(name, waiting=False)

    def __enter__(self) -> "Call":
        if streams.capturing():
            # Without gloo, telling the other ranks would itself be a launch.
            with self.checking() if self._link.has_gloo else contextlib.nullcontext():
                streams.refuse_capture(self._name, "the hosts wait for each other in it")
        self._watched.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._watched.__exit__(kind, error, trace)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Whatever the block raises, the other ranks learn of it in their `agree`."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            refusal = (
                f"was given bad input: {error}"
                if isinstance(error, InputError)
                else f"failed in {self._name}: {cause}"
            )
            refusal += self._link.detector.whereabouts()
            self._link.swap([Note(json.dumps(refusal).encode())] * self.world)
            raise

    def root(self, rank: int, what: str) -> int:
        """The rank within the group. All ranks must give the same one, so it joins the name."""
        root = self.peers.from_global(rank, what)
        self._name += f"({what}={self.ranks[root]})"
        return root

    def agree(
        self, facts: object = None, sends: Sequence[Pieces] = (), *, each: Sequence[object] = ()
    ) -> list[Any]:
        """Tell every rank our `facts`, or its own entry of `each`, and return what they tell us.

        `sends` are the messages that will be delivered. Small ones leave now.
        """
        head = self._name, self._link.obstacle()
        with self.checking():
            texts = [json.dumps((*head, entry)).encode() for entry in each or [facts]]
            enclosures = self._enclosures(sends)
        notes = self._link.swap(
            [Note(texts[peer if each else 0], enclosures.get(peer)) for peer in range(self.world)]
        )
        self._sent = set(enclosures)
        self._arrived = {p: n.enclosed for p, n in enumerate(notes) if n.enclosed is not None}
        told = json.loads(b"[%b]" % b",".join([note.text for note in notes]))
        for rank, entry in zip(self.ranks, told):
            if isinstance(entry, str):
                raise MismatchError(f"rank {rank} {entry}")
        names, self._obstacles, everyone = map(list, zip(*told))
        if len(set(names)) > 1:
            raise MismatchError(f"the ranks differ: the call is {by_value(names, self.ranks)}")
        return everyone

    def home(self, form: Form, own: torch.Tensor | None = None) -> torch.device:
        """Where results of this form belong: beside our own tensor, or else on a like device."""
        if own is not None and own.device.type == form.device:
            return own.device
        if form.device in ("", "cpu"):
            return HOST
        if self._link.gpu.type == form.device:
            return self._link.gpu
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or accelerator.type != form.device:
            return HOST
        return torch.device(form.device, torch.accelerator.current_device_index())

    def start(self, sends: Sequence[Pieces], receives: Sequence[Pieces], form: Form) -> Finish:
        """Send `sends[peer]` and fill `receives[peer]`. On all ranks, `form` picks one backend.

        Both ends of a message have pieces of the same sizes. Those that receive are contiguous.
        """
        if not self._takes_nccl(form):
            return self._start_on_gloo(sends, receives)
        gpu = self._link.gpu
        landing = Landing([*chain(*receives)], gpu)
        out = packing.pack([*chain(*sends)], gpu)
        self._link.all_to_all(landing.flat, out, [*map(size_of, receives)], [*map(size_of, sends)])
        return landing.settle

    def all_gather(self, own: torch.Tensor, parts: Pieces, form: Form) -> None:
        sizes = [part.nbytes for part in parts]
        if not self._takes_nccl(form):
            self._start_on_gloo([[own]] * self.world, [[part] for part in parts])()
            return
        if not any(sizes):
            return
        link = self._link
        landing, out = Landing(parts, link.gpu), packing.pack([own], link.gpu)
        if len(set(sizes)) == 1:
            link.run(Collective("all_gather", out, landing.flat.view(self.world, -1)))
        elif max(sizes) * self.world <= _COPIES_BYTES:
            link.all_to_all(landing.flat, out.repeat(self.world), sizes, [len(out)] * self.world)
        else:
            places = landing.flat.split_with_sizes(sizes)
            places[self.rank].copy_(out)
            link.run(*(Collective("broadcast", p, root=r) for r, p in enumerate(places) if len(p)))
        landing.settle()

    def broadcast(self, pieces: Pieces, root: int, form: Form) -> None:
        """The pieces are read on `root`, and filled elsewhere."""
        if root in self._arrived:
            packing.unpack(pieces, self._arrived[root])
            return
        if self._sent or self.world == 1 or not size_of(pieces):
            return
        device = self._link.gpu if self._takes_nccl(form) else HOST
        if self.rank == root:
            self._link.run(Collective("broadcast", packing.pack(pieces, device), root=root))
        else:
            landing = Landing(pieces, device)
            self._link.run(Collective("broadcast", landing.flat, root=root))
            landing.settle()

    def _takes_nccl(self, form: Form) -> bool:
        if not self._link.uses_nccl(torch.device(form.device or "cpu")):
            return False
        for rank, obstacle in zip(self.ranks, self._obstacles):
            if obstacle:
                raise FusedCommError(f"{self._name} cannot run, since on rank {rank} {obstacle}")
        return True

    def _enclosures(self, sends: Sequence[Pieces]) -> dict[int, torch.Tensor]:
        link = self._link
        packed: dict[int, torch.Tensor] = {}  # By identity: a message for everyone is packed once.
        enclosures = {}
        for peer in link.others if sends else ():
            message = sends[peer]
            if 0 < size_of(message) <= link.room and not link.uses_nccl(message[0].device):
                if id(message) not in packed:
                    packed[id(message)] = packing.pack(message, HOST)
                enclosures[peer] = packed[id(message)]
        return enclosures

    def _start_on_gloo(self, sends: Sequence[Pieces], receives: Sequence[Pieces]) -> Finish:
        packed: dict[int, list[torch.Tensor]] = {}
        outgoing, landings = [], []
        for peer in self._link.others:
            message = sends[peer]
            if peer not in self._sent:
                if id(message) not in packed:
                    packed[id(message)] = [packing.pack(run, HOST) for run in _runs(message)]
                outgoing += [(peer, flat) for flat in packed[id(message)]]
            if peer not in self._arrived:
                landings += [(peer, Landing(run, HOST)) for run in _runs(receives[peer])]
        arrive = self._link.post(outgoing, [(peer, each.flat) for peer, each in landings])

        def finish() -> None:
            for target, source in zip(receives[self.rank], sends[self.rank]):
                packing.copy(target, source)
            for peer, flat in self._arrived.items():
                packing.unpack(receives[peer], flat)
            arrive()
            for _, landing in landings:
                landing.settle()

        return finish


def _runs(message: Pieces) -> list[Pieces]:
    """What travels together over gloo. It follows from the sizes alone, which both ends know."""
    small = [piece for piece in message if 0 < piece.nbytes < _ALONE_BYTES]
    alone: list[Pieces] = [[piece] for piece in message if piece.nbytes >= _ALONE_BYTES]
    return [small, *alone] if small else alone
