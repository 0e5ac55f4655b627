"""All-reduces that are in flight after backward, and the steps and zeroing that wait behind them.

Note [Deferred]
With `overlap_forward`, backward returns with all-reduces in flight, and their parameters REDUCING.
`step` and `zero_grad` then only note what was asked. The first use of a parameter flushes it: its
gradient is unpacked, stepped and zeroed, in that order, along with all that arrived before it.
Clipping is noted in the same way, by `ReplicatedGrads`.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import chain
from typing import Any

import torch

from ... import _torch
from ..._torch import no_torch_function
from ...errors import FusedCommError
from ...optimizers import Optimizer, state_of, tensors_of
from ...runtime.program_order import NOT_IN_A_GRAPH
from ...runtime.work import Work
from ...transport import streams
from ..comm.reduce import Reduce
from ..grads.replicated import ReplicatedGrads
from ..params.param import ARRIVING, READY, REDUCING, Arrival, Param, param_of
from ..schedule.consistency import ConsistencyCheck
from ..schedule.step import StepSchedule
from . import partial_step
from .holders import StateHolders
from .notices import Notices
from .undo import Undo

_HOOK = "fusedcomm"


class DeferredUpdates:
    """See Note [Deferred]. Without overlap, everything is flushed as backward ends."""

    def __init__(
        self, schedule: StepSchedule, optimizers: list[Optimizer], notices: Notices, undoable: bool
    ) -> None:
        self.lock = threading.RLock()
        self.overlaps = notices.overlap_forward  # Whether that is asked for, and possible.
        self._permitted = True  # Whether the plan is one for overlap.
        self.any = False  # Whether a parameter is REDUCING.
        self.steps: dict[Param, tuple[partial_step.Step, int]] = {}  # With the group's number.
        self._zeroings: dict[Param, bool] = {}  # With `set_to_none`.
        self._schedule, self._notices = schedule, notices
        self._params, self._device = schedule.params, schedule.params[0].device
        self.grads = ReplicatedGrads(
            schedule, self.lock, self.steps, self._zeroings, self._note_stream
        )
        self.undo = Undo(schedule.queue.session, self._device, undoable)
        self._by_id = {id(param.parameter): param for param in self._params}
        deferrable = self._by_id if self.overlaps else {}
        self._holders = {each: StateHolders(each, deferrable) for each in optimizers}
        self._flying: list[Reduce] = []  # The all-reduces of the last backward,
        self._received = 0  # and how many of them have been unpacked.
        self._last_of: dict[Param, int] = {}  # Which of them is each parameter's last.
        self._replicates = False  # Whether it had any.
        self._left_deferred = False  # Whether it has left work for a step that is yet to come.
        self._closing: Reduce | None = None  # See Note [Last reduction].
        self._last: Work | None = None  # The last transfer of the latest averages.
        self._applying = False
        self._home: object = None  # The stream on which the program ran backward and `step`.
        self._had_gradients: list[Param] = []
        self._guarded: set[Optimizer] = set()

    @property
    def defers(self) -> bool:
        """Whether work may be deferred. While steps are timed, none is."""
        return self.overlaps and self._permitted and not self._schedule.recorder.recording

    def permit(self, permitted: bool) -> None:
        """Call it with nothing deferred."""
        self._permitted, self._left_deferred = permitted, False

    def give_up_overlap(self, reason: str) -> None:
        self.overlaps = False
        self._notices.lose_overlap(reason)

    def close(self) -> None:
        for holders in self._holders.values():
            holders.close()

    # Backward. Call these under `no_torch_function`.

    def begin_backward(self, made_gradient: bool) -> None:
        self.synchronize()
        if (residuals := self._schedule.residuals) is not None:
            residuals.dropped(self.grads.replaced())
        self.grads.unwatch()
        self.grads.usage.begin_backward()
        if self.defers:
            having = [p for p in self._schedule.averaged if p.parameter.grad is not None]
            self._had_gradients = having if len(having) > made_gradient else []

    def end_backward(
        self, flying: list[Reduce], closing: Reduce | None, hooked: Collection[Param]
    ) -> None:
        """Hold the lock, or a reader could flush what is only half marked."""
        flying = self.grads.end_backward(flying)
        if closing is not None and not closing.scatters:
            self._schedule.consistency.expect(closing)
        self._flying, self._received, self._replicates = flying, 0, bool(flying)
        latest = [each for each in flying if each.first_half_only] or flying
        self._closing, self._last = closing, latest[-1].work if latest else None
        self._note_stream()
        replicated = [param for param in self._schedule.averaged if param.placement == "none"]
        if not (self.defers and self._flying):
            self.synchronize()
            observed = self._notices.overlap_forward and self._schedule.recorder.recording
            watched = observed or self.grads.halved or self.grads.always_watched
            return self.grads.watch(replicated if watched else ())
        self._last_of = {p: at for at, operation in enumerate(flying) for p in operation.params}
        kept = [p for p in self._had_gradients if p.placement == "none" and _grad_is_held(p)]
        kept += [param for param in replicated if param in hooked] if hooked else []
        if _torch.replays_graphs(self._device):
            _leave_graph_memory(set(replicated).difference(kept, self._had_gradients))
        self.any = self._left_deferred = True
        # The collector cannot follow autograd's hooks, so they must not hold us.
        before_accumulation = functools.partial(_synchronize, weakref.ref(self))
        for param in replicated:
            # A new backward must not add to a gradient whose average has yet to be written.
            _torch.gradient_hooks(param.parameter)[_HOOK] = before_accumulation
            param.become(REDUCING)
        self._flush_early(kept, lambda p: f"the program holds on to the gradient of {p.name!r}")
        subclassed = [param for param in replicated if not param.gateable]
        self._flush_early(subclassed, lambda p: f"{p.name!r} is of a subclass of Parameter")

    # Waiting. None of these launches anything.

    def synchronize(self) -> None:
        """Finish what is deferred, for the current stream."""
        self._flush_through(len(self._flying) - 1)
        self.await_arrivals()
        self._schedule.consistency.check()

    def await_arrivals(self) -> None:
        for param in self._params if self.overlaps or self._schedule.after_step else ():
            if param.state is ARRIVING:
                param.ready()

    def before_fork(self) -> None:
        """The child could not wait for what is deferred. It cannot use a GPU's weights at all."""
        if self._device.type == "cpu":
            with self.lock, contextlib.suppress(FusedCommError):  # The next call raises it again.
                if not self._applying:
                    self.synchronize()

    def flush(self, param: Param) -> None:
        self._flush_through(self._last_of[param])

    def overlaps_clipping(self) -> bool:
        """Whether the last backward has left second halves to travel past the step."""
        return self.defers and self.grads.halved

    def verify(self) -> None:
        verify(self._closing, self._schedule.consistency)

    # The program's calls. Hold the lock.

    def gradient(self, param: Param) -> torch.Tensor | None:
        """The `.grad` of a replicated parameter.

        Only a loop that is known to clip gets a proxy, which a C++ extension could not read.
        """
        if param.state is REDUCING and (self.grads.usage.ever_clipped or self.grads.halved):
            return self.grads.proxy(param, self._flying[self._last_of[param]])
        param.ready()
        return param.parameter.grad

    def note_zero(self, tensor: torch.Tensor, set_to_none: bool) -> bool:
        """Note it if that is a deferred parameter, and say whether it is."""
        param = self._by_id.get(id(tensor))
        if param is None or param.state is not REDUCING:
            return False
        self._zeroings[param] = self._zeroings.get(param, False) or set_to_none
        return True

    def defer(
        self, optimizer: Optimizer, original: Callable[..., Any], has_arguments: bool
    ) -> bool:
        """Whether the step has been noted. If not, all is flushed for the caller to take it."""
        noted = False
        self.grads.unwatch(tensors_of(optimizer))
        if self._replicates and self._notices.overlap_forward:
            if reason := partial_step.why_not_in_parts(optimizer, original, has_arguments):
                self.grads.usage.note_read()
            if reason and self.defers:
                self._notices.lose_overlap(reason)
            noted = self.defers and not reason and self._note_step(optimizer)
        self._left_deferred = False
        if not noted:
            self._flush_through(len(self._flying) - 1)
            self.await_arrivals()
            self.grads.unwatch(tensors_of(optimizer))
            self.undo.before_step(state_of(optimizer), (), self._last)
        return noted

    def _note_step(self, optimizer: Optimizer) -> bool:
        """Note the step for what is deferred, and take it for the rest. False if it cannot be."""
        now: dict[int, list[torch.Tensor]] = defaultdict(list)
        later: list[tuple[Param, int]] = []
        for number, group in enumerate(optimizer.param_groups):
            for tensor in group["params"]:
                param = self._by_id.get(id(tensor))
                if param is None and param_of(tensor):
                    self._notices.lose_overlap(
                        "the optimizer also steps another parallelized model"
                    )
                    return False
                if param is None or param.state is not REDUCING:
                    now[number].append(tensor)
                    if param is not None and param.state is ARRIVING:
                        param.ready()
                elif param not in self.steps and param not in self._zeroings:
                    later.append((param, number))
                else:  # It has been stepped or zeroed since backward.
                    return False
        if not later:
            # Norms that the plan lacks are no fault of the loop's: the next plan will have them.
            usage = self.grads.usage
            excused = usage.clipped_this_step and not usage.read_grad_elements
            excused = excused or self._schedule.join.listening  # It flushes at once.
            if self._left_deferred and not (self.any or excused or self._notices.said):
                self._notices.lose_overlap(
                    "gradients or parameters are read between backward and step"
                )
            return False
        if self._holders[optimizer].any(optimizer):
            self._notices.lose_overlap("the program holds on to the optimizer's state")
            return False
        step = partial_step.Step(optimizer)
        self.undo.noted(optimizer.param_groups, step.settings)
        self.steps.update((param, (step, number)) for param, number in later)
        self._note_stream()
        _torch.note_step(optimizer)
        partial_step.guard_state(optimizer, functools.partial(self._reach_state, optimizer))
        self._guarded.add(optimizer)
        with no_torch_function():
            self._take(step, now)
            exposed = exposed_among([param for param, _ in later])
            for param in {param for param, _ in later}.difference(exposed):
                param.hide()
        self._flush_early(exposed, why_exposed)
        return True

    def _take(self, step: partial_step.Step, members: dict[int, list[torch.Tensor]]) -> None:
        self.undo.before_step(step.state, chain.from_iterable(members.values()), self._last)
        self.undo.apply(step.apply, members)

    def _note_stream(self) -> None:
        self._home = streams.current(self._device)

    def _reach_state(self, optimizer: Optimizer) -> None:
        self._holders[optimizer].note_reached()
        self.synchronize()

    def _flush_early(self, params: list[Param], why: Callable[[Param], str]) -> None:
        if params:
            self._notices.lose_overlap(why(params[0]))
            for param in params:
                param.ready()

    def _flush_through(self, last: int) -> None:
        """Through all-reduce number `last`. See Note [Deferred]."""
        with self.lock:
            if self._received > last:
                return
            streams.refuse_capture("a step that is still deferred", NOT_IN_A_GRAPH)
            session = self._schedule.queue.session
            told = session.failure is not None and session.reported
            with _torch.neutral(self._device), streams.on(self._device, self._home):
                try:
                    self.verify()
                    while self._received <= last:
                        self._receive_some()
                except BaseException as error:
                    if self._applying:  # Part of a step has been taken, and must not be again.
                        session.fail(error)
                    if self._applying or session.failure is not None:
                        self._abandon()
                    # A program that has had the error is only reading what is left.
                    if not (told and isinstance(error, FusedCommError)):
                        raise
            if self._received == len(self._flying):
                self._end_deferred()

    def _receive_some(self) -> None:
        """Whatever can be done without waiting is done first, while the link goes on."""
        flying, first = self._flying, self._received
        stop = first + 1
        # On a GPU nothing waits, and the optimizer's temporaries are as large as what it steps.
        while self._home is None and stop < len(flying) and flying[stop].complete:
            stop += 1
        flushed = []
        for position in range(first, stop):
            operation = flying[position]
            used = operation.arrived()
            targets = [] if self.any else [param.parameter.grad for param in operation.params]
            if not (targets and all(used) and set(map(type, targets)) == {torch.Tensor}):
                targets = list(map(self._target, operation.params, used, operation.views))
            operation.unpack(targets)
            if self.any:
                flushed += [param for param in operation.params if self._last_of[param] == position]
        self._applying = True
        self._apply(flushed)
        self._received, self._applying = stop, False

    def _target(self, param: Param, used: bool, view: torch.Tensor | None) -> torch.Tensor | None:
        """Where to unpack. A gradient that is dropped after the step is used where it lies."""
        parameter = param.parameter
        if not used:
            return None
        like = parameter if param.hidden is None else param.hidden
        dropped = self._zeroings.get(param) and self.grads.held(param) is None
        if dropped and view is not None and view.stride() == like.stride():
            parameter.grad = view
            return None
        if (gradient := parameter.grad) is None:
            parameter.grad = gradient = torch.empty_like(like)
        return gradient

    def _apply(self, params: list[Param]) -> None:
        self.grads.arrived(params)
        steps: dict[partial_step.Step, dict[int, list[torch.Tensor]]] = {}
        for param in filter(self.steps.__contains__, params):
            param.show()
            step, group = self.steps[param]
            steps.setdefault(step, {}).setdefault(group, []).append(param.parameter)
        for step, members in steps.items():
            self._take(step, members)
        zeroed = []
        for param in filter(self._zeroings.__contains__, params):
            if self._zeroings[param]:
                param.parameter.grad = None
            elif param.parameter.grad is not None:
                zeroed.append(param.parameter.grad)
        if zeroed:
            _torch.foreach_zero_(zeroed)
        kept = (p for p in params if p not in self.steps or p in self.grads.past_step)
        self.grads.watch([param for param in kept if param not in self._zeroings])
        arrival = None
        if params and self._home is not None:  # Without streams, they are ready for anyone.
            wait = functools.partial(
                _wait_elsewhere, self._device, self._home, streams.record(self._device)
            )
            arrival = Arrival(wait, self._home, params)
        self._end_reducing(params, arrival)

    def _end_reducing(self, params: list[Param], arrival: Arrival | None) -> None:
        for param in params:
            self.steps.pop(param, None)
            self._zeroings.pop(param, None)
            _torch.gradient_hooks(param.parameter).pop(_HOOK, None)
            param.expect(READY if arrival is None else ARRIVING, arrival)

    def _abandon(self) -> None:
        """The ranks have stopped. What was deferred never happens. See Note [Whole steps]."""
        dropped = [param for param in self._params if param.state is REDUCING]
        for param in dropped:
            param.show()
        self.undo.put_back(torn=self._applying)
        self.grads.abandon()
        self._end_reducing(dropped, None)
        self._applying = False
        self._end_deferred()

    def _end_deferred(self) -> None:
        self.any = False
        self._flying, self._received, self._closing = [], 0, None  # An old plan's buffers go too.
        self.undo.forget()
        while self._guarded:
            partial_step.release_state(self._guarded.pop())


def verify(closing: Reduce | None, consistency: ConsistencyCheck) -> None:
    """After this, every rank's backward has ended well. See Note [Last reduction]."""
    if closing is not None and closing.work is not None:
        closing.work.wait()
        consistency.check()


def exposed_among(params: list[Param]) -> list[Param]:
    """Those that the program could read without the gate seeing it."""
    return [param for param in params if param.unseen or param.is_aliased(param.parameter)]


def why_exposed(param: Param) -> str:
    if param.unseen:
        return f"{param.name!r} is read unseen, as by torch.as_tensor, scripted code or torch.func"
    return f"{param.name!r} has an alias, such as .data or a view"


def _leave_graph_memory(params: Collection[Param]) -> None:
    """Their gradients have been packed, and their averages get memory that no graph reclaims."""
    for param in params:
        if (gradient := param.parameter.grad) is not None:
            param.parameter.grad = torch.empty_like(gradient)


def _wait_elsewhere(device: torch.device, home: object, event: streams.Event | None) -> None:
    if streams.current(device) != home:
        streams.wait(device, [event])


def _synchronize(alive: "weakref.ref[DeferredUpdates]", _: torch.Tensor) -> None:
    if (deferred := alive()) is not None:
        deferred.synchronize()


def _references(parameter: torch.Tensor) -> int:
    return sys.getrefcount(parameter.grad)


def _count_unheld() -> int:
    parameter = torch.zeros(1, device="cpu")
    parameter.grad = torch.zeros(1, device="cpu")
    return _references(parameter)


_UNHELD = _count_unheld()


def _grad_is_held(param: Param) -> bool:
    if param.parameter.grad is None:
        return False
    return _references(param.parameter) > _UNHELD or _torch.has_alias(param.parameter.grad)
