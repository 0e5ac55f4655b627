"""A plan's all-reduce or reduce-scatter, and the order in which backward sends them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..buffers import layout
from ..buffers.copier import Copier, precompile
from ..kernels.table import FLOATS
from ..planning.plan import Operation, Plan
from ..scheduler.replay import Replay
from ..scheduler.ticket import Bare
from ..transport import streams
from ..transport.collective import Collective, scales
from .slots import Slot

Gradients = Sequence[torch.Tensor | None]
_FIRST_BUCKET_BYTES = 32 << 20


class Range(NamedTuple):
    slot: Slot
    start: int
    stop: int


def ranges_of(plan: Plan, operation: Operation, slots: dict[str, Slot]) -> list[Range]:
    return [Range(slots[plan.parameters[index].name], *span) for index, *span in operation.parts]


def plain_buckets(slots: list[Slot]) -> list[list[Range]]:
    """Until there is a plan: whole parameters, last first, in buckets of one dtype."""
    buckets: list[list[Range]] = []
    filling: dict[torch.dtype, tuple[list[Range], int]] = {}
    for slot in reversed(slots):
        bucket, nbytes = filling.get(slot.dtype, ([], _FIRST_BUCKET_BYTES))
        if nbytes + slot.nbytes > _FIRST_BUCKET_BYTES:
            bucket, nbytes = [], 0
            buckets.append(bucket)
        bucket.append(Range(slot, 0, slot.numel))
        filling[slot.dtype] = bucket, nbytes + slot.nbytes
    return buckets


def shard_spans(ranges: list[Range], world: int) -> tuple[list[Slot], list[layout.Span]]:
    """The slots, each once, and their ranges within one of `world` shards."""
    slots = list(dict.fromkeys(each.slot for each in ranges))
    index = {slot: position for position, slot in enumerate(slots)}
    cut = layout.shard_numel
    return slots, [
        (index[slot], cut(start, world), cut(stop, world)) for slot, start, stop in ranges
    ]


def label_of(verb: str, slots: list[Slot]) -> str:
    others = f" and {len(slots) - 1} more" if len(slots) > 1 else ""
    return f"the {verb} of {slots[0].name!r}{others}"


def travelling_dtype(dtype: torch.dtype, wire_dtype: torch.dtype | None) -> torch.dtype:
    narrower = wire_dtype is not None and dtype in FLOATS and wire_dtype.itemsize < dtype.itemsize
    return wire_dtype if wire_dtype is not None and narrower else dtype


class Reduction:
    """Averages ranges of gradients, always from a packed copy.

    Until backward ends, autograd may still be reading the memory of a gradient that it has handed
    over, so that is never written in place. After the gradients comes a flag per parameter: whether
    this rank has one. A flag that sums to zero leaves `.grad` None, as DDP does.
    """

    def __init__(
        self,
        replay: Replay,
        ranges: list[Range],
        device: torch.device,
        wire_dtype: torch.dtype | None,
        scatter: bool,
    ) -> None:
        world = replay.session.peers.world
        self._replay, self._device, self._scatter = replay, device, scatter
        self._shards = shards = world if scatter else 1
        self.slots, spans = shard_spans(ranges, shards)
        self.label = label_of("reduce-scatter" if scatter else "all-reduce", self.slots)
        dtype, count = self.slots[0].dtype, len(self.slots)
        self._dtype = travelling_dtype(dtype, wire_dtype)
        _, self._before, self._after = scales("avg", self._dtype, world)
        for stats in (False, True):  # Clipping may first ask for them with transfers in flight.
            precompile([dtype], self._dtype, device, stats=stats)
        self._all_present = torch.ones(shards, count, dtype=dtype, device=device)
        part = layout.in_order([*spans, (count, 0, count)], layout.alignment(self._dtype.itemsize))
        shapes = [slot.shape for slot in self.slots] + [self._all_present.shape]
        traits = [dtype] * len(shapes), self._dtype, device
        self._numel = part.numel
        if scatter:
            numels = [shape.numel() for shape in shapes]
            self._packer = Copier(layout.rank_major(part, numels, world), shapes, *traits)
            own = [torch.Size([layout.shard_numel(numel, world)]) for numel in numels]
            self._unpacker = Copier(part, own, *traits)
        else:
            self._packer = self._unpacker = Copier(part, shapes, *traits, keep_views=True)
        # Where a whole gradient lies ready for use, with no cast or scale left to apply.
        as_is = not scatter and self._dtype == dtype and self._after == 1.0
        self._offsets = {
            self.slots[index]: offset
            for index, _, length, offset in (part.segments if as_is else ())
            if 0 <= index < count and length == self.slots[index].numel
        }
        self.ticket: Bare | None = None
        self._result: torch.Tensor | None = None
        self._sent_on: object = None  # The stream that allocated a reduce-scatter's result.
        self._present: list[bool] = []

    def send(self, gradients: Gradients) -> None:
        """Pack on the current stream, behind every stream that produced a gradient, and launch."""
        device, here = self._device, streams.current(self._device)
        others = {slot.stream for slot in self.slots} - {here, None}
        streams.wait(device, [streams.record(device, stream) for stream in others])
        self._sent_on = here
        self._present = [gradient is not None for gradient in gradients]
        flags = self._all_present
        if not all(self._present):
            flags = flags * torch.tensor(self._present, device=device)
        with torch.inference_mode(False):
            if self._scatter or self._result is None:  # An all-reduce keeps its buffer.
                self._result = self._empty(self._numel)
            flat = self._empty(self._shards * self._numel) if self._scatter else self._result
        self._packer.pack([*gradients, flags], flat, self._before)
        collective = Collective("all_reduce", flat)
        if self._scatter:
            collective = Collective("reduce_scatter", self._result, flat.view(self._shards, -1))
        self.ticket = Bare(self._replay.session, collective, self.label)
        for stream in others:  # They own the gradients' memory, which the caller may now free.
            with streams.on(device, stream):
                streams.wait(device, self.ticket.ready)
        self._replay.put(self.ticket)

    def receive(
        self, target: Callable[[Slot], torch.Tensor | None], stats: torch.Tensor | None = None
    ) -> None:
        """Wait, and unpack each gradient that some rank had into `target(slot)`, unless None."""
        assert self.ticket is not None and self._result is not None
        self.ticket.wait()
        result, present = self._result, self._present
        if not all(present):  # Only then does the host wait for a GPU.
            present = [bool(flag) for flag in result[-len(present) :].tolist()]
        targets = [target(slot) if used else None for slot, used in zip(self.slots, present)]
        if stats is not None or any(each is not None for each in targets):
            self._unpacker.unpack([*targets, None], result, self._after, stats)
        if self._scatter:
            # Hooks run on the forward pass's stream, but backward ends on its caller's.
            if self._sent_on != streams.current(self._device):
                unpacked = streams.record(self._device)
                with streams.on(self._device, self._sent_on):
                    streams.wait(self._device, [unpacked])
            self._result = None

    def view_of(self, slot: Slot) -> torch.Tensor | None:
        """The averaged gradient in the buffer, if it is whole there. Good until the next send."""
        offset = self._offsets.get(slot)
        if offset is None or self._result is None:
            return None
        return self._result[offset : offset + slot.numel].view(slot.shape)

    def _empty(self, numel: int) -> torch.Tensor:
        return torch.empty(numel, dtype=self._dtype, device=self._device)


class Sender:
    """Sends reductions in order, each as soon as its gradients are complete.

    Those from `held` on wait for the end of backward. That costs nothing, since `held` has the
    gradient that comes last. So a rank on which backward fails never completes the step, and no
    other rank can apply part of it.
    """

    def __init__(
        self, reductions: list[Reduction], first_used: Slot, send: Callable[[Reduction], None]
    ) -> None:
        self.reductions = reductions
        self.positions: dict[Slot, list[int]] = {}
        for position, reduction in enumerate(reductions):
            for slot in reduction.slots:
                self.positions.setdefault(slot, []).append(position)
        self.held = self.positions[first_used][0]
        self._send = send
        self.begin()

    def begin(self) -> None:
        self._next = 0
        self._missing = [len(reduction.slots) for reduction in self.reductions]

    def has_sent(self, slot: Slot) -> bool:
        return self.positions[slot][0] < self._next

    def ready(self, slot: Slot) -> None:
        for position in self.positions[slot]:
            self._missing[position] -= 1
        while self._next < self.held and not self._missing[self._next]:
            self.flush(self._next + 1)

    def flush(self, stop: int | None = None) -> None:
        for reduction in self.reductions[self._next : stop]:
            self._next += 1
            self._send(reduction)
