"""A plan's gather or regather: ranges of shards go out, and whole parameters are filled in."""

from collections.abc import Mapping, Sequence

import torch

from ..buffers import layout
from ..buffers.copier import Copier, precompile
from ..buffers.staging import Staging
from ..scheduler.replay import Replay
from ..scheduler.session import Session
from ..scheduler.ticket import Ticket
from ..transport import streams
from ..transport.collective import Collective
from .guard import unguarded
from .reduction import Range, label_of, shard_spans
from .slots import Slot

# On the CPU, a transfer of their own costs less than copying this many bytes in and out.
_ALONE_BYTES = 1 << 20


class Gather:
    """One transfer on a GPU. On the CPU each large parameter goes alone, straight into place."""

    def __init__(self, replay: Replay, ranges: list[Range], device: torch.device) -> None:
        self._replay = replay
        self.slots = list(dict.fromkeys(each.slot for each in ranges))
        world, on_host = replay.session.peers.world, streams.runtime(device) is None
        groups: dict[Slot | None, list[Range]] = {None: []}
        for each in ranges:
            slot = each.slot
            in_place = each.stop - each.start == slot.numel and not slot.numel % world
            alone = on_host and in_place and slot.nbytes >= _ALONE_BYTES
            groups.setdefault(slot if alone else None, []).append(each)
        buckets = (_Bucket(group, world, device) for group in groups.values() if group)
        self._buckets = [bucket for bucket in buckets if bucket.packer.layout.numel]

    def send(
        self,
        shards: Mapping[Slot, torch.Tensor],
        wholes: Mapping[Slot, torch.Tensor],
        agreed: bool = False,
    ) -> Ticket | None:
        """Fills the wholes that are given. Returns the last ticket, or None if nothing is sent.

        With `agreed`, every rank gives the same ones, so a transfer that has none is left out.
        """
        ticket = None
        for bucket in self._buckets:
            if agreed and wholes.keys().isdisjoint(bucket.slots):
                continue
            own, wanted = [shards[s] for s in bucket.slots], [wholes.get(s) for s in bucket.slots]
            ticket = _Gathering(self._replay.session, bucket, own, wanted)
            self._replay.put(ticket)
        return ticket


class _Bucket:
    def __init__(self, ranges: list[Range], world: int, device: torch.device) -> None:
        self.world, self.device = world, device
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


class _Gathering(Ticket):
    """The wholes belong to the stream that makes this, and are held until the device is done."""

    def __init__(
        self,
        session: Session,
        bucket: _Bucket,
        shards: Sequence[torch.Tensor],
        wholes: Sequence[torch.Tensor | None],
    ) -> None:
        nbytes = bucket.unpacker.layout.numel * bucket.dtype.itemsize
        super().__init__(session, bucket.label, bucket.device, nbytes)
        self._bucket: _Bucket | None = bucket
        self._shards, self._wholes = shards, wholes
        self._rows: Staging | None = None

    def pack(self) -> Collective:
        bucket = self._bucket
        assert bucket is not None
        with unguarded():
            own = Staging(self._shards, bucket.packer, bucket.dtype, self.device)
            own.fill()
            # The host may run a whole step ahead of a GPU. A view of a parameter that we still
            # held then would be taken for the program's own alias.
            copied = streams.current(self.device) is not None and any(
                isinstance(whole, torch.nn.Parameter) for whole in self._wholes
            )
            self._rows = Staging(self._wholes, bucket.unpacker, bucket.dtype, self.device, copied)
        return Collective("all_gather", own.flat, self._rows.flat.view(bucket.world, -1))

    def unpack(self) -> None:
        assert self._rows is not None
        with unguarded():
            self._rows.drain()

    def release(self) -> None:
        # The threads keep the last ticket, and the bucket would keep the whole model alive.
        self._bucket, self._shards, self._wholes, self._rows = None, (), (), None
