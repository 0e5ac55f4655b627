"""shard="parameters": a parameter is whole only while a pass needs it. See Note [Stand-ins].

Note [Off the plan]
The first steps have no plan, and a later pass may use a parameter more often than they did. Then
the ranks meet, and gather or reduce just what is needed. That is slower but right, and it raises on
every rank unless all want the same. They also meet as each pass begins.
"""

import contextlib
import zlib
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch

from ..errors import FusedCommError, InputError
from ..planning.plan import Plan
from ..scheduler.ticket import Ticket
from ..transport import streams
from ..units import format_bytes
from . import guard
from .gather import Gather
from .guard import unguarded
from .materialize import Materializer, reset_module
from .model_buffers import broadcast
from .reduction import Range, Reduction, ranges_of
from .sharded import Sharded, run_closure
from .slots import Slot
from .trainer import Optimizer, in_backward
from .wholes import Wholes, empty_out, stand_in

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_GET_DATA = torch.Tensor.data.__get__  # type: ignore[attr-defined]


class _Pass:
    """The forward or the backward part of the plan, and how far it has got."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.most_uses: Counter[Slot] = Counter()  # In any observed pass.
        self.uses: Counter[Slot] = Counter()
        self.follow([])

    def follow(self, operations: list[Gather | Reduction]) -> None:
        self.operations = operations
        self.next = 0
        self.gathers: dict[Slot, list[int]] = {}
        self.reductions: dict[Slot, list[int]] = {}
        for position, operation in enumerate(operations):
            positions = self.gathers if isinstance(operation, Gather) else self.reductions
            for slot in operation.slots:
                positions.setdefault(slot, []).append(position)

    def wants(self, slot: Slot) -> bool:
        return self.uses[slot] < self.most_uses[slot]


class ShardedParameters(Sharded):
    def set_up(self) -> None:
        self.wholes = Wholes(self.slots, self.device)
        blank = {slot for slot in self.slots if slot.parameter.is_meta}
        self.make_shards(self.slots)
        with torch.no_grad():
            filled = [slot for slot in self.slots if slot not in blank]
            broadcast(self.replay, [slot.parameter for slot in filled])
            for slot in filled:
                self.shards[slot].copy_(self.cut(slot.parameter))
        for slot in self.slots:
            empty_out(slot, self.device)
        if blank:
            Materializer(self, self.wholes, blank).run(self.options.init or reset_module)
        broadcast(self.replay, self.buffers.buffers())
        self.shard_optimizers()
        for slot in self.slots:
            guard.post(self, slot)
        self._forward, self._backward = _Pass("forward"), _Pass("backward")
        self._pass: _Pass | None = None
        self._limit = self.options.memory_limit_bytes or 0
        self._saving = contextlib.ExitStack()
        self._keeping = False  # Whether a backward may follow this forward.
        self._trace = 0  # A checksum of the uses since the last backward.
        self._complete: set[Slot] = set()
        self._spent: list[Slot] = []
        self._pinned: list[torch.Tensor] = []  # Held until the pass ends.
        self._ever_used: set[Slot] = set()
        self._scattering: deque[Ticket] = deque()
        self._gathering: deque[Ticket] = deque()
        self._last_gather: Ticket | None = None

    def adopt(self, plan: Plan) -> None:
        named = {slot.name: slot for slot in self.slots}
        forward: list[Gather | Reduction] = []
        backward: list[Gather | Reduction] = []
        for operation in plan.operations:
            ranges = ranges_of(plan, operation, named)
            if operation.kind == "reduce_scatter":
                backward.append(self.reduction(ranges))
            else:
                gather = Gather(self.replay, ranges, self.device)
                (forward if operation.kind == "gather" else backward).append(gather)
        self._forward.follow(forward)
        self._backward.follow(backward)
        self._limit = plan.memory_limit_bytes or self._limit or sum(s.nbytes for s in self.slots)

    def begin_forward(self) -> None:
        self._keeping = torch.is_grad_enabled()
        self.replay.meet("a forward pass" + ("" if self._keeping else " without gradients"))
        # Hooks of the user's own, such as a checkpoint's around the model, must see everything.
        if self._keeping and torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
            self._saving.enter_context(self.wholes.saved_tensor_hooks(self._use_saved))
        self._begin(self._forward)

    def end_forward(self) -> None:
        self._saving.close()
        if self._pass is self._forward:
            self._end(learn=self._keeping)

    def begin_backward(self) -> None:
        self._complete.clear()
        self._shards_in: dict[Slot, torch.Tensor] = {}
        trace, self._trace = self._trace, 0
        sync = "" if self.syncing else " under no_sync"
        with self._paused():
            self.replay.meet(f"a backward pass{sync} through modules with checksum {trace:08x}")
        self._begin(self._backward)

    def gradient_complete(self, slot: Slot) -> None:
        if slot not in self._ever_used:
            self.fail(
                f"{slot.name!r} was read while freed, by a scripted function, a torch.func "
                "transform or a C++ extension. Give that `parameter.view_as(parameter)` instead."
            )
        self._free_spent()
        if self.plan is None:
            self.wholes.free(slot)
            self._scatter_unplanned(slot)
        elif slot.fired >= slot.firings:
            self.wholes.free(slot)
            self._complete.add(slot)
            self._advance()

    def end_backward(self) -> None:
        self._complete.update(self.slots)
        self._advance(len(self._backward.operations) - 1 if self.syncing else -1)
        self._end(learn=True)
        for slot in self.trained:  # What came after its turn in the plan.
            self._scatter_unplanned(slot)
        if self.syncing:
            self.buffers.send_snapshot()
        self.receive_gradients()
        self._scattering.clear()

    def step(
        self, optimizer: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        loss = run_closure(args, kwargs)
        self.synchronize()
        self.step_shards(optimizer, original)
        return loss

    def synchronize(self) -> None:
        """Afterwards nothing reads the shards, and no copy of them is left to go stale."""
        if self._last_gather is not None:
            self._last_gather.wait()
        if self._pass is None:
            for slot in self.wholes.slots():
                self.wholes.free(slot)

    def call(self, slots: list[Slot], func: Any, args: Any, kwargs: Any) -> Any:
        if func == _SET_DATA:
            raise FusedCommError(f"{slots[0].name!r} is sharded: set it with fc.load_state_dict")
        with unguarded():
            current, tensors = self._use(slots)
            own = {id(slot.parameter): stand_in(slot, whole) for slot, whole in zip(slots, tensors)}

        def replace(tensor: torch.Tensor) -> torch.Tensor:
            return own.get(id(tensor), tensor)

        # Unlike `.data`, a detached tensor lets us see that it was written.
        func = torch.Tensor.detach if func == _GET_DATA else func
        result = func(*guard.substitute(args, replace), **guard.substitute(kwargs, replace))
        if func is torch.Tensor.data_ptr:  # For a kernel that has yet to be launched.
            self._pinned += tensors
        own.clear()  # So that their memory is free before more is fetched.
        tensors.clear()
        if current is self._forward:
            self._free_spent()
            self._advance()
        return result

    def _use_saved(self, slot: Slot) -> torch.Tensor:
        with unguarded():
            return self._use([slot])[1][0]

    def _use(self, slots: list[Slot]) -> tuple[_Pass, list[torch.Tensor]]:
        """The pass under way, and the parameters whole, for the current stream."""
        if self._pass is not self._forward and in_backward():
            self.enter_backward()
        if (current := self._pass) is None:
            raise FusedCommError(
                f'with shard="parameters", {slots[0].name!r} is freed outside a pass. '
                "Call the model itself, or get the weights from fc.state_dict(model)."
            )
        self._check_limit(slots)
        self._spent = [slot for slot in self._spent if slot not in slots]
        self._free_spent()
        if current is self._forward:
            if self._keeping:
                self._trace = zlib.crc32(ascii([slot.name for slot in slots]).encode(), self._trace)
            if self.recorder is not None:
                self.recorder.mark("use", *slots)
        with self._paused():
            self._fetch(current, slots)
            tensors = [self._arrived(slot) for slot in slots]
        current.uses.update(slots)
        self._ever_used.update(slots)
        self._spent = [slot for slot in slots if not current.wants(slot) and not self._stays(slot)]
        return current, tensors

    def _stays(self, slot: Slot) -> bool:
        """Whether it is kept whole after its last use in this pass."""
        if self.plan is None:
            return False
        if self._pass is self._backward:
            return slot.trainable and slot not in self._complete
        return (
            self._keeping
            and slot not in self._backward.gathers
            and self._backward.most_uses[slot] > 0
        )

    def _fetch(self, current: _Pass, slots: list[Slot]) -> None:
        last = -1
        for slot in slots:
            whole, positions = self.wholes.get(slot), current.gathers.get(slot)
            if positions and (whole.filling if whole else positions[0] >= current.next):
                last = max(last, positions[-1])
        self._advance(last, slots)
        missing = [slot for slot in slots if self.wholes.get(slot) is None]
        if missing:  # See Note [Off the plan].
            self.replay.meet(
                f"a use of {', '.join(repr(s.name) for s in missing)} in {current.name}"
            )
        for dtype in dict.fromkeys(slot.dtype for slot in missing):
            ranges = [Range(slot, 0, slot.numel) for slot in missing if slot.dtype == dtype]
            for slot, _, _ in ranges:
                self.wholes.allocate(slot)
            self._gather(Gather(self.replay, ranges, self.device), lambda _: True)

    def _arrived(self, slot: Slot) -> torch.Tensor:
        whole = self.wholes.get(slot)
        assert whole is not None
        for ticket in whole.tickets:
            ticket.wait()
        whole.users.add(streams.current(self.device))
        if whole.version is None:
            whole.version = whole.tensor._version
        return whole.tensor

    def _advance(self, forced: int = -1, needed: list[Slot] | tuple[()] = ()) -> None:
        """Launch what the plan and the memory limit allow, and in any case through `forced`."""
        current = self._pass
        while current is not None and (position := current.next) < len(current.operations):
            operation = current.operations[position]
            if isinstance(operation, Gather):
                new = [
                    slot
                    for slot in operation.slots
                    if current.gathers[slot][0] == position
                    and self.wholes.get(slot) is None
                    and (slot in needed or (current.wants(slot) and slot not in self._complete))
                ]
                nbytes = sum(slot.nbytes for slot in new)
                if position > forced and nbytes and self.wholes.nbytes + nbytes > self._limit:
                    return
                for slot in new:
                    self.wholes.allocate(slot)
                self._gather(operation, lambda slot: current.gathers[slot][-1] == current.next)
            elif self.syncing:
                if position > forced and not self._complete.issuperset(operation.slots):
                    return
                self._scatter(
                    operation,
                    lambda slot: current.reductions[slot][-1] == current.next,
                    self._shards_in,
                )
            current.next += 1

    def _gather(self, gather: Gather, finishes: Callable[[Slot], bool]) -> None:
        found = zip(gather.slots, map(self.wholes.get, gather.slots))
        filling = {slot: whole for slot, whole in found if whole and whole.filling}
        ticket = gather.send(self.shards, {slot: whole.tensor for slot, whole in filling.items()})
        self._last_gather = ticket or self._last_gather
        for slot, whole in filling.items():
            whole.filling = not finishes(slot)
            whole.tickets = [ticket] if ticket else whole.tickets  # They finish in order.
        # On NCCL no use makes the host wait, and a gather holds its memory until the device has
        # run it. A host that is a pass ahead would have the whole model allocated.
        if ticket is not None and ticket.usable:
            _keep_within(self._gathering, ticket, self._limit)

    def _scatter(
        self, reduction: Reduction, finishes: Callable[[Slot], bool], into: dict[Slot, torch.Tensor]
    ) -> None:
        """Backward waits while the link is behind, or whole gradients would pile up."""
        self.scatter(reduction, finishes, into)
        assert reduction.ticket is not None
        _keep_within(self._scattering, reduction.ticket, self._limit // 2)

    def _scatter_unplanned(self, slot: Slot) -> None:
        if self.syncing and slot.parameter.grad is not None:
            with self._paused():
                self.replay.meet(f"a gradient of {slot.name!r}")
                self._scatter(self.reduction([Range(slot, 0, slot.numel)]), lambda _: True, {})

    def _begin(self, current: _Pass) -> None:
        self._pass, current.next = current, 0
        current.uses.clear()
        self._complete.clear()
        with unguarded():
            self._advance()

    def _end(self, learn: bool) -> None:
        current, self._spent, self._pinned = self._pass, [], []
        assert current is not None
        if learn and self.recorder is not None:
            current.most_uses |= current.uses
        try:
            for slot in self.wholes.slots():
                whole = self.wholes.get(slot)
                if (whole and whole.filling) or not self._stays(slot):
                    self.wholes.free(slot)
            self.wholes.check_unwritten()
        finally:
            self._pass = None

    def _free_spent(self) -> None:
        spent, self._spent = self._spent, []
        for slot in spent:
            self.wholes.free(slot)

    def _check_limit(self, slots: list[Slot]) -> None:
        if self.plan is None:
            check_limit(slots, self.options.memory_limit_bytes)

    def _paused(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.recorder is None else self.recorder.paused()


def _keep_within(flying: deque[Ticket], ticket: Ticket, nbytes: int) -> None:
    """Add the ticket, and wait for older ones until those left fit, or it is alone."""
    flying.append(ticket)
    while len(flying) > 1 and (flying[0].complete or sum(each.nbytes for each in flying) > nbytes):
        flying.popleft().wait_complete()


def check_limit(layer: list[Slot], limit: int | None) -> None:
    nbytes = sum(slot.nbytes for slot in layer)
    if limit is not None and nbytes > limit:
        raise InputError(
            f"memory_limit_bytes: expected at least {nbytes} ({format_bytes(nbytes)}) for the "
            f"layer of {layer[0].name!r}, which must be whole at once, got {limit}"
        )
