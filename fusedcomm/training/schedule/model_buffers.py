"""Keeps a model's buffers in step as DDP does: a forward pass starts from rank 0's.

Note [Buffers]
DDP broadcasts as a forward pass begins, unless the one before had no gradients or ran under
`no_sync`. That would hang when one rank evaluates alone, and would queue behind the very gradients
that `overlap_forward` leaves in flight. So rank 0 also sends a snapshot at the end of each
backward, which an evaluation takes. With overlap a training pass takes it too, once a barrier has
shown that no rank has touched its buffers since.
"""

import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from ... import _torch
from ...buffers import checks
from ...buffers.bits import SAME_SIZED_INTEGER
from ...collectives.buckets import Bucket, Traits, plan_buckets
from ...runtime.program_order import ProgramOrderQueue
from ...runtime.work import FlatWork
from ...transport import streams
from ...transport.collective import Collective
from ..comm.sharing import broadcast
from .join import JoinLog


class BufferPolicy(NamedTuple):
    """When buffers are made alike."""

    at_start: bool
    in_forward: bool
    overlaps: bool  # Whether gradients may still be in flight as a pass begins.


class _Piece(NamedTuple):
    bucket: Bucket
    own: torch.Tensor
    received: torch.Tensor
    work: FlatWork


class BufferSync:
    """Syncs the buffers of a model, or of each model in a container. See Note [Buffers]."""

    def __init__(
        self,
        model: nn.Module,
        queue: ProgramOrderQueue,
        join: JoinLog,
        policy: BufferPolicy,
        is_local: Callable[[str], bool],
    ) -> None:
        self._join = join
        self._whole = _Buffers(model, "", queue, policy, is_local)
        self._members = {
            module: _Buffers(module, name, queue, policy, is_local)
            for name, module in _models_in(model, "")
            if module is not model
        }
        self._parts = [self._whole]
        self._broadcasts = policy.at_start

    @property
    def members(self) -> list[nn.Module]:
        """The models with buffers that the program calls in place of their container."""
        return list(self._members)

    @property
    def never_synced(self) -> bool:
        return all(part.never_synced for part in self._parts)

    def start(self) -> None:
        """The ranks have compared their buffers, and all have memory."""
        self._whole.start(self._broadcasts)
        for part in self._members.values():
            part.start(broadcasts=False)
        self._members = {m: part for m, part in self._members.items() if part.never_synced}
        self._parts = list(self._members.values()) or [self._whole]

    def begin_pass(
        self, module: nn.Module, modules: Iterable[tuple[str, nn.Module]] | None, syncing: bool
    ) -> None:
        """The program calls the model, whose `modules` those are, or one of the `members`."""
        if modules is not None:
            parts = self._parts
        else:
            parts = [self._members[module]] if module in self._members else []
        for part in parts:
            if not (module.training and torch.is_grad_enabled()):
                part.before_evaluation()
                continue
            if part.look(modules if part is self._whole else None) and self._join.active:
                self._join.poll("the buffers")
                self.share(self._join.source)
            part.before_training(syncing, shared=self._join.active)

    def send_snapshot(self) -> None:
        for part in () if self._join.active else self._parts:
            part.send_snapshot()

    def take_snapshot(self) -> None:
        """May wait, but launches nothing."""
        for part in self._parts:
            part.take_snapshot()

    def discard(self) -> None:
        """The buffers have been loaded, so no snapshot is to be taken."""
        for part in self._parts:
            part.discard()

    def share(self, source: int) -> None:
        """Every rank takes the buffers of `source` now."""
        for part in self._parts:
            part.share(source)

    def before_validation(self) -> None:
        """All ranks are about to evaluate, so they can broadcast just where DDP would."""
        for part in self._parts:
            part.before_validation()

    def restart(self) -> None:
        """The ranks have not all made the same passes."""
        for part in self._parts:
            part.restart()


class _Buffers:
    """Those of one model, which DDP would wrap by itself."""

    def __init__(
        self,
        model: nn.Module,
        name: str,
        queue: ProgramOrderQueue,
        policy: BufferPolicy,
        is_local: Callable[[str], bool],
    ) -> None:
        self._model, self._name, self._queue, self._is_local = model, name, queue, is_local
        self._rank = queue.session.peers.rank
        self._wanted = policy.in_forward and queue.session.peers.world > 1
        self._overlaps = policy.overlaps
        self._pieces: list[_Piece] = []
        self._edited = False  # Since the snapshot, as far as was seen when it was taken.
        # None until a pass without gradients. Then whether that began from rank 0's buffers.
        self._evaluated: bool | None = None
        # These three change only on all ranks at once, and so are the same on each.
        self._due = True
        self._covered = False
        self._unvalidated = False  # Whether a pass has synced since the last `before_validation`.

    def start(self, broadcasts: bool) -> None:
        self._holders = _holders(self._model.named_modules(prefix=self._name))
        self._prefixes = {id(module): prefix for prefix, module in self._holders}
        if broadcasts:
            broadcast(self._queue, self.buffers())
        self._holders = self._holders if self._wanted else []
        self._traits, self._versions = _traits(self.buffers()), _versions(self.buffers())
        self.never_synced = bool(self._traits)

    def buffers(self) -> list[torch.Tensor]:
        found = {
            id(buffer): buffer
            for prefix, module in self._holders
            for name, buffer in _torch.own_buffers(module).items()
            if buffer is not None
            and not self._is_local(prefix + name)
            and not checks.flaw(buffer, written=True)
        }
        return list(found.values())

    def look(self, modules: Iterable[tuple[str, nn.Module]] | None) -> bool:
        """Find buffers that were registered since. Returns whether this training pass syncs any."""
        if self._wanted:
            found = _holders(modules or self._model.named_modules(prefix=self._name))
            # Compiling a module adds to its name, but "local" goes by the name that it had.
            self._holders = [(self._prefixes.get(id(m), own), m) for own, m in found]
        self._syncs = self._due and bool(self.buffers())
        return self._syncs

    def before_training(self, syncing: bool, shared: bool) -> None:
        """After `look`. If they have just been `shared`, it only takes note of the pass."""
        if shared or not self._syncs or (self._covered and self._overlaps and self._untouched()):
            self._unpack_snapshot()
        else:
            self._share_unless_evaluated()
        self._due, self._covered, self._evaluated = syncing, False, None
        self._unvalidated = syncing and bool(self._traits)
        self._edited, self.never_synced = True, False  # The pass may write them.

    def before_evaluation(self) -> None:
        """A pass without gradients, or in evaluation mode, begins. This rank may be alone."""
        self.never_synced, grad = False, torch.is_grad_enabled()
        if grad or self._evaluated is None:
            self.take_snapshot()
            self._evaluated = None if grad else not (self._edited or self._changed())

    def before_validation(self) -> None:
        """The snapshot misses a pass with no backward, and what a callback has swapped in since."""
        if self._unvalidated:
            self.share(0)
            self._unvalidated, self._evaluated = False, True

    def send_snapshot(self) -> None:
        if not (buffers := self._agreed_buffers()):
            return
        self._versions = _versions(buffers)
        self._pieces, self._covered, self._edited = [], True, False
        for bucket in plan_buckets(self._traits):
            own = _packed(bucket, buffers)
            received = torch.empty_like(own) if self._rank else own
            work = FlatWork(self._queue.session, Collective("broadcast", received), "the buffers")
            self._queue.put(work)
            self._pieces.append(_Piece(bucket, own, received, work))

    def take_snapshot(self) -> None:
        self._edited = self._edited or (bool(self._pieces) and self._changed())
        self._unpack_snapshot()

    def discard(self) -> None:
        self._pieces, self._edited, self._evaluated = [], True, None

    def share(self, source: int) -> None:
        self._pieces = []
        broadcast(self._queue, self._agreed_buffers(), source)

    def restart(self) -> None:
        self._due, self._covered, self._evaluated = True, False, None
        self._unvalidated = False

    def _untouched(self) -> bool:
        """Whether the snapshot is all that any rank needs."""
        touched = not self._pieces or self._evaluated is not None or self._changed()
        subject = f"a training pass of {self._name or 'the model'}, which has buffers"
        return not self._queue.barrier(subject, flag=touched).flagged

    def _changed(self) -> bool:
        """Since the snapshot. Comparing the values on a GPU would make the host wait."""
        buffers = self.buffers()
        if self._versions != _versions(buffers) or self._traits != _traits(buffers):
            return True
        return any(
            not _packed(bucket, buffers).view(torch.uint8).equal(own.view(torch.uint8))
            for bucket, own, *_ in self._pieces
            if streams.runtime(bucket.ranges.device) is None
        )

    def _share_unless_evaluated(self) -> None:
        """After an evaluation on all ranks, each goes on from its own buffers, as under DDP."""
        buffers, self._pieces = self._agreed_buffers(), []
        own = [buffer.detach().clone() for buffer in buffers if self._evaluated and self._rank]
        evaluated = buffers[0].new_full((1,), bool(self._evaluated))  # In the end, rank 0's.
        broadcast(self._queue, [*buffers, evaluated])
        if own and evaluated.item():
            _torch.foreach_copy_([buffer.data for buffer in buffers], own)

    def _unpack_snapshot(self) -> None:
        """What this rank has changed since stays."""
        pieces, self._pieces = self._pieces, []
        if not pieces or not self._rank:
            return
        buffers = [buffer.data for buffer in self.buffers()]
        if _traits(buffers) != self._traits:
            return
        for bucket, own, received, work in pieces:
            work.wait()
            for each in (own, received):  # Backward made them, perhaps on another stream.
                streams.lend(each)
            bits = SAME_SIZED_INTEGER[own.itemsize]
            now = _packed(bucket, buffers).view(bits)
            merged = torch.where(now == own.view(bits), received.view(bits), now)
            bucket.exact.packer.unpack([buffers[i] for i in bucket.indices], merged.view(own.dtype))

    def _agreed_buffers(self) -> list[torch.Tensor]:
        """A rank whose buffers have changed in size sends nothing until it knows that all have."""
        buffers = self.buffers()
        if (traits := _traits(buffers)) != self._traits:
            names = {id(buffer): name for name, buffer in self._model.named_buffers(self._name)}
            changed = (b for b, new, old in zip(buffers, traits, self._traits) if new != old)
            first = next(changed, buffers[-1] if buffers else None)
            size = () if first is None else tuple(first.shape)
            digest = zlib.crc32(repr([trait[:2] for trait in traits]).encode())
            self._queue.barrier(
                f"a change of the buffer {names.get(id(first))!r} to shape {size} (checksum "
                f'{digest:08x}; place a buffer that differs by rank as "local")'
            )
            self._traits = traits
        return buffers


def _models_in(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """The module itself, or if it has no `forward`, as a ModuleList, the models that it holds."""
    if inspect.getattr_static(module, "forward") is not nn.Module.forward:
        yield name, module
        return
    for key, child in module.named_children():
        yield from _models_in(child, f"{name}.{key}" if name else key)


def _holders(modules: Iterable[tuple[str, nn.Module]]) -> list[tuple[str, nn.Module]]:
    return [(name and f"{name}.", each) for name, each in modules if _torch.own_buffers(each)]


def _packed(bucket: Bucket, buffers: list[torch.Tensor]) -> torch.Tensor:
    packer = bucket.exact.packer
    flat = bucket.ranges.empty((packer.layout.numel,), bucket.ranges.dtype)
    packer.pack([buffers[index] for index in bucket.indices], flat)
    return flat


def _traits(tensors: list[torch.Tensor]) -> Traits:
    return tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)


def _versions(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    return [
        (id(tensor), 0 if tensor.is_inference() else _torch.version(tensor)) for tensor in tensors
    ]
