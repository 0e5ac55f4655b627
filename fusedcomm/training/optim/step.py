"""The program's calls of `step` and `zero_grad`, and its reads of `.grad`, in every placement.

Shards are always stepped at once. What overlaps for them is the gather of the new weights. For
replicated parameters, see Note [Pending].
"""

import contextlib
import threading
from collections.abc import Callable, Collection
from typing import Any

import torch

from ... import _torch
from ..._torch import no_torch_function
from ...errors import FusedCommError
from ..grads.local import LocalGrads
from ..grads.proxy import GradProxy
from ..grads.sharded import ShardedGrads
from ..options import Notices
from ..params.param import ARRIVING, Param, numbers_of, tensors_of
from ..params.shards import Shards
from ..schedule.consistency import ConsistencyCheck
from ..schedule.reductions import Runner
from . import overrides, partial_step
from .deferred import DeferredUpdates, exposed_among, verify, why_exposed
from .partial_state import PartialStates
from .sharded import ShardedOptimizer

Optimizer = torch.optim.Optimizer


class Stepper:
    def __init__(
        self,
        runner: Runner,
        params: list[Param],
        shards: Shards,
        pending: DeferredUpdates,
        agreement: ConsistencyCheck,
        optimizers: list[Optimizer],
        notices: Notices,
    ) -> None:
        self.sharded: dict[Optimizer, ShardedOptimizer] = {}
        self.scattered = ShardedGrads(runner, params)
        self.partial_states = PartialStates(runner.queue)
        self._local: LocalGrads | None = None
        if (spread := self.scattered.spread).columns:
            self._local = LocalGrads(runner, params, optimizers, spread, pending.overlaps_clipping)
            self.scattered.local = pending.averages.local = self._local
        self._runner, self._shards, self._pending = runner, shards, pending
        self._agreement, self._optimizers, self._notices = agreement, optimizers, notices
        self._params = params
        self._unstepped: set[Optimizer] = set()  # Since the last backward.
        self._zeroing: tuple[int, bool] | None = None  # The thread in `zero_grad`, and how.

    def end_backward(self, hooked: Collection[Param] = ()) -> None:
        """Take over what the runner has sent. Hooks of the program's have seen some gradients."""
        sent = self._runner.sent
        held = next((operation for operation, _ in sent if operation.extra), None)
        self._unstepped = set(self._optimizers)
        with self._pending.lock:
            if scattered := [each for each in sent if each[0].scatters]:
                if held is not None and held.scatters:
                    self._agreement.expect(held)
                verify(held, self._agreement)
                self.scattered.receive(scattered)
            if scattered or self._local is not None:
                self.scattered.spread.send()
            if self._local is not None:
                self._local.watch()
            flying = [operation for operation, _ in sent if not operation.scatters]
            self._pending.end_backward(flying, held, hooked)
        if (residuals := self._runner.residuals) is not None:
            residuals.await_step(self._params_of(self._optimizers))
        self._runner.sent = []  # Until now, an exception would have left it half received.
        self._runner.end_step()
        if self.partial_states.unchecked and held is not None and held.work is not None:
            held.work.wait_complete()  # Every rank is then past its own save.
            self.partial_states.check()

    def step(
        self, optimizer: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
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
        early = early and (has_shards or not partial_step.why_whole(optimizer, original, False))
        if early and closure is not None:
            with torch.enable_grad():
                loss, args, kwargs = closure(), (), {}
        if self._local is not None:
            self._local.unwatch(tensors_of(optimizer))
        if (residuals := self._runner.residuals) is not None:
            with self._pending.lock, no_torch_function():
                residuals.dropped(self._pending.averages.rewritten(self._params_of([optimizer])))
        if sharded is None or not has_shards:
            result = self._step(optimizer, original, args, kwargs)
            return loss if early else result
        with no_torch_function():
            sharded.check_step()
        self._pending.verify()
        if self._runner.joining.active:
            if hasattr(optimizer, "found_inf"):
                self._runner.joining.refuse("GradScaler with a fused optimizer", ask=False)
            settings = [numbers_of(group, on_device=True) for group in optimizer.param_groups]
            number = list(self.sharded).index(optimizer)
            self._runner.joining.announce("a step", number, settings, always=True)
        stepped = {p for p in filter(None, sharded.members) if p.placement == "optimizer"}
        self._runner.drop_wholes()
        self._pending.await_arrivals()
        # torch's own step can simply run past the shards' classes. For any other they are lifted.
        bare = all(sharded.members) and not partial_step.why_whole(optimizer, original, False)
        bare = bare and optimizer not in partial_step.declared
        with (
            self._shards.current(unsealed=not bare),
            self.scattered.stepping(plain=not bare),
            no_torch_function() if bare else contextlib.nullcontext(),
        ):
            self._step(optimizer, original, (), {})
        with self._pending.lock, no_torch_function(), _torch.outside_modes():
            self.scattered.follow_fused(optimizer, in_place=not sharded.owners)
            self._pending.arrivals = True
            exposed = exposed_among(list(stepped)) if self._pending.defers else []
            self._runner.gather_weights(
                stepped, stepped.difference(exposed) if self._pending.defers else set()
            )
        if exposed:
            self._notices.lose_overlap(why_exposed(min(exposed, key=lambda param: param.index)))
        with self._runner.paused():
            for param in exposed if self._pending.defers else stepped:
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
        self._runner.joining.refuse(f"optimizer.{name}()")
        self._pending.synchronize()
        self._runner.queue.barrier(f"optimizer.{name}(), which moves sharded weights")
        with self._shards.current(unsealed=True):
            result = original(*args, **kwargs)
        with self._pending.lock, no_torch_function(), _torch.outside_modes():
            self._pending.arrivals = True
            self._runner.gather_weights(copied, set())
        self._pending.await_arrivals()
        sharded.mode = name
        return result

    def zero_grad(
        self, optimizer: Optimizer | None, original: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        """Of an optimizer, or else of the model."""
        set_to_none = bool(args[0] if args else kwargs.get("set_to_none", True))
        with self._pending.lock:
            self.unwatch(optimizer)
            if (residuals := self._runner.residuals) is not None and residuals.unstepped:
                residuals.dropped(self._params_of([optimizer]) if optimizer else self._params)
            if not self._pending.any and not self.sharded:
                return original(*args, **kwargs)
            if optimizer in self.sharded and optimizer is not None:
                self.sharded[optimizer].refresh()
                with no_torch_function():
                    self.scattered.zero(filter(None, self.sharded[optimizer].members), set_to_none)
            if optimizer is not None and getattr(original, "__func__", None) is Optimizer.zero_grad:
                # torch's own loop would ask the gate twice for each parameter.
                shards, zeroed = self._shards.ids, self._pending.note_zero
                whole = [each for each in tensors_of(optimizer) if id(each) not in shards]
                rest = [each for each in whole if not zeroed(each, set_to_none)]
                if not rest:
                    return
                original = partial_step.stand_in(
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
                    self.scattered.zero([param], zeroing[1])
                return None
            if self._pending.note_zero(param.parameter, zeroing[1]):
                return None
        with self._pending.lock, no_torch_function():
            if param.scattered:
                return self.scattered.stand_in(param)
            if param.placement == "none":
                return self._pending.gradient(param)
            return param.parameter.grad

    def unwatch(self, optimizer: Optimizer | None = None) -> None:
        """Its whole gradients, or else all, are plain tensors again."""
        only = None if optimizer is None else list(tensors_of(optimizer))
        self._pending.averages.unwatch(only)
        if self._local is not None:
            self._local.unwatch(only)

    def set_grad(self, param: Param, value: torch.Tensor | None) -> None:
        with self._pending.lock, no_torch_function():
            if type(value) is GradProxy and param.scattered:
                if value.origin is self.scattered.gradients[param]:
                    return  # The end of `p.grad *= 2`.
            elif value is not None and value is self._pending.averages.held(param):
                return
            if param.scattered and value is not None:
                raise FusedCommError(
                    f"the gradient of {param.name!r} is sharded, and cannot be set"
                )
            if param.scattered:
                self.scattered.zero([param], set_to_none=True)
            elif value is not None or not self._pending.note_zero(param.parameter, True):
                if param.placement == "none":
                    param.ready()
                param.parameter.grad = value

    def _step(
        self, optimizer: Optimizer, original: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        has_arguments = any(each is not None for each in (*args, *kwargs.values()))
        result, recorder, sharded = None, self._runner.recorder, self.sharded.get(optimizer)
        with (
            self._overrides(optimizer),
            self._pending.averages.stepping(optimizer, len(self._optimizers) > 1),
            contextlib.nullcontext() if sharded is None else sharded.stepping(original, recorder),
        ):
            undo = self._pending.undo
            with self._pending.lock, undo.asking():
                noted = self._pending.defer(optimizer, original, has_arguments)
            if not noted:
                undo.stepping = True
                with contextlib.nullcontext() if recorder is None else recorder.stepping():
                    result = original(*args, **kwargs)
                undo.stepping = False
        if optimizer in self._unstepped:  # Only now, since a closure runs its own backward.
            self._unstepped.remove(optimizer)
            if (residuals := self._runner.residuals) is not None:
                residuals.stepped(self._params_of([optimizer]), vars(optimizer).get("found_inf"))
            self._agreement.steps += self._steps_shared(optimizer)
        return result

    def _overrides(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
        divided = optimizer in self.sharded or optimizer in partial_step.declared
        if not divided or overrides.manager_of(optimizer) is None:
            return contextlib.nullcontext()
        wholes = {id(p.shard): p.parameter for p in self._params if p.shard is not None}
        return overrides.translated(optimizer, wholes)

    def _params_of(self, optimizers: Collection[Optimizer]) -> list[Param]:
        ids = {id(each) for optimizer in optimizers for each in tensors_of(optimizer)}
        return [p for p in self._params if id(p.parameter if p.shard is None else p.shard) in ids]

    def _steps_shared(self, optimizer: Optimizer) -> bool:
        """Whether it steps anything that all ranks keep alike: for a shard, with a gradient."""
        shared, shards = self._agreement.shared, self._shards.ids
        with no_torch_function():
            members = (each for each in tensors_of(optimizer) if id(each) in shared)
            return any(id(each) not in shards or each.grad is not None for each in members)
