"""shard="none": every rank has the whole model, and gradients are all-reduced.

Note [Pending]
With `overlap_forward`, backward returns with reductions in flight, and each parameter is guarded.
`step` and `zero_grad` then only note what was asked. The first use of a parameter settles it: its
gradient is unpacked, stepped and zeroed, in that order, along with all that arrived before it.
"""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..planning.plan import Plan
from ..transport import streams
from . import deferred, guard
from .guard import unguarded
from .model_buffers import broadcast
from .reduction import Reduction
from .slots import Slot
from .trainer import Optimizer, Trainer


@dataclass(slots=True)
class _Pending:
    step: deferred.Step | None = None
    group: int = 0
    set_to_none: bool | None = None  # How `zero_grad` was called, if it was.


class Replicated(Trainer):
    collectives = ("all_reduce",)

    def set_up(self) -> None:
        broadcast(self.replay, [slot.parameter for slot in self.slots] + self.buffers.buffers())
        self._sender = self.sender(None, self._send)
        self._slots = {id(slot.parameter): slot for slot in self.trained}
        self._lock = threading.RLock()
        self._pending: dict[Slot, _Pending] = {}
        self._received = len(self._sender.reductions)
        self._kept_gradients: list[Slot] = []
        self._zeroing: tuple[int, bool] | None = None  # The thread in `zero_grad`, and how.
        self._home: object = None  # The stream on which the program ran backward and `step`.
        self._unstepped = False  # Whether a backward has left work pending since the last step.
        self._applying = False
        self._settled: streams.Event | None = None
        for slot in self.trained if self.overlapping else ():
            slot.parameter.register_hook(self._before_accumulation)

    def adopt(self, plan: Plan) -> None:
        self._sender = self.sender(plan, self._send)
        self._received = len(self._sender.reductions)

    def begin_backward(self) -> None:
        self.synchronize()
        self._sender.begin()

    def _before_accumulation(self, _: torch.Tensor) -> None:
        """A new backward must not add to a gradient whose average has yet to be written."""
        if not self.backward_under_way and self.defers:
            self.synchronize()
            with unguarded():
                self._kept_gradients = [s for s in self.trained if guard.grad_is_held(s.parameter)]

    def gradient_complete(self, slot: Slot) -> None:
        if self.syncing:
            self._sender.ready(slot)

    def gradient_changed(self, slot: Slot) -> None:
        if self.syncing and self._sender.has_sent(slot):
            self.refuse_partial(slot)

    def end_backward(self) -> None:
        if not self.syncing:
            return
        self._sender.flush(self._sender.held)
        self.buffers.send_snapshot()
        self._sender.flush()
        self._received, self._home = 0, streams.current(self.device)
        if not self.defers:
            self.synchronize()
            return
        self._unstepped = True
        for slot in self.trained:
            self._pending[slot] = _Pending()
            if guard.can_guard(slot):
                guard.post(self, slot)
        self._settle_now(self._kept_gradients, "the program holds on to the gradient of {}")
        subclassed = [slot for slot in self.trained if not guard.can_guard(slot)]
        self._settle_now(subclassed, "{} is of a subclass of Parameter")

    def step(
        self, optimizer: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        with self._lock:
            if self._defer(
                optimizer, original, any(a is not None for a in (*args, *kwargs.values()))
            ):
                return None
            self.synchronize()
        with self.timed_step():
            return original(*args, **kwargs)

    def zero_grad(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """`original` finds no gradient on a pending parameter, and `get_grad` notes the request."""
        set_to_none = args[0] if args else kwargs.get("set_to_none", True)
        with self._lock:
            self._zeroing = threading.get_ident(), bool(set_to_none)
            try:
                original(*args, **kwargs)
            finally:
                self._zeroing = None

    def synchronize(self, stats: list[torch.Tensor] | None = None) -> None:
        self._settle(len(self._sender.reductions) - 1, stats)
        self._arrive(self.trained if self._settled is not None else [])

    def gradient_norm(self, order: float) -> tuple[torch.Tensor, list[torch.Tensor]]:
        parameters: list[torch.Tensor] = list(self.model.parameters())
        # Once a gradient is in the user's hands it can change unseen, through `.data`.
        untouched = not self._received and all(
            each == _Pending() for each in self._pending.values()
        )
        stats: list[torch.Tensor] = []
        if self._pending:
            self.lose_overlap("clipping needs every gradient before the step")
        self.synchronize(stats if untouched and order == 2 else None)
        gradients = [each.grad for each in parameters if each.grad is not None]
        if stats and gradients:
            norm = torch.stack(stats)[:, 0].sum().sqrt()
            return norm.to(torch.promote_types(gradients[0].real.dtype, torch.float32)), parameters
        return torch.nn.utils.get_total_norm(gradients, order), parameters

    def call(self, slots: list[Slot], func: Any, args: Any, kwargs: Any) -> Any:
        self._settle(max(self._sender.positions[slot][-1] for slot in slots))
        self._arrive(slots)
        return guard.call_plainly(func, args, kwargs)

    def get_grad(self, slot: Slot) -> torch.Tensor | None:
        zeroing = self._zeroing
        if zeroing and zeroing[0] == threading.get_ident() and self._note_zero(slot, zeroing[1]):
            return None
        gradient: torch.Tensor | None = self.call([slot], getattr, (slot.parameter, "grad"), {})
        return gradient

    def set_grad(self, slot: Slot, value: torch.Tensor | None) -> None:
        if value is not None or not self._note_zero(slot, True):
            self.call([slot], setattr, (slot.parameter, "grad", value), {})

    def _send(self, reduction: Reduction) -> None:
        reduction.send([self.gradient_of(slot) for slot in reduction.slots])

    def _note_zero(self, slot: Slot, set_to_none: bool) -> bool:
        with self._lock:
            pending = self._pending.get(slot)
            if pending is not None:
                pending.set_to_none = pending.set_to_none or set_to_none
            return pending is not None

    def _defer(
        self, optimizer: Optimizer, original: Callable[..., Any], has_arguments: bool
    ) -> bool:
        """Note the step for what is pending, and take it for the rest. False if it cannot be."""
        if not self.defers:
            return False
        if reason := deferred.why_whole(optimizer, original, has_arguments):
            self.lose_overlap(reason)
            return False
        step = deferred.Step(optimizer)
        now: list[tuple[torch.Tensor, int]] = []
        later: list[tuple[Slot, int]] = []
        for number, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                slot = self._slots.get(id(parameter))
                if slot is None and guard.slot_of(parameter):
                    self.lose_overlap("the optimizer also steps another parallelized model")
                    return False
                if slot is None or slot not in self._pending:
                    now.append((parameter, number))
                elif self._pending[slot] == _Pending():
                    later.append((slot, number))
                else:  # It has been stepped or zeroed since backward.
                    return False
        if not later:
            if self._unstepped and not self._said:
                self.lose_overlap("gradients or parameters are read between backward and step")
            return False
        self._unstepped = False
        for slot, number in later:
            self._pending[slot] = _Pending(step, number)
        self._home = streams.current(self.device)
        vars(optimizer)["_opt_called"] = True  # An LR scheduler warns if it sees no step.
        deferred.guard_state(optimizer, self.synchronize)
        self._arrive([slot for slot in self.trained if slot not in self._pending])
        with unguarded():
            step.apply(now)
            aliased = [slot for slot, _ in later if guard.has_alias(slot.parameter)]
        self._settle_now(aliased, "{} has an alias, such as .data or a kept state_dict()")
        return True

    def _settle_now(self, slots: list[Slot], reason: str) -> None:
        if slots:
            self.lose_overlap(reason.format(repr(slots[0].name)))
            self._settle(max(self._sender.positions[slot][-1] for slot in slots))
            self._arrive(slots)

    def _settle(self, last: int, stats: list[torch.Tensor] | None = None) -> None:
        """Through reduction `last`. See Note [Pending]."""
        with self._lock:
            if self._received > last:
                return
            with _neutral(self.device), streams.on(self.device, self._home):
                try:
                    self._receive_through(last, stats)
                except BaseException as error:
                    if self._applying:  # Part of a step has been taken, and must not be again.
                        self.session.fail(error)
                    raise
                self._settled = streams.record(self.device)

    def _receive_through(self, last: int, stats: list[torch.Tensor] | None) -> None:
        sender = self._sender
        tickets = [each.ticket for each in sender.reductions if each.ticket is not None]
        if self._applying:
            self.session.raise_if_stopped()
        if self._pending:
            tickets[sender.held].wait()  # Now every rank's backward has ended well.
        on_stream = self._home is not None
        while (first := self._received) <= last:
            # Whatever can be done without waiting is done first, while the link goes on.
            stop = first + 1
            while stop < len(tickets) and (tickets[stop].complete or (on_stream and stop < last)):
                stop += 1
            settled = []
            for position in range(first, stop):
                reduction = sender.reductions[position]
                if stats is not None:
                    stats.append(torch.empty(2, dtype=torch.float64, device=self.device))
                target = functools.partial(self._target, reduction)
                reduction.receive(target, None if stats is None else stats[-1])
                settled += [s for s in reduction.slots if sender.positions[s][-1] == position]
            self._applying = True
            self._apply([slot for slot in settled if slot in self._pending])
            self._received, self._applying = stop, False
        if not self._pending:
            for optimizer in self.optimizers:
                deferred.release_state(optimizer)

    def _target(self, reduction: Reduction, slot: Slot) -> torch.Tensor | None:
        """Where to unpack. A gradient that is dropped after the step is used where it lies."""
        parameter, pending = slot.parameter, self._pending.get(slot)
        dropped = pending is not None and pending.set_to_none and parameter.is_contiguous()
        if dropped and (view := reduction.view_of(slot)) is not None:
            parameter.grad = view
            return None
        if parameter.grad is None:
            parameter.grad = torch.empty_like(parameter)
        return parameter.grad

    def _apply(self, slots: list[Slot]) -> None:
        steps: dict[deferred.Step, list[tuple[torch.Tensor, int]]] = defaultdict(list)
        for slot in slots:
            if (pending := self._pending[slot]).step is not None:
                steps[pending.step].append((slot.parameter, pending.group))
        for step, members in steps.items():
            step.apply(members)
        zeroed = []
        for slot in slots:
            set_to_none = self._pending.pop(slot).set_to_none
            if set_to_none:
                slot.parameter.grad = None
            elif set_to_none is not None and slot.parameter.grad is not None:
                zeroed.append(slot.parameter.grad)
            if self._home is None:  # Without streams, it is ready for anyone.
                guard.lift(slot)
        if zeroed:
            torch._foreach_zero_(zeroed)

    def _arrive(self, slots: list[Slot]) -> None:
        """Make settled parameters safe on the current stream.

        Each stays guarded until its own first use, since that may come on another stream.
        """
        if self._settled is None:
            return
        with self._lock:
            if streams.current(self.device) != self._home:
                streams.wait(self.device, [self._settled])
                return
            for slot in slots:
                if slot not in self._pending:
                    guard.lift(slot)


@contextlib.contextmanager
def _neutral(device: torch.device) -> Iterator[None]:
    """The first use of a parameter may come in any context, but the step was asked for in none."""
    with (
        unguarded(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield
