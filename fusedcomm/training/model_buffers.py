"""Keeps a model's buffers in step as DDP does: a forward pass starts from rank 0's.

Note [Buffers]
DDP broadcasts as a forward pass begins. That would hang when one rank evaluates alone, and would
queue behind the very gradients that `overlap_forward` leaves in flight. So rank 0 also sends a
snapshot at the end of each backward. Whichever pass comes next takes that, wherever this rank has
not changed its own values in between.
"""

import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import nn

from .. import _torch
from ..buffers import checks
from ..runtime.replay import Replay
from ..runtime.ticket import Bare
from ..transport import streams
from ..transport.buckets import Bucket, Traits, plan_buckets, run_buckets
from ..transport.collective import Collective
from .joining import Joining
from .options import Options

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


class _Piece(NamedTuple):
    bucket: Bucket
    own: torch.Tensor
    received: torch.Tensor
    ticket: Bare


def broadcast(replay: Replay, tensors: list[torch.Tensor], source: int = 0) -> None:
    """Autograd is not told: BatchNorm saves its statistics, but never reads them."""
    peers = replay.session.peers
    if peers.world > 1:
        tensors = [tensor.data for tensor in tensors]
        buckets = plan_buckets(_traits(tensors), None)
        wires = {bucket.device: replay for bucket in buckets}
        own = peers.rank == source
        run_buckets(
            buckets, tensors, wires, "broadcast", world=peers.world, root=source, is_source=own
        )


class BufferSync:
    """See Note [Buffers]."""

    def __init__(
        self,
        model: nn.Module,
        replay: Replay,
        joining: Joining,
        options: Options,
        is_local: Callable[[str], bool],
    ) -> None:
        self._is_local = is_local
        self._model, self._replay, self._joining = model, replay, joining
        self._rank = replay.session.peers.rank
        self._wanted = options.forward_sync_buffers and replay.session.peers.world > 1
        self._may_block = not options.overlap_forward
        self._pieces: list[_Piece] = []
        self._versions: list[tuple[int, int]] = []
        self._watched: list[tuple[int, int]] | None = None
        self._options = options
        # These two change only in training, so they are the same on every rank.
        self._due = True
        self._covered = False

    def start(self) -> None:
        """The ranks have compared their buffers, and all have memory."""
        self._holders = _holders(self._model.named_modules())
        self._prefixes = {id(module): prefix for prefix, module in self._holders}
        if self._options.broadcast_buffers:
            broadcast(self._replay, self.buffers())
        self._holders = self._holders if self._wanted else []
        self._traits = _traits(self.buffers())
        self.never_synced = bool(self._traits)

    def buffers(self, statistics: bool = True) -> list[torch.Tensor]:
        """`statistics` are those of normalization layers, which training never reads."""
        found = {
            id(buffer): buffer
            for prefix, module in self._holders
            if statistics or not isinstance(module, _torch.NormLayer)
            for name, buffer in _torch.own_buffers(module).items()
            if buffer is not None
            and not self._is_local(prefix + name)
            and not checks.flaw(buffer, written=True)
        }
        return list(found.values())

    def before_training(self, modules: list[tuple[str, nn.Module]], syncing: bool) -> bool:
        """Returns whether rank 0 has edited buffers in a way that the others will not follow."""
        edited = self.never_synced = False
        if self._wanted:  # One may have been registered since.
            # Compiling a module adds to its name, but "local" goes by the name that it had.
            self._holders = [(self._prefixes.get(id(m), own), m) for own, m in _holders(modules)]
        if self._holders and self._due and (self._may_block or not self._covered):
            self._joining.announce("the buffers", always=True)
            self.share(self._joining.source if self._joining.active else 0)
        else:
            edited = bool(self._pieces) and not self._rank
            edited = edited and self._versions != _versions(self.buffers())
            self.take_snapshot()
        self._due, self._covered = syncing, False
        return edited

    def send_snapshot(self) -> None:
        if not self._holders or self._joining.active:
            return
        buffers = self._agreed_buffers()
        self._versions = _versions(buffers)
        self._pieces, self._covered = [], True
        for bucket in plan_buckets(self._traits, None):
            own = _packed(bucket, buffers)
            received = torch.empty_like(own) if self._rank else own
            ticket = Bare(self._replay.session, Collective("broadcast", received), "the buffers")
            self._replay.put(ticket)
            self._pieces.append(_Piece(bucket, own, received, ticket))

    def take_snapshot(self) -> None:
        """May wait, but launches nothing."""
        pieces, self._pieces = self._pieces, []
        if not pieces or not self._rank:
            return
        buffers = [buffer.data for buffer in self.buffers()]
        if _traits(buffers) != self._traits:
            return
        for bucket, own, received, ticket in pieces:
            ticket.wait()
            for each in (own, received):  # Backward made them, perhaps on another stream.
                streams.lend(each)
            bits = _BITS[bucket.dtype.itemsize]
            now = _packed(bucket, buffers).view(bits)
            merged = torch.where(now == own.view(bits), received.view(bits), now)
            bucket.copier.unpack([buffers[i] for i in bucket.indices], merged.view(bucket.dtype))

    def watch(self, training: bool) -> None:
        """A pass without gradients, or in evaluation mode, begins."""
        self.never_synced = False
        self._watched = _versions(self.buffers(statistics=False)) if training else None

    def changed_under_watch(self) -> bool:
        before, self._watched = self._watched, None
        return before is not None and before != _versions(self.buffers(statistics=False))

    def discard(self) -> None:
        self._pieces = []

    def share(self, source: int) -> None:
        """Every rank takes the buffers of `source` now."""
        self.discard()
        broadcast(self._replay, self._agreed_buffers(), source)

    def restart(self) -> None:
        """The ranks have not all made the same passes."""
        self._due, self._covered = True, False

    def _agreed_buffers(self) -> list[torch.Tensor]:
        """A rank whose buffers have changed in size sends nothing until it knows that all have."""
        buffers = self.buffers()
        if (traits := _traits(buffers)) != self._traits:
            names = {id(buffer): name for name, buffer in self._model.named_buffers()}
            changed = (b for b, new, old in zip(buffers, traits, self._traits) if new != old)
            first = next(changed, buffers[-1] if buffers else None)
            size = () if first is None else tuple(first.shape)
            digest = zlib.crc32(repr([trait[:2] for trait in traits]).encode())
            self._replay.meet(
                f"a change of the buffer {names.get(id(first))!r} to shape {size} (checksum "
                f'{digest:08x}; place a buffer that differs by rank as "local")'
            )
            self._traits = traits
        return buffers


def _holders(modules: Iterable[tuple[str, nn.Module]]) -> list[tuple[str, nn.Module]]:
    return [(name and f"{name}.", each) for name, each in modules if _torch.own_buffers(each)]


def _packed(bucket: Bucket, buffers: list[torch.Tensor]) -> torch.Tensor:
    flat = torch.empty(bucket.copier.layout.numel, dtype=bucket.dtype, device=bucket.device)
    bucket.copier.pack([buffers[index] for index in bucket.indices], flat)
    return flat


def _traits(tensors: list[torch.Tensor]) -> Traits:
    return tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)


def _versions(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    return [
        (id(tensor), 0 if tensor.is_inference() else _torch.version(tensor)) for tensor in tensors
    ]
