"""Answers norms of gradients whose all-reduce is in flight, and records scalings for later.

While an average is in flight the program gets a proxy, whose edits wait for it. After that it gets
the real tensor, which is watched until the step for two reasons. The loop's usage shows on it. And
a rank that alone has waited for a gradient must take its norm from the same table as the others:
one taken from the elements differs in the last bits, and so would the weights.

See Note [Gradients] and Note [Halves].
"""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from ... import _torch
from ...buffers.edits import Edit, apply_in_turn
from ...errors import FusedCommError
from ...optimizers import tensors_of, writes_gradients
from ...transport import streams
from ..comm.reduce import Reduce
from ..params.param import REDUCING, Param
from ..schedule.step import StepSchedule
from .norms import NormTable, Piece, measure
from .proxy import GradProxy, Locals, Source, WatchedGrad, mark, own, unmark
from .usage import GradUsage

Tensor = torch.Tensor
# A norm of the elements that is further than this from the table's shows a write that no version
# counter has seen.
_ROUNDING = 1e-3


class DeferredStep(Protocol):
    """A call of `optimizer.step()` that has yet to be taken."""

    writes_gradients: bool


class ReplicatedGrads:
    """The source of replicated gradients. Call it under `no_torch_function`."""

    def __init__(
        self,
        schedule: StepSchedule,
        lock: threading.RLock,
        steps: Mapping[Param, tuple[DeferredStep, int]],
        zeroings: Mapping[Param, bool],
        note_stream: Callable[[], None],
    ) -> None:
        """`steps` and `zeroings` are those that wait for an average, with their `set_to_none`.

        `note_stream` is called on the stream whose work the recorded edits must follow.
        """
        self.halved = False  # Whether the last backward's all-reduces were.
        self.local: Locals | None = None
        self.usage = GradUsage()
        self._schedule, self._params = schedule, schedule.params
        self._steps, self._zeroings = steps, zeroings
        self._lock, self._note_stream = lock, note_stream
        shared = sum(param.placement != "local" for param in self._params)
        self._norms = NormTable(schedule.queue, shared, self._params[0].device)
        self._has_split = any(param.split for param in self._params)
        self._self: weakref.ref[Source] = weakref.ref(self)
        self.past_step: set[Param] = set()  # Those that stay watched, though they are stepped.
        self._proxies: dict[Param, weakref.ref[GradProxy]] = {}
        self._edits: dict[Param, list[Edit]] = defaultdict(list)
        self._watched: dict[Param, Tensor] = {}
        self._versions: dict[Param, int] = {}  # Of those, as the table has them,
        self._edited: dict[Param, int] = {}  # and after the last edit that we saw.

    def count_local(self, local: Locals) -> None:
        self.local = local

    @property
    def always_watched(self) -> bool:
        """Whether residuals, or local or split gradients, need us to see every norm and edit."""
        return self._schedule.residuals is not None or self.local is not None or self._has_split

    def end_backward(self, flying: list[Reduce]) -> list[Reduce]:
        """Launch the norms and the second halves, if any. Returns all in the order of arrival."""
        self.usage.end_backward()
        self._norms.forget()
        self.past_step = set()
        halves = [operation for operation in flying if operation.split]
        self.halved = bool(halves)
        if not halves:
            return flying
        # An average that is sent again, off the plan, replaces the first.
        again = [operation for operation in flying if not operation.split]
        params = {p for each in halves for p in each.params}
        lacking = {p for each in halves for p, has in zip(each.params, each.present) if not has}
        self._norms.send(
            _pieces_of(halves),
            params.difference(*(each.params for each in again)),
            self._schedule.launcher.orders,
            "the norms of the averages",
            lacking,
        )
        position = self._schedule.forward_order
        late = [operation for operation in halves if operation.first_half_only]
        late.sort(key=lambda each: min([position[param] for param in each.params]))
        for operation in late:
            operation.send_second_half()
        return [*(each for each in halves if not each.first_half_only), *late, *again]

    def proxy(self, param: Param, last: Reduce) -> Tensor | None:
        """The `.grad` of a parameter that is REDUCING, whose last all-reduce is given."""
        if self._zeroings.get(param):
            return None
        if (held := self.held(param)) is not None:
            return held
        if param.parameter.grad is None:
            if last.split and not self._norms.anyone_has(param):
                return None
            if not last.split and not last.arrived()[last.params.index(param)]:
                return None
        made = GradProxy.of(param, self._self)
        self._proxies[param] = weakref.ref(made)
        return made

    def held(self, param: Param) -> GradProxy | None:
        """The proxy that the program still has."""
        reference = self._proxies.get(param)
        return None if reference is None else reference()

    def arrived(self, params: Sequence[Param]) -> None:
        """Their averages are in their `.grad`, and get the edits that were noted."""
        noted = [(p, edits) for p in params if self._edits and (edits := self._edits.pop(p, None))]
        apply_in_turn([(g, edits) for p, edits in noted if (g := p.parameter.grad) is not None])
        for param in params if self._proxies else ():
            if (held := self.held(param)) is not None:
                held.stand_for(param.parameter.grad)
            self._proxies.pop(param, None)

    def abandon(self) -> None:
        self._proxies.clear()
        self._edits.clear()

    def watch(self, params: Iterable[Param]) -> None:
        for param in params:
            if type(gradient := param.parameter.grad) is Tensor:
                self._versions[param] = self._edited[param] = _torch.version(gradient)
                self._watched[param] = mark(gradient, self._self, param.index)

    def unwatch(self, only: Iterable[Tensor] | None = None) -> None:
        """The gradients of `only` those parameters, or else of all, are plain tensors again."""
        if self._watched:
            ids = None if only is None else set(map(id, only))
            for param in [p for p in self._watched if ids is None or id(p.parameter) in ids]:
                unmark(self._watched.pop(param))

    @contextlib.contextmanager
    def stepping(self, optimizer: torch.optim.Optimizer, one_of_several: bool) -> Iterator[None]:
        """Around its step, after which another optimizer's clip may count its gradients too.

        Some ranks may have waited for them by then. All take those norms from the table, or none.
        """
        if not (self.halved and one_of_several):
            yield
            return
        ids = set(map(id, tensors_of(optimizer)))
        params = [p for p in self._params if id(p.parameter) in ids and p.placement == "none"]
        writes = writes_gradients(optimizer)
        with self._lock:
            if writes:
                self._norms.follow(params, None)
            else:
                self.past_step.update(params)
        yield
        with self._lock, _torch.no_torch_function():
            for param in () if writes else params:
                gradient = param.parameter.grad
                arrived = param.state is not REDUCING and param in self._versions
                if arrived and type(gradient) is Tensor:
                    self._watched[param] = mark(gradient, self._self, param.index)

    def replaced(self) -> list[Param]:
        """The watched ones whose `.grad` the program has set since, as to None."""
        return [p for p, gradient in self._watched.items() if p.parameter.grad is not gradient]

    def rewritten(self, params: Iterable[Param]) -> list[Param]:
        """Those whose gradient has been dropped, replaced or written in a way that we missed."""

        def is_intact(param: Param) -> bool:
            if param.state is REDUCING:
                return param not in self._zeroings
            if (gradient := self._watched.get(param)) is None:
                return False
            unwritten = _torch.version(gradient) == self._edited[param]
            return unwritten and gradient is param.parameter.grad

        return [param for param in params if param.placement == "none" and not is_intact(param)]

    # As a source.

    def norms(
        self, gradients: list[WatchedGrad], order: float, dtype: torch.dtype
    ) -> list[Tensor | None]:
        with self._lock:
            self.usage.note_call(order)
            known = [at for at, each in enumerate(gradients) if self._tabled(each, order)]
            norms: list[Tensor | None] = [None] * len(gradients)
            if known:
                values = self._read([gradients[at] for at in known], order)
                for at, norm in zip(known, values.to(dtype).unbind()):
                    norms[at] = norm
            rest = (at for at, norm in enumerate(norms if self._has_split else ()) if norm is None)
            if split := [at for at in rest if self._params[gradients[at].number].split]:
                values = self._measure([gradients[at] for at in split], order)
                for at, norm in zip(split, values.to(dtype).unbind()):
                    norms[at] = norm
            return norms

    def non_finite(self, gradients: list[WatchedGrad]) -> Tensor | None:
        with self._lock:
            self.usage.note_call(2.0)
            if all(self._tabled(each, 2.0) for each in gradients):
                return ~self._read(gradients, 2.0).isfinite().all()
            return ~self._measure(gradients, 2.0).isfinite().all() if self._has_split else None

    def edit(self, gradients: list[WatchedGrad], edit: Edit) -> None:
        with self._lock:
            self.usage.note_call()
            edit = edit.kept()
            self._note_stream()
            followed, now = [], []
            for gradient in gradients:
                param = self._params[gradient.number]
                if self._tabled(gradient, 2.0):
                    followed.append(param)
                deferred = param in self._steps or param in self._zeroings
                if self._flies(gradient) and not deferred:
                    self._edits[param].append(edit)
                else:
                    now.append(gradient)
            if now:
                tensors = [self.whole(gradient, None) for gradient in now]
                params = [self._params[gradient.number] for gradient in now]
                seen = [
                    p for p, g in zip(params, tensors) if self._edited.get(p) == _torch.version(g)
                ]
                edit.apply(tensors)
                self._edited |= {
                    p: _torch.version(self._watched[p]) for p in seen if p in self._watched
                }
            if (residuals := self._schedule.residuals) is not None:
                residuals.follow([self._params[each.number] for each in gradients], edit)
            self._norms.follow(followed, edit)
            for param in followed if self._watched else ():
                if param in self._watched:
                    self._versions[param] = _torch.version(self._watched[param])

    def whole(self, gradient: WatchedGrad, func: Any) -> Tensor:
        with self._lock:
            param = self._params[gradient.number]
            current = self._flies(gradient) or self._watched.get(param) is own(gradient)
            stepped = param in self._steps or param in self.past_step
            if current and func is not None and not stepped:
                self.usage.note_read()
                if not (self.halved or self.always_watched):
                    self.unwatch()
            if type(gradient) is not GradProxy:
                return gradient
            if self._flies(gradient) or param.state is not REDUCING:
                param.ready()
            if gradient.origin is None:
                raise FusedCommError(
                    f"the ranks stopped before the gradient of {param.name!r} was averaged"
                )
            return gradient.origin

    def _flies(self, gradient: WatchedGrad) -> bool:
        return self.held(self._params[gradient.number]) is gradient

    def _tabled(self, gradient: WatchedGrad, order: float) -> bool:
        param = self._params[gradient.number]
        if not self._norms.knows(param, order):
            return False
        if self._flies(gradient):
            written = param in self._steps and self._steps[param][0].writes_gradients
            return self._zeroings.get(param) is not False and not written
        tensor = own(gradient)
        return (
            self._watched.get(param) is tensor and _torch.version(tensor) == self._versions[param]
        )

    def _measure(self, gradients: list[WatchedGrad], order: float) -> Tensor:
        """From the elements. As for any DTensor, the ranks with the other parts must ask too."""
        norms = measure([self.whole(gradient, None) for gradient in gradients], order)
        params = [self._params[gradient.number] for gradient in gradients]
        for replicas in dict.fromkeys(filter(None, (param.replicas for param in params))):
            alike = [at for at, param in enumerate(params) if param.replicas == replicas]
            index = streams.upload(torch.tensor(alike, device="cpu"), norms.device)
            if (twin := params[alike[0]].twin) is not None:
                norms[index] = twin.combine(norms[index], order)
        return norms

    def _read(self, gradients: list[WatchedGrad], order: float) -> Tensor:
        values = self._norms.read([self._params[each.number] for each in gradients], order)
        for at, gradient in enumerate(gradients if self._watched else ()):
            if not (self._flies(gradient) or self._params[gradient.number].split):
                whole = self.whole(gradient, None)
                wide = torch.promote_types(whole.dtype, torch.float64)
                found = torch.linalg.vector_norm(whole, order, dtype=wide)
                slack = max(_ROUNDING, 2 * torch.finfo(whole.dtype).eps)
                values[at] = values[at].where(found.isclose(values[at], slack, 0.0), found)
        return values


def _pieces_of(operations: Sequence[Reduce]) -> Iterator[Sequence[Piece]]:
    """The host measures each while it waits for the next. A GPU measures all in one launch."""
    if streams.runtime(operations[0].params[0].device) is None:
        yield from (operation.own_pieces() for operation in operations)
    else:
        yield [piece for operation in operations for piece in operation.own_pieces()]
