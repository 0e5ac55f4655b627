"""All-reduces that are in flight after backward, and the steps and zeroing that wait behind them.

Note [Pending]
With `overlap_forward`, backward returns with all-reduces in flight, and their parameters REDUCING.
`step` and `zero_grad` then only note what was asked. The first use of a parameter settles it: its
gradient is unpacked, stepped and zeroed, in that order, along with all that arrived before it.
Clipping is noted in the same way, by `averages.py`.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from typing import Any

import torch

from ... import _torch
from ..._torch import no_torch_function
from ...errors import FusedCommError
from ...runtime.program_order import NOT_IN_A_GRAPH
from ...runtime.work import Work
from ...transport import streams
from ..autotune.replanning import Habits
from ..comm.reduce import Reduce
from ..grads.replicated import ReplicatedGrads
from ..options import Notices
from ..params.gates import param_of
from ..params.param import ARRIVING, READY, REDUCING, Arrival, Param, tensors_of
from ..schedule.consistency import ConsistencyCheck
from ..schedule.reductions import Runner
from . import partial_step
from .undo import Undo

Optimizer = torch.optim.Optimizer
_HOOK = "fusedcomm"


class DeferredUpdates:
    """See Note [Pending]. Without overlap, everything is settled as backward ends."""

    def __init__(
        self,
        runner: Runner,
        agreement: ConsistencyCheck,
        params: list[Param],
        optimizers: list[Optimizer],
        notices: Notices,
    ) -> None:
        self.lock = threading.RLock()
        self.habits = Habits(params[0].device)
        self.averages = ReplicatedGrads(runner, params, self.habits, self.lock, self._note_stream)
        self.undo = Undo(runner.queue.session, params[0].device)
        self.defers = False  # Whether work may be left pending. While steps are timed, none is.
        self.any = False  # Whether a parameter is REDUCING.
        self.arrivals = False  # Whether any has ever been left ARRIVING.
        self.holders = {optimizer: partial_step.StateHolders(optimizer) for optimizer in optimizers}
        self._runner, self._agreement, self._notices = runner, agreement, notices
        self._params, self._device = params, params[0].device
        self._by_id = {id(param.parameter): param for param in params}
        self._flying: list[Reduce] = []  # The all-reduces of the last backward,
        self._received = 0  # and how many of them have been unpacked.
        self._replicates = False  # Whether it had any.
        self._left_pending = False  # Whether it has left work for a step that is yet to come.
        self._held: Reduce | None = None
        self._last: Work | None = None  # The last transfer of the latest averages.
        self._applying = False
        self._home: object = None  # The stream on which the program ran backward and `step`.
        self._had_gradients: list[Param] = []
        self._watched: set[Optimizer] = set()
        # The collector cannot follow autograd's hooks, so they must not hold us.
        self._before_accumulation = functools.partial(_synchronize, weakref.ref(self))

    # Backward. Call these unguarded.

    def begin_backward(self) -> None:
        self.synchronize()
        if (residuals := self._runner.residuals) is not None:
            residuals.dropped(self.averages.replaced())
        self.averages.unwatch()
        self.habits.begin_backward()
        if self.defers:
            having = [p for p in self._runner.averaged if p.parameter.grad is not None]
            self._had_gradients = having if len(having) > 1 else []  # One has just been made.

    def end_backward(
        self, flying: list[Reduce], held: Reduce | None, hooked: Collection[Param]
    ) -> None:
        """Hold the lock, or a reader could settle what is only half marked."""
        self.habits.end_backward()
        flying = self.averages.end_backward(flying)
        if held is not None and not held.scatters:
            self._agreement.expect(held)
        self._flying, self._received, self._replicates = flying, 0, bool(flying)
        latest = [each for each in flying if each.halved and not each.at_once] or flying
        self._held, self._last = held, latest[-1].work if latest else None
        self._note_stream()
        replicated = [param for param in self._runner.averaged if param.placement == "none"]
        if not (self.defers and self._flying):
            self.synchronize()
            observed = self._notices.overlap_forward and self._runner.recorder is not None
            watched = observed or self.averages.halved or self.averages.always_watched
            return self.averages.watch(replicated if watched else ())
        for position, operation in enumerate(self._flying):
            for param in operation.params:
                param.last = position
        kept = [p for p in self._had_gradients if p.placement == "none" and _grad_is_held(p)]
        kept += [param for param in replicated if param in hooked] if hooked else []
        if _torch.replays_graphs(self._device):
            _leave_graph_memory(set(replicated).difference(kept, self._had_gradients))
        self.any = self._left_pending = self.arrivals = True
        for param in replicated:
            # A new backward must not add to a gradient whose average has yet to be written.
            _torch.gradient_hooks(param.parameter)[_HOOK] = self._before_accumulation
            param.become(REDUCING)
        self._settle_early(kept, lambda p: f"the program holds on to the gradient of {p.name!r}")
        subclassed = [param for param in replicated if not param.gateable]
        self._settle_early(subclassed, lambda p: f"{p.name!r} is of a subclass of Parameter")

    # Waiting. None of these launches anything.

    def synchronize(self) -> None:
        """Finish what is pending, for the current stream."""
        self._settle_through(len(self._flying) - 1)
        self.await_arrivals()
        self._agreement.check()

    def await_arrivals(self) -> None:
        for param in self._params if self.arrivals else ():
            if param.state is ARRIVING:
                param.ready()

    def before_fork(self) -> None:
        """The child could not wait for what is pending. It cannot use a GPU's weights at all."""
        if self._device.type == "cpu":
            with self.lock, contextlib.suppress(FusedCommError):  # The next call raises it again.
                if not self._applying:
                    self.synchronize()

    def settle(self, params: Sequence[Param]) -> None:
        self._settle_through(max(param.last for param in params))

    def overlaps_clipping(self) -> bool:
        """Whether the last backward has left second halves to travel past the step."""
        return self.defers and self.averages.halved

    def verify(self) -> None:
        verify(self._held, self._agreement)

    # The program's calls. Hold the lock.

    def gradient(self, param: Param) -> torch.Tensor | None:
        """The `.grad` of a replicated parameter. Call it unguarded.

        Only a loop that is known to clip gets a stand-in, which a C++ extension could not read.
        """
        if param.state is REDUCING and (self.habits.lazy or self.averages.halved):
            return self.averages.stand_in(param, self._flying[param.last])
        param.ready()
        return param.parameter.grad

    def note_zero(self, tensor: torch.Tensor, set_to_none: bool) -> bool:
        """Note it if that is a pending parameter, and say whether it is."""
        param = self._by_id.get(id(tensor))
        if param is None or param.state is not REDUCING:
            return False
        param.set_to_none = param.set_to_none or set_to_none
        return True

    def defer(
        self, optimizer: Optimizer, original: Callable[..., Any], has_arguments: bool
    ) -> bool:
        """Whether the step has been noted. If not, all is settled for the caller to take it."""
        noted = False
        self.averages.unwatch(tensors_of(optimizer))
        if self._replicates and self._notices.overlap_forward:
            if reason := partial_step.why_whole(optimizer, original, has_arguments):
                self.habits.spoil()
            if reason and self.defers:
                self._notices.lose_overlap(reason)
            noted = self.defers and not reason and self._note_step(optimizer)
        self._left_pending = False
        if not noted:
            self._settle_through(len(self._flying) - 1)
            self.await_arrivals()
            self.averages.unwatch(tensors_of(optimizer))
            self.undo.before_step(partial_step.state_of(optimizer), (), self._last)
        return noted

    def _note_step(self, optimizer: Optimizer) -> bool:
        """Note the step for what is pending, and take it for the rest. False if it cannot be."""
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
                elif param.step is None and param.set_to_none is None:
                    later.append((param, number))
                else:  # It has been stepped or zeroed since backward.
                    return False
        if not later:
            # Norms that the plan lacks are no fault of the loop's: the next plan will have them.
            excused = self.habits.tame and not self.habits.spoiled
            excused = excused or self._runner.joining.listening  # It settles at once.
            if self._left_pending and not (self.any or excused or self._notices.said):
                self._notices.lose_overlap(
                    "gradients or parameters are read between backward and step"
                )
            return False
        if self.holders[optimizer].any(optimizer):
            self._notices.lose_overlap(
                "the program holds on to the optimizer's state, as by state_dict()"
            )
            return False
        step = partial_step.Step(optimizer)
        self.undo.noted(optimizer.param_groups, step.settings)
        for param, number in later:
            param.step, param.group = step, number
        self._note_stream()
        _torch.note_step(optimizer)
        partial_step.guard_state(optimizer, functools.partial(self._reach_state, optimizer))
        self._watched.add(optimizer)
        with no_torch_function():
            self._take(step, now)
            exposed = exposed_among([param for param, _ in later])
            for param in {param for param, _ in later}.difference(exposed):
                param.hide()
        self._settle_early(exposed, why_exposed)
        return True

    def _take(self, step: partial_step.Step, members: dict[int, list[torch.Tensor]]) -> None:
        self.undo.before_step(step.state, chain.from_iterable(members.values()), self._last)
        self.undo.stepping = True
        step.apply(members)
        self.undo.stepping = False

    def _note_stream(self) -> None:
        self._home = streams.current(self._device)

    def _reach_state(self, optimizer: Optimizer) -> None:
        self.holders[optimizer].reached = True
        self.synchronize()

    def _settle_early(self, params: list[Param], why: Callable[[Param], str]) -> None:
        if params:
            self._notices.lose_overlap(why(params[0]))
            for param in params:
                param.ready()

    def _settle_through(self, last: int) -> None:
        """Through all-reduce number `last`. See Note [Pending]."""
        with self.lock:
            if self._received > last:
                return
            streams.refuse_capture("a step that is still pending", NOT_IN_A_GRAPH)
            session = self._runner.queue.session
            told = session.failure is not None and session.reported
            with neutral(self._device), streams.on(self._device, self._home):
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
                self._end_pending()

    def _receive_some(self) -> None:
        """Whatever can be done without waiting is done first, while the link goes on."""
        flying, first = self._flying, self._received
        stop = first + 1
        # On a GPU nothing waits, and the optimizer's temporaries are as large as what it steps.
        while self._home is None and stop < len(flying) and flying[stop].complete:
            stop += 1
        settled = []
        for position in range(first, stop):
            operation = flying[position]
            used = operation.arrived()
            targets = [] if self.any else [param.parameter.grad for param in operation.params]
            if not (targets and all(used) and set(map(type, targets)) == {torch.Tensor}):
                targets = list(map(self._target, operation.params, used, operation.views))
            operation.unpack(targets)
            if self.any:
                settled += [param for param in operation.params if param.last == position]
        self._applying = True
        self._apply(settled)
        self._received, self._applying = stop, False

    def _target(self, param: Param, used: bool, view: torch.Tensor | None) -> torch.Tensor | None:
        """Where to unpack. A gradient that is dropped after the step is used where it lies."""
        parameter = param.parameter
        if not used:
            return None
        like = parameter if param.hidden is None else param.hidden
        dropped = param.set_to_none and self.averages.held(param) is None
        if dropped and view is not None and view.stride() == like.stride():
            parameter.grad = view
            return None
        if (gradient := parameter.grad) is None:
            parameter.grad = gradient = torch.empty_like(like)
        return gradient

    def _apply(self, params: list[Param]) -> None:
        self.averages.arrived(params)
        steps: dict[partial_step.Step, dict[int, list[torch.Tensor]]] = {}
        for param in params:
            if param.step is not None:
                param.show()
                steps.setdefault(param.step, {}).setdefault(param.group, []).append(param.parameter)
        for step, members in steps.items():
            self._take(step, members)
        zeroed = []
        for param in params:
            if param.set_to_none:
                param.parameter.grad = None
            elif param.set_to_none is not None and param.parameter.grad is not None:
                zeroed.append(param.parameter.grad)
        if zeroed:
            _torch.foreach_zero_(zeroed)
        kept = (p for p in params if p.step is None or p in self.averages.past_step)
        self.averages.watch([param for param in kept if param.set_to_none is None])
        arrival = None
        if params and self._home is not None:  # Without streams, they are ready for anyone.
            wait = functools.partial(
                _wait_elsewhere, self._device, self._home, streams.record(self._device)
            )
            arrival = Arrival(wait, self._home, params)
        self._end_reducing(params, arrival)

    def _end_reducing(self, params: list[Param], arrival: Arrival | None) -> None:
        for param in params:
            param.step = param.set_to_none = None
            param.arrival = arrival
            _torch.gradient_hooks(param.parameter).pop(_HOOK, None)
            param.become(READY if arrival is None else ARRIVING)

    def _abandon(self) -> None:
        """The ranks have stopped. What was pending never happens. See Note [Whole steps]."""
        dropped = [param for param in self._params if param.state is REDUCING]
        for param in dropped:
            param.show()
        self.undo.put_back(torn=self._applying)
        self.averages.abandon()
        self._end_reducing(dropped, None)
        self._applying = False
        self._end_pending()

    def _end_pending(self) -> None:
        self.any = False
        self._flying, self._received, self._held = [], 0, None  # An old plan's buffers go too.
        self.undo.forget()
        while self._watched:
            partial_step.release_state(self._watched.pop())


def verify(held: Reduce | None, agreement: ConsistencyCheck) -> None:
    """After this, every rank's backward has ended well. See Note [Held]."""
    if held is not None and held.work is not None:
        held.work.wait()
        agreement.check()


def exposed_among(params: list[Param]) -> list[Param]:
    """Those that the program could read without the gate seeing it."""
    return [param for param in params if param.unseen or _torch.has_alias(param.parameter)]


def why_exposed(param: Param) -> str:
    if param.unseen:
        return f"{param.name!r} is read unseen, as by torch.as_tensor, scripted code or torch.func"
    return f"{param.name!r} has an alias, such as .data or a kept state_dict()"


def _leave_graph_memory(params: Collection[Param]) -> None:
    """Their gradients have been packed, and their averages get memory that no graph reclaims."""
    for param in params:
        if (gradient := param.parameter.grad) is not None:
            param.parameter.grad = torch.empty_like(gradient)


def _wait_elsewhere(device: torch.device, home: object, event: streams.Event | None) -> None:
    if streams.current(device) != home:
        streams.wait(device, [event])


def _synchronize(alive: "weakref.ref[DeferredUpdates]", _: torch.Tensor) -> None:
    if (pending := alive()) is not None:
        pending.synchronize()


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


@contextlib.contextmanager
def neutral(device: torch.device) -> Iterator[None]:
    """The first use of a parameter may come in any context, but the step was asked for in none."""
    with (
        no_torch_function(),
        _torch.outside_modes(),
        _torch.outside_transforms(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield
