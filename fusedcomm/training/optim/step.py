"""The program's calls of `step` and `zero_grad`, and its reads of `.grad`, in every placement.

Shards are always stepped at once. What overlaps for them is the gather of the new weights. For
replicated parameters, see Note [Deferred].
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection
from typing import Any

import torch

from ... import _torch
from ..._torch import no_torch_function
from ...errors import FusedCommError
from ...optimizers import Optimizer, numbers_of, set_numbers, tensors_of
from ..grads.local import LocalGrads
from ..grads.proxy import GradProxy
from ..grads.sharded import ShardedGrads
from ..params.param import ARRIVING, Param
from ..params.shards import Shards
from ..schedule.step import StepSchedule
from . import overrides, partial_step
from .deferred import DeferredUpdates, exposed_among, verify, why_exposed
from .notices import Notices
from .partial_state import PartialStates
from .record import record_of
from .sharded import ShardedOptimizer


class Stepper:
    """Takes the gradients over when backward ends, and then steps, zeroes and shows them."""

    def __init__(
        self,
        schedule: StepSchedule,
        shards: Shards,
        optimizers: list[Optimizer],
        notices: Notices,
        undoable: bool,
    ) -> None:
        self.schedule, self.shards, self.optimizers = schedule, shards, optimizers
        self.deferred = deferred = DeferredUpdates(schedule, optimizers, notices, undoable)
        self.sharded: dict[Optimizer, ShardedOptimizer] = {}
        self.sharded_grads = ShardedGrads(schedule)
        self.partial_states = PartialStates(schedule.queue)
        self._local: LocalGrads | None = None
        if (norms := self.sharded_grads.all_norms).columns:
            self._local = LocalGrads(schedule, optimizers, norms, deferred.overlaps_clipping)
            self.sharded_grads.count_local(self._local)
            deferred.grads.count_local(self._local)
        self._params, self._notices = schedule.params, notices
        self._unstepped: set[Optimizer] = set()  # Since the last backward.
        self._zeroing: tuple[int, bool] | None = None  # The thread in `zero_grad`, and how.
        schedule.join.register(self._replay_begin, self._replay_end, self._replay_step)

    def shard(self, optimizer: Optimizer) -> ShardedOptimizer:
        """Put the shards in its groups, in place of their parameters."""
        route = self.schedule.queue.session.routes.sharded
        watch = functools.partial(self.partial_states.watch, optimizer, len(self.sharded))
        place = [route.shard, route.shards]
        self.sharded[optimizer] = ShardedOptimizer(
            optimizer, self._params, self.shards, place, watch
        )
        return self.sharded[optimizer]

    def begin_backward(self, syncing: bool) -> None:
        if syncing or self.schedule.sharded:
            self.schedule.join.record("a backward pass", self._replay_begin, always=True)

    def end_backward(self, hooked: Collection[Param] = ()) -> None:
        """Take over what the schedule has sent. Hooks of the program's have seen some gradients."""
        schedule, sent = self.schedule, self.schedule.launcher.sent
        schedule.join.record("the end of backward", self._replay_end)
        closing = next((operation for operation, _ in sent if operation.extra), None)
        self._unstepped = set(self.optimizers)
        with self.deferred.lock:
            if into_shards := [each for each in sent if each[0].scatters]:
                if closing is not None and closing.scatters:
                    schedule.consistency.expect(closing)
                verify(closing, schedule.consistency)
                self.sharded_grads.receive(into_shards)
            if into_shards or self._local is not None:
                self.sharded_grads.all_norms.send()
            if self._local is not None:
                self._local.watch()
            flying = [operation for operation, _ in sent if not operation.scatters]
            self.deferred.end_backward(flying, closing, hooked)
        if schedule.residuals is not None:
            schedule.residuals.await_step(self._params_of(self.optimizers))
        schedule.launcher.forget_sent()  # Until now, an exception would leave it half received.
        # Errors, timelines and fc.report count a step for each backward that sends.
        schedule.queue.session.end_step(self._params[0].device)
        if self.partial_states.unchecked and closing is not None and closing.work is not None:
            closing.work.wait_complete()  # Every rank is then past its own save.
            self.partial_states.check()

    def step(
        self, optimizer: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """In place of `original`, the optimizer's own `step`."""
        sharded = self.sharded.get(optimizer)
        if sharded is not None:
            sharded.refresh()
        has_shards = sharded is not None and any(sharded.members)
        closure = args[0] if args else kwargs.get("closure")
        only_closure = len(args) <= 1 and kwargs.keys() <= {"closure"}
        if has_shards and not only_closure:
            raise FusedCommError("with shards, step() takes no argument but a closure")
        # A closure runs before the step, not inside it: its passes need the gradients gated.
        loss, early = None, only_closure and closure is not None
        early = early and (
            has_shards or not partial_step.why_not_in_parts(optimizer, original, False)
        )
        if early and closure is not None:
            with torch.enable_grad():
                loss, args, kwargs = closure(), (), {}
        if self._local is not None:
            self._local.unwatch(tensors_of(optimizer))
        if (residuals := self.schedule.residuals) is not None:
            with self.deferred.lock, no_torch_function():
                residuals.dropped(self.deferred.grads.rewritten(self._params_of([optimizer])))
        if sharded is None or not has_shards:
            result = self._step(optimizer, original, args, kwargs)
            return loss if early else result
        with no_torch_function():
            sharded.check_step()
        self.deferred.verify()
        if self.schedule.join.active:
            if hasattr(optimizer, "found_inf"):
                self.schedule.join.refuse("GradScaler with a fused optimizer", ask=False)
            settings = [numbers_of(group, on_device=True) for group in optimizer.param_groups]
            number = list(self.sharded).index(optimizer)
            self.schedule.join.record("a step", self._replay_step, number, settings, always=True)
        stepped = {p for p in filter(None, sharded.members) if p.placement == "optimizer"}
        self.schedule.prefetcher.free_unsharded()
        self.deferred.await_arrivals()
        # torch's own step can simply run past the shards' classes. For any other they are lifted.
        bare = all(sharded.members) and not partial_step.why_not_in_parts(
            optimizer, original, False
        )
        bare = bare and not record_of(optimizer).tried_in_parts
        with (
            self.shards.current(unsealed=not bare),
            self.sharded_grads.stepping(plain=not bare),
            no_torch_function() if bare else contextlib.nullcontext(),
        ):
            self._step(optimizer, original, (), {})
        with self.deferred.lock, no_torch_function(), _torch.outside_modes():
            self.sharded_grads.follow_fused(optimizer, in_place=not sharded.owners)
            exposed = exposed_among(list(stepped)) if self.deferred.defers else []
            self.schedule.gather_weights(
                stepped, stepped.difference(exposed) if self.deferred.defers else set()
            )
        if exposed:
            self._notices.lose_overlap(why_exposed(min(exposed, key=lambda param: param.index)))
        with self.schedule.recorder.paused():
            for param in exposed if self.deferred.defers else stepped:
                if param.state is ARRIVING:
                    param.ready()
        return loss

    def switch_mode(
        self,
        sharded: ShardedOptimizer,
        name: str,
        original: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The optimizer's `train` or `eval`, which moves its shards as a schedule-free one does."""
        sharded.refresh()
        copied = {p for p in filter(None, sharded.members) if p.placement == "optimizer"}
        # Frameworks call `train` in every step. Sealed shards would tell if that moved them again.
        if not copied or sharded.owners or sharded.mode == name:
            return original(*args, **kwargs)
        self.schedule.join.refuse(f"optimizer.{name}()")
        self.deferred.synchronize()
        self.schedule.queue.barrier(f"optimizer.{name}(), which moves sharded weights")
        with self.shards.current(unsealed=True):
            result = original(*args, **kwargs)
        with self.deferred.lock, no_torch_function(), _torch.outside_modes():
            self.schedule.gather_weights(copied, set())
        self.deferred.await_arrivals()
        sharded.note_mode(name)
        return result

    def zero_grad(
        self, optimizer: Optimizer | None, original: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        """The `zero_grad` of an optimizer, or else of the model."""
        set_to_none = bool(args[0] if args else kwargs.get("set_to_none", True))
        with self.deferred.lock:
            self.unwatch(optimizer)
            if (residuals := self.schedule.residuals) is not None and residuals.unstepped:
                residuals.dropped(self._params_of([optimizer]) if optimizer else self._params)
            if not self.deferred.any and not self.sharded:
                return original(*args, **kwargs)
            if optimizer in self.sharded and optimizer is not None:
                self.sharded[optimizer].refresh()
                with no_torch_function():
                    self.sharded_grads.zero(
                        filter(None, self.sharded[optimizer].members), set_to_none
                    )
            if optimizer is not None and getattr(original, "__func__", None) is Optimizer.zero_grad:
                # torch's own loop would ask the gate twice for each parameter.
                shards, zeroed = self.shards.ids, self.deferred.note_zero
                whole = [each for each in tensors_of(optimizer) if id(each) not in shards]
                rest = [each for each in whole if not zeroed(each, set_to_none)]
                if not rest:
                    return
                original = partial_step.copy_over(
                    optimizer, [{**optimizer.defaults, "params": rest}], None
                ).zero_grad
            self._zeroing = threading.get_ident(), set_to_none
            try:
                original(*args, **kwargs)
            finally:
                self._zeroing = None

    def get_grad(self, param: Param) -> torch.Tensor | None:
        """Inside `zero_grad`, it does or notes the zeroing itself, and finds no gradient."""
        zeroing = self._zeroing
        if zeroing and zeroing[0] == threading.get_ident():
            if param.shard is not None:
                with no_torch_function():
                    self.sharded_grads.zero([param], zeroing[1])
                return None
            if self.deferred.note_zero(param.parameter, zeroing[1]):
                return None
        with self.deferred.lock, no_torch_function():
            # A wrapper, such as Fabric's, may run torch's own loop past our `zero_grad`.
            to_none = _torch.zeroing_caller() if param in self.deferred.steps else None
            if to_none is not None and self.deferred.note_zero(param.parameter, to_none):
                return None
            if param.grad_sharded:
                return self.sharded_grads.proxy(param)
            if param.placement == "none":
                return self.deferred.gradient(param)
            return param.parameter.grad

    def unwatch(self, optimizer: Optimizer | None = None) -> None:
        """Make its unsharded gradients, or else all, plain tensors again."""
        only = None if optimizer is None else list(tensors_of(optimizer))
        self.deferred.grads.unwatch(only)
        if self._local is not None:
            self._local.unwatch(only)

    def set_grad(self, param: Param, value: torch.Tensor | None) -> None:
        with self.deferred.lock, no_torch_function():
            if type(value) is GradProxy and param.grad_sharded:
                if value.origin is self.sharded_grads.gradients[param]:
                    return  # The end of `p.grad *= 2`.
            elif value is not None and value is self.deferred.grads.held(param):
                return
            if param.grad_sharded and value is not None:
                raise FusedCommError(
                    f"the gradient of {param.name!r} is sharded, and cannot be set"
                )
            if param.grad_sharded:
                self.sharded_grads.zero([param], set_to_none=True)
            elif value is not None or not self.deferred.note_zero(param.parameter, True):
                if param.placement == "none":
                    param.ready()
                param.parameter.grad = value
            elif self.schedule.residuals is not None:
                self.schedule.residuals.dropped([param])

    def _step(
        self, optimizer: Optimizer, original: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        has_arguments = any(each is not None for each in (*args, *kwargs.values()))
        result, recorder, sharded = None, self.schedule.recorder, self.sharded.get(optimizer)
        with (
            self._overrides(optimizer),
            self.deferred.grads.stepping(optimizer, len(self.optimizers) > 1),
            contextlib.nullcontext() if sharded is None else sharded.stepping(original, recorder),
        ):
            undo = self.deferred.undo
            with self.deferred.lock, undo.asking():
                noted = self.deferred.defer(optimizer, original, has_arguments)
            if not noted:
                with recorder.stepping():
                    result = undo.apply(original, *args, **kwargs)
        if optimizer in self._unstepped:  # Only now, since a closure runs its own backward.
            self._unstepped.remove(optimizer)
            if (residuals := self.schedule.residuals) is not None:
                residuals.stepped(self._params_of([optimizer]), vars(optimizer).get("found_inf"))
            if self._steps_shared(optimizer):
                self.schedule.consistency.count_step()
        return result

    def _replay_begin(self) -> None:
        """A rank that has run out of batches has no gradients of its own."""
        self.deferred.synchronize()
        for param in self._params:
            if param.shard is None and param.placement != "local":
                param.parameter.grad = None

    def _replay_end(self) -> None:
        self.schedule.launcher.free_staging(0)
        self.end_backward()
        self.deferred.synchronize()

    def _replay_step(self, number: int, settings: list[dict[str, Any]]) -> None:
        """Step the shards alone: a local parameter has been stepped by its last gradient."""
        optimizer = list(self.sharded)[number]
        set_numbers(optimizer, settings)
        kept = [(p.parameter, p.parameter.grad) for p in self._params if p.placement == "local"]
        for parameter, _ in kept:
            parameter.grad = None
        try:
            optimizer.step()
        finally:
            for parameter, gradient in kept:
                parameter.grad = gradient

    def _overrides(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
        divided = optimizer in self.sharded or record_of(optimizer).tried_in_parts
        if not divided or overrides.manager_of(optimizer) is None:
            return contextlib.nullcontext()
        originals = {id(p.shard): p.parameter for p in self._params if p.shard is not None}
        return overrides.translated(optimizer, originals)

    def _params_of(self, optimizers: Collection[Optimizer]) -> list[Param]:
        ids = {id(each) for optimizer in optimizers for each in tensors_of(optimizer)}
        return [p for p in self._params if id(p.stepped) in ids]

    def _steps_shared(self, optimizer: Optimizer) -> bool:
        """Whether it steps anything that all ranks keep alike: for a shard, with a gradient."""
        shared, shards = self.schedule.consistency.shared, self.shards.ids
        with no_torch_function():
            members = (each for each in tensors_of(optimizer) if id(each) in shared)
            return any(id(each) not in shards or each.grad is not None for each in members)
