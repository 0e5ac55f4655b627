"""Follows backward passes: that one begins, that a gradient is ready, and that it ends."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ... import _torch
from ..._torch import no_torch_function
from ...kernels.table import FLOATS
from ...runtime.program_order import NOT_IN_A_GRAPH
from ...transport import streams
from ..optim.step import Stepper
from ..params.param import Param
from .calls import CallStack
from .no_sync import SyncFlag
from .unseen import UnseenReads


class BackwardListener(Protocol):
    """Is called around each backward that sends gradients."""

    def before_backward(self) -> None: ...

    def before_sending_last(self) -> None:
        """See Note [Last reduction]."""

    def after_backward(self) -> None: ...


class AutogradHooks:
    """Has a post-accumulate hook on every parameter, and a callback at the end of each backward."""

    def __init__(
        self,
        stepper: Stepper,
        calls: CallStack,
        sync: SyncFlag,
        unseen: UnseenReads,
        check_ending: Callable[[bool], None],
        listener: BackwardListener,
    ) -> None:
        """`check_ending` is told whether the model itself was called for a backward that sends."""
        self.params, self.readiness = stepper.schedule.params, stepper.schedule.readiness
        self._stepper, self._schedule = stepper, stepper.schedule
        self._calls, self._sync, self._unseen = calls, sync, unseen
        self._check_ending, self._listener = check_ending, listener
        self._in_backward = False
        self._task_failed = False  # Whether that backward has ended without telling us.
        self._versions: list[int] = []
        self._hooked: set[Param] = set()  # Those with post-accumulate hooks of the program's own.
        self._handles: list[Any] = []
        self._hooks: dict[Param, dict[Any, Any]] = {}  # Each one's post-accumulate hooks.

    def attach(self) -> None:
        alive = weakref.ref(self)  # The collector cannot follow these hooks: they must not hold us.
        for param in self.params:
            parameter, wanted = param.parameter, param.parameter.requires_grad
            floating = param.dtype in FLOATS or param.dtype.is_complex
            if param.placement == "local" or not floating or parameter.is_inference():
                continue
            parameter.requires_grad = True  # A frozen one keeps its hooks for when it is unfrozen.
            # This makes the dict that `DeferredUpdates` puts its own hook in.
            parameter.register_hook(print).remove()
            hook = functools.partial(_after_accumulation, alive, param.index)
            self._handles.append(parameter.register_post_accumulate_grad_hook(hook))
            hooks = self._hooks[param] = _torch.accumulation_hooks(parameter) or {}
            for key in list(hooks)[:-1]:  # Ours goes first, to see what the others do.
                hooks[key] = hooks.pop(key)
            parameter.requires_grad = wanted

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._unseen.unwatch()

    def before_step(self) -> None:
        self._schedule.queue.session.raise_if_failed()
        if not _torch.in_backward():
            self.check_interrupted()
            self._unseen.unwatch()

    def check_interrupted(self) -> None:
        """Stop all ranks if the last backward raised after it had sent gradients."""
        if self._in_backward and not _torch.in_backward():
            self._lose_task(None)
        if self._in_backward and self._task_failed and self._schedule.launcher.has_sent:
            self._schedule.queue.session.refuse(
                "an error ended the last backward after it had sent part of the gradients"
            )
        self.forget_failed()

    def forget_failed(self, calling: int = 0) -> None:
        """End a pass that an exception has left open. `calling` counts a call that just begins."""
        if stale := self._calls.is_stale(calling):
            self._calls.end()
        if stale or (
            self._in_backward and self._task_failed and not self._schedule.launcher.has_sent
        ):
            self._in_backward = False
            with no_torch_function():
                self._schedule.prefetcher.abandon_pass()

    @property
    def begun(self) -> bool:
        """Whether the running backward is known."""
        return self._in_backward and not self._task_failed

    def begin_backward(self, made_gradient: bool = False) -> None:
        """Unless it has begun. `made_gradient` says that it has just accumulated one."""
        if not self.begun:
            self._begin_backward(made_gradient)

    def before_use(self) -> None:
        """A use of a sharded weight may be the first sign of a backward."""
        if not self._calls.modules and _torch.in_backward():
            self.begin_backward()

    def accumulated(self, param: Param) -> None:
        self.begin_backward(made_gradient=True)
        self.readiness.add(param.index)
        if not param.trainable:  # Unfrozen, but this backward is under no_sync.
            return
        schedule, reductions = self._schedule, self._schedule.reductions
        with no_torch_function():
            graphed = torch.is_grad_enabled() and param.parameter.grad.requires_grad  # type: ignore[union-attr]
            if graphed and reductions.syncing:
                schedule.queue.session.refuse(
                    "backward(create_graph=True) is not supported: the average of "
                    f"{param.name!r} would have no graph. Use torch.autograd.grad."
                )
            if schedule.recorder.recording:
                schedule.recorder.mark("ready", param)
            if param.sparse:
                return
            self._unseen.note_gradient(param)
            reductions.gradient_ready(param, param not in self._hooked)
            if not reductions.may_only_count:
                self.readiness.allow_counting(False)

    def _begin_backward(self, made_gradient: bool) -> None:
        streams.refuse_capture("the backward pass of a parallelized model", NOT_IN_A_GRAPH)
        self.check_interrupted()
        schedule = self._schedule
        syncing, self._called = self._sync.take()
        with no_torch_function(), _torch.outside_modes(), torch.no_grad():
            self._unseen.begin_backward()
            self._stepper.deferred.begin_backward(made_gradient)
            schedule.prefetcher.await_forward(syncing)
            if syncing:
                self._listener.before_backward()
            self._versions = [_torch.version(param.parameter) for param in schedule.averaged]
            self._hooked = set()
            if max(map(len, self._hooks.values()), default=0) > 1:
                self._hooked = {param for param, hooks in self._hooks.items() if len(hooks) > 1}
            self._in_backward, self._task_failed = True, False
            ending = functools.partial(AutogradHooks._after_task, self)
            # Only autograd holds it, so it dies with a backward that raises.
            self._ending = weakref.ref(ending, self._lose_task)
            _torch.call_after_backward(ending)
            schedule.consistency.begin_backward()
            self._stepper.begin_backward(syncing)
            schedule.reductions.begin_backward(syncing)
        # Gradients are enabled under create_graph.
        plain = not self._hooked and not torch.is_grad_enabled()
        self.readiness.allow_counting(plain and schedule.reductions.may_only_count)

    @_torch.never_compiled
    def _lose_task(self, _: object) -> None:
        self._task_failed = True
        self.readiness.allow_counting(False)

    @_torch.never_compiled
    def _after_task(self) -> None:
        if (outer := _torch.running_node()) is None:
            return self._end_backward()
        # Only a reentrant checkpoint's inner backward has ended. Ask again from the outer one.
        ending = self._ending()
        assert ending is not None

        def once(*_: object) -> None:
            handle.remove()
            _torch.call_after_backward(again.pop())

        again = [ending]
        handle = outer.register_hook(once)

    @_torch.never_compiled
    def _end_backward(self) -> None:
        schedule, recorder = self._schedule, self._schedule.recorder
        self.readiness.allow_counting(False)
        with no_torch_function(), _torch.outside_modes(), torch.no_grad():
            schedule.prefetcher.unsharded.unpin()
            if syncing := schedule.reductions.syncing:
                self._check_ending(self._called)
                self._check_unstepped()
                if recorder.recording:
                    recorder.mark("end")
            try:
                schedule.end_backward(self._listener.before_sending_last)
                if syncing:
                    self._stepper.end_backward(self._hooked)
                    if recorder.recording:
                        recorder.mark("received")
            finally:
                self._in_backward = schedule.launcher.has_sent
            if syncing:
                self._listener.after_backward()

    def _check_unstepped(self) -> None:
        """A hook that steps a parameter inside backward does so with this rank's gradient."""
        averaged = self._schedule.averaged
        versions = [_torch.version(param.parameter) for param in averaged]
        if versions == self._versions:
            return
        for param, old, new in zip(averaged, self._versions, versions):
            zeroed = self.readiness.fired[param.index] and param.parameter.grad is None
            if old != new and (param in self._hooked or zeroed):
                self._schedule.queue.session.refuse(
                    f"a hook has stepped {param.name!r} inside backward, before its gradient was "
                    "averaged. Call optimizer.step() after backward instead."
                )


@_torch.never_compiled
def _after_accumulation(alive: "weakref.ref[AutogradHooks]", index: int, _: torch.Tensor) -> None:
    """It runs for every parameter in every step, so where it can, it only counts."""
    if (hooks := alive()) is not None and not hooks.readiness.only_count(index):
        hooks.accumulated(hooks.params[index])
