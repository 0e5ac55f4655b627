"""A plan's gather or regather: ranges of shards go out, and whole parameters are filled in."""

from collections.abc import Sequence

import torch

from ..buffers import layout
from ..buffers.copier import Copier, precompile
from ..buffers.staging import Staging
from ..scheduler.replay import Replay
from ..scheduler.ticket import Ticket
from ..transport import streams
from ..transport.collective import Collective
from .guard import unguarded
from .reduction import Range, label_of, shard_spans


class Gather:
    def __init__(self, replay: Replay, ranges: list[Range], device: torch.device) -> None:
        self.replay, self.device = replay, device
        self.world = world = replay.session.peers.world
        self.slots, spans = shard_spans(ranges, world)
        self.label = label_of("gather", self.slots)
        self.dtype = dtype = self.slots[0].dtype
        precompile([dtype], dtype, device)
        part = layout.in_order(spans, layout.alignment(dtype.itemsize))
        numels = [slot.numel for slot in self.slots]
        own = [torch.Size([layout.shard_numel(numel, world)]) for numel in numels]
        traits = [dtype] * len(numels), dtype, device
        self.packer = Copier(part, own, *traits)
        shapes = [slot.shape for slot in self.slots]
        self.unpacker = Copier(layout.rank_major(part, numels, world), shapes, *traits)

    def send(
        self, shards: Sequence[torch.Tensor], wholes: Sequence[torch.Tensor | None]
    ) -> Ticket | None:
        """A whole that is None is not wanted. Returns None if the ranges are empty in a shard."""
        if not self.packer.layout.numel:
            return None
        ticket = _Gathering(self, shards, wholes)
        self.replay.put(ticket)
        return ticket


class _Gathering(Ticket):
    """The wholes belong to the stream that makes this, and are held until the device is done."""

    def __init__(
        self, gather: Gather, shards: Sequence[torch.Tensor], wholes: Sequence[torch.Tensor | None]
    ) -> None:
        nbytes = gather.unpacker.layout.numel * gather.dtype.itemsize
        super().__init__(gather.replay.session, gather.label, gather.device, nbytes)
        self._gather: Gather | None = gather
        self._shards, self._wholes = shards, wholes
        self._rows: Staging | None = None

    def pack(self) -> Collective:
        gather = self._gather
        assert gather is not None
        with unguarded():
            own = Staging(self._shards, gather.packer, gather.dtype, self.device)
            own.fill()
            # The host may run a whole step ahead of a GPU. A view of a parameter that we still
            # held then would be taken for the program's own alias.
            copied = streams.current(self.device) is not None and any(
                isinstance(whole, torch.nn.Parameter) for whole in self._wholes
            )
            self._rows = Staging(self._wholes, gather.unpacker, gather.dtype, self.device, copied)
        return Collective("all_gather", own.flat, self._rows.flat.view(gather.world, -1))

    def unpack(self) -> None:
        assert self._rows is not None
        with unguarded():
            self._rows.drain()

    def release(self) -> None:
        self._gather, self._shards, self._wholes, self._rows = None, (), (), None
