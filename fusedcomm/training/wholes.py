"""With shard="parameters": which parameters are whole just now, and what autograd keeps of them.

Note [Stand-ins]
A sharded parameter stays guarded for good, with its shape but no memory. Each call that uses it is
given a stand-in, which has the gathered values and passes its gradient on to the parameter. Freeing
is only dropping our reference, so a view that the program keeps stays valid. What autograd saves of
a stand-in is replaced by a token, and gathered again when backward asks for it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import FusedCommError
from ..scheduler.ticket import Ticket
from ..transport import streams
from . import guard
from .slots import Slot


@dataclass(slots=True)
class Whole:
    tensor: torch.Tensor
    owner: object  # The stream that allocated it.
    users: set[object] = field(default_factory=set)
    filling: bool = True  # Some of its gathers are still to be launched.
    tickets: list[Ticket] = field(default_factory=list)
    version: int | None = None  # Once it has arrived.


class Wholes:
    def __init__(self, slots: list[Slot], device: torch.device) -> None:
        self.nbytes = 0
        self.peak_bytes = 0
        self._device = device
        self._strides = {s: torch.empty_like(s.parameter, device="meta").stride() for s in slots}
        self._alive: dict[Slot, Whole] = {}
        self._by_address: dict[int, Slot] = {}
        self._freed: list[tuple[Slot, torch.Tensor, int]] = []

    def get(self, slot: Slot) -> Whole | None:
        return self._alive.get(slot)

    def slots(self) -> list[Slot]:
        return list(self._alive)

    def empty(self, slot: Slot) -> torch.Tensor:
        with torch.inference_mode(False):
            strides = self._strides[slot]
            return torch.empty_strided(slot.shape, strides, dtype=slot.dtype, device=self._device)

    def allocate(self, slot: Slot) -> Whole:
        whole = self._alive[slot] = Whole(self.empty(slot), streams.current(self._device))
        self._by_address[whole.tensor.data_ptr()] = slot
        self.nbytes += slot.nbytes
        self.peak_bytes = max(self.peak_bytes, self.nbytes)
        return whole

    def free(self, slot: Slot) -> None:
        whole = self._alive.pop(slot, None)
        if whole is None:
            return
        del self._by_address[whole.tensor.data_ptr()]
        self.nbytes -= slot.nbytes
        if others := whole.users - {whole.owner}:  # The owner may reuse the memory at once.
            events = [streams.record(self._device, stream) for stream in others]
            with streams.on(self._device, whole.owner):
                streams.wait(self._device, events)
        if whole.version is not None:
            # A view may be written later still. This shares its version counter, not its memory.
            counter = whole.tensor.detach()
            counter.data = counter.new_empty(0)
            self._freed.append((slot, counter, whole.version))

    def check_unwritten(self) -> None:
        freed, self._freed = self._freed, []
        for slot, counter, version in freed:
            if counter._version != version:
                raise FusedCommError(
                    f'{slot.name!r} was written during a pass, which shard="parameters" would lose'
                )

    def saved_tensor_hooks(
        self, use: Callable[[Slot], torch.Tensor]
    ) -> torch.autograd.graph.saved_tensors_hooks:
        """See Note [Stand-ins]. `use` returns a parameter whole."""

        def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
            if entry := guard.slot_of(tensor):  # A custom Function saves the parameter itself.
                return (
                    _Token(use, entry[1], None, tensor.dtype)
                    if entry[1] in self._strides
                    else lambda: tensor
                )
            if (
                type(tensor) is torch.Tensor
                and tensor.layout is torch.strided
                and not tensor.is_nested
            ):
                slot = self._by_address.get(tensor.untyped_storage().data_ptr())
                if slot is None or tensor.dtype != slot.dtype:
                    slot = self._cast_from(tensor)
                if slot is not None and not tensor.is_conj():
                    view = tensor.shape, tensor.stride(), tensor.storage_offset()
                    return _Token(use, slot, view, tensor.dtype)
            return _Kept(tensor.detach(), tensor._version)

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved())

    def _cast_from(self, tensor: torch.Tensor) -> Slot | None:
        """The parameter, if this is autocast's copy of its stand-in, or a view of that."""
        base = tensor if tensor._base is None else tensor._base
        node = base.grad_fn
        if node is None or node.name() != "ToCopyBackward0" or base._version:
            return None
        slot: Slot | None = getattr(node.next_functions[0][0], "slot", None)
        if slot not in self._strides or slot is None:
            return None
        same = (base.stride(), base.device, base.dtype)
        return slot if same == (self._strides[slot], self._device, tensor.dtype) else None


@dataclass(slots=True)
class _Token:
    use: Callable[[Slot], torch.Tensor]
    slot: Slot
    view: tuple[Any, ...] | None
    dtype: torch.dtype

    def __call__(self) -> torch.Tensor:
        whole = self.use(self.slot).detach().to(self.dtype)
        return whole if self.view is None else whole.as_strided(*self.view)


@dataclass(slots=True)
class _Kept:
    """Any other saved tensor. With hooks in place, autograd leaves this check to them."""

    tensor: torch.Tensor
    version: int

    def __call__(self) -> torch.Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(self.tensor.shape)}"
            )
        return self.tensor


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, parameter: torch.Tensor, whole: tuple[Slot, torch.Tensor]
    ) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.slot = whole[0]
        return whole[1].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def stand_in(slot: Slot, whole: torch.Tensor) -> torch.Tensor:
    """Call it unguarded."""
    if not (torch.is_grad_enabled() and slot.parameter.requires_grad):
        return whole.detach()
    attached: torch.Tensor = _Attach.apply(slot.parameter, (slot, whole))
    return attached


def empty_out(slot: Slot, device: torch.device) -> None:
    """Leave the parameter its shape and one element: NaN, should anything read it unguarded."""
    fill = float("nan") if slot.dtype.is_floating_point else 0
    hollow = torch.full((), fill, dtype=slot.dtype, device=device).expand(slot.shape)
    parameter = slot.parameter
    if parameter.is_meta:  # `.data` cannot change a tensor's type of device.
        real = torch.nn.Parameter(hollow, parameter.requires_grad)
        vars(real).update(vars(parameter))
        torch.utils.swap_tensors(parameter, real)
    else:
        parameter.data = hollow
