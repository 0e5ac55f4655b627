"""Serves the program's uses of gated parameters: waits for their weights, or all-gathers them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ... import _torch
from ..._torch import no_torch_function
from ...errors import FusedCommError
from ..optim.step import Stepper
from ..params import gates, unsharded
from ..params.param import Param
from .autograd import AutogradHooks
from .unseen import UnseenReads

# What these return reaches a weight's memory, though it is no tensor.
_EXPOSING = gates.accessors("", "data_ptr numpy storage untyped_storage __array__ __dlpack__")


class WeightAccess:
    """The `AccessHandler` of a model's parameters while it trains."""

    def __init__(self, stepper: Stepper, autograd: AutogradHooks, unseen: UnseenReads) -> None:
        self.lock = stepper.deferred.lock
        self._stepper, self._autograd, self._unseen = stepper, autograd, unseen
        self._schedule, self._prefetcher = stepper.schedule, stepper.schedule.prefetcher
        self._outside: Callable[[list[Param]], None] | None = None
        self._after_use = contextlib.ExitStack()

    def use(self, params: list[Param], func: Any) -> dict[int, torch.Tensor]:
        if not (freed := self.await_unsharded(params)):
            return {}
        if self._outside is not None and not self._prefetcher.in_pass:
            self._outside(freed)
            if not (freed := self.await_unsharded(freed)):
                return {}
        if func == gates.SET_DATA:
            raise FusedCommError(
                f"{freed[0].name!r} is sharded: set it inside fc.gathered, or by fc.load_state_dict"
            )
        with no_torch_function(), _torch.outside_modes():
            tensors = self._fetch(freed)
            if func is torch.Tensor.data_ptr:  # For a kernel that has yet to be launched.
                self._prefetcher.unsharded.pin(tensors)
            for param in freed if func in _EXPOSING else ():
                self._prefetcher.writes.expose(param)
            return {
                id(param.parameter): unsharded.alias_of(param.parameter, weights)
                for param, weights in zip(freed, tensors)
            }

    def used(self, result: object) -> None:
        with no_torch_function():
            if (param := self._prefetcher.unsharded.behind(result)) is not None:
                self._prefetcher.writes.expose(param)
        if self._outside is not None:
            self._after_use.close()

    @contextlib.contextmanager
    def outside_passes(self, serve: Callable[[list[Param]], None]) -> Iterator[None]:
        """Within it, `serve` is told of each use that would raise for want of a pass."""
        before, self._outside = self._outside, serve
        try:
            yield
        finally:
            self._outside = before
            self._after_use.close()

    def after_use(self, callback: Callable[[], None]) -> None:
        """For such a `serve`: call this once the use is over."""
        self._after_use.callback(callback)

    def is_alias(self, param: Param, value: Any) -> bool:
        with no_torch_function():
            weights = self._prefetcher.unsharded.get(param)
            return weights is not None and value.dtype == weights.dtype and value.is_set_to(weights)

    def flush(self, param: Param) -> None:
        self._stepper.deferred.flush(param)

    def get_grad(self, param: Param) -> torch.Tensor | None:
        return self._stepper.get_grad(param)

    def set_grad(self, param: Param, value: torch.Tensor | None) -> None:
        self._stepper.set_grad(param, value)

    def await_unsharded(self, params: list[Param]) -> list[Param]:
        """Wait for those that have their memory. Returns the others, which have to be fetched."""
        freed = []
        for param in params:
            if param.is_freed:
                freed.append(param)
                continue
            if param.watched:
                param.watch(False)
            param.ready()
        return freed

    def fetch(self, params: list[Param]) -> list[torch.Tensor]:
        """Their weights, for a compiled module. Only observed steps check it for hidden writes."""
        with no_torch_function(), _torch.outside_modes():
            tensors = self._fetch(params)
            for param in params if self._schedule.recorder.recording else ():
                self._prefetcher.writes.expose(param)
            return tensors

    def saving(self) -> contextlib.AbstractContextManager[object]:
        """Within it, autograd saves tokens in place of sharded weights."""
        # Hooks of the program's own, such as a checkpoint's around the model, must see everything.
        if not torch.is_grad_enabled() or _torch.has_saved_tensor_hooks():
            return contextlib.nullcontext()
        own = set(self._schedule.sharded)
        return self._prefetcher.unsharded.saved_tensor_hooks(self._use_saved, own)

    def note_summoned(self, params: Sequence[Param]) -> None:
        """They are inside fc.gathered, where no use shows."""
        self._unseen.note_used(params)
        self._prefetcher.lifetimes.note_unseen(params)

    def _use_saved(self, param: Param) -> torch.Tensor:
        with no_torch_function():
            return self._fetch([param])[0] if param.is_freed else param.parameter.detach()

    def _fetch(self, params: list[Param]) -> list[torch.Tensor]:
        self._autograd.before_use()
        self._unseen.note_used(params)
        return self._prefetcher.use(params)
