"""Does for a compiled module, outside its graph, what the gates and hooks do for eager code.

Note [Regions]
A compiled module is a region: it needs all its weights at entry. Dynamo would break the graph at a
gate or at one of our hooks, and compile anew whenever it met another mix of them. So before the
call, its parameters are made ready and plain, and our hooks are taken off it. The graph is then the
one that a plain model gets, in every placement, and identical blocks share it.

An `Entry` gets us control before Dynamo has it. A call that has none, as from a compiled function,
is caught by the module's hook, at the cost of a graph break.

Note [Splitting]
A graph yields all its gradients at exit, so one that spans the model would leave the link idle
during backward. Dynamo is asked to cut such a graph into pieces, as it does for DDP. Such
a region needs its weights only piece by piece: see Note [Pieces].
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ... import _torch
from ...trees import substitute, tensors_in
from .. import attach
from ..facades.base import Place, places_in, real_in
from ..params import gates, unsharded
from ..params.param import Param, param_of
from ..params.twins import parameters_of
from ..schedule.step import StepSchedule
from .access import WeightAccess
from .calls import CallStack
from .pieces import Pieces

_SPLIT_ABOVE = 1 / 8  # Of the trained bytes. A smaller region has others to overlap with.
_PIECES = 24  # The gradients of the last one travel with nothing to hide them.
_watching: "weakref.WeakSet[Regions]" = weakref.WeakSet()
_hook: list[RemovableHandle] = []


class ForwardHooks(Protocol):
    """What the hooks of the `followed` modules would have called."""

    followed: dict[nn.Module, None]

    def begin_call(self, module: nn.Module, compiled: bool) -> None: ...

    def end_call(self, module: nn.Module) -> None: ...


class Entry:
    """Takes the calls of a compiled module. See Note [Regions]."""

    def __init__(self, regions: "Regions", module: nn.Module) -> None:
        self.regions, self._module = regions, module
        self.compiled = _torch.diverted_call(module)  # None unless `Module.compile` was used.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.regions.has_twins:
            args, kwargs = substitute((args, kwargs), _torch.settled)
        with self.regions.calling(self._module, (args, kwargs)):
            return (self.compiled or _torch.plain_call(self._module))(*args, **kwargs)


class _Region(NamedTuple):
    params: list[Param]
    hooks: list[_torch.PlacedHook]
    sharded: bool  # Whether any of its parameters is placed as "parameters".
    pieces: Pieces | None  # See Note [Splitting]. None leaves its graph whole.
    facades: list[Place]


class Regions:
    """Finds a model's compiled modules, and opens each for its calls. See Note [Regions]."""

    def __init__(
        self,
        model: nn.Module,
        hooks: ForwardHooks,
        calls: CallStack,
        access: WeightAccess,
        schedule: StepSchedule,
    ) -> None:
        self._model, self._hooks, self._calls = model, hooks, calls
        self._access, self._schedule = access, schedule
        self._by_id = {id(param.parameter): param for param in schedule.params}
        self.has_twins = any(param.twin for param in schedule.params)
        self._known: weakref.WeakKeyDictionary[nn.Module, _Region] = weakref.WeakKeyDictionary()
        self._entered: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._modules: list[nn.Module] = []
        self._seen: object = None
        _watch_wrappers(self)
        own = functools.partial(type(model).compile, model)
        vars(model)["compile"] = attach.Attached(functools.partial(self._compile, own), own)

    def find(self, modules: list[nn.Module]) -> None:
        """Before each pass: any of the model's modules may have been compiled since the last."""
        if modules is self._modules and self._seen == _torch.ways_of_calling(modules):
            return
        self._modules = modules
        self.forget()
        for module in modules:
            entry = self._entry(module)
            compiled = _torch.diverted_call(module) if entry is None else entry.compiled
            if compiled is not None or _torch.has_compiled_forward(module):
                self._enter(module)
            elif entry is not None:
                _torch.divert_call(module, None)
        self._seen = _torch.ways_of_calling(modules)

    def forget(self) -> None:
        """Placements or hooks have changed."""
        self._known.clear()

    def close(self) -> None:
        _watching.discard(self)
        while _hook and not _watching:
            _hook.pop().remove()
        vars(self._model).pop("compile", None)
        for module in self._entered:
            if (entry := self._entry(module)) is not None:
                _torch.divert_call(module, entry.compiled)
            if _torch.uncompiled(module) is self._model:
                vars(module).pop("zero_grad", None)

    def wrapped(self, wrapper: nn.Module, module: nn.Module) -> None:
        """`torch.compile(module)` is under way."""
        if any(module is each for each in self._modules):
            self._enter(wrapper)
        if module is self._model:  # The wrapper's own would read each gradient.
            vars(wrapper)["zero_grad"] = vars(module)["zero_grad"]

    @contextlib.contextmanager
    def calling(self, module: nn.Module, arguments: Any) -> Iterator[None]:
        """In place of the hooks of `module`, as well as around its graph."""
        if _torch.uncompiled(module) is self._model:
            module = self._model
        with contextlib.ExitStack() as stack:
            if module in self._hooks.followed or self._region(module).sharded:
                stack.enter_context(self._calls.diverted(module))
                stack.callback(self._hooks.end_call, module)
                self._hooks.begin_call(module, compiled=True)
            stack.enter_context(self.opened(module, arguments))
            yield

    @contextlib.contextmanager
    def opened(
        self, module: nn.Module, arguments: Any = (), hooked: bool = False
    ) -> Iterator[None]:
        """Within it, the region looks plain. `hooked` says that its own hooks are running."""
        region, access = self._region(module), self._access
        given = list(filter(None, map(param_of, tensors_in(arguments))))
        params = [p for p in region.params if type(p.parameter) is gates.Gated]
        params = list(dict.fromkeys(params + [p for p in given if p.handler is access]))
        pieces = region.pieces if torch.is_grad_enabled() else None
        by_piece = pieces is not None and pieces.trusted and not (region.sharded or given)
        waited = [param for param in params if param.watched] if by_piece else params
        freed = access.await_unsharded(waited)
        with contextlib.ExitStack() as stack:
            if freed:
                stack.enter_context(unsharded.lent(freed, access.fetch(freed)))
            if self._schedule.recorder.recording and not (by_piece or _torch.in_backward()):
                self._schedule.recorder.mark("enter", *region.params)
            stack.enter_context(gates.opened([param.parameter for param in params]))
            stack.enter_context(real_in(region.facades))
            hooks = [each for each in region.hooks if not (hooked and each.owner == id(module))]
            stack.enter_context(_torch.without_hooks(hooks))
            stack.enter_context(_torch.without_mode(gates.Watch))
            if pieces is not None:
                stack.enter_context(pieces.calling(by_piece))
            yield

    def _compile(self, own: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        own(*args, **kwargs)
        self._enter(self._model)

    def _entry(self, module: nn.Module) -> Entry | None:
        call = _torch.diverted_call(module)
        return call if isinstance(call, Entry) else None

    def _enter(self, module: nn.Module) -> None:
        if self._entry(module) is None:
            _torch.divert_call(module, Entry(self, module))
            self._entered.add(module)

    def _region(self, module: nn.Module) -> _Region:
        if (region := self._known.get(module)) is None:
            params = list(filter(None, map(self._by_id.get, map(id, parameters_of(module)))))
            averaged = set(self._schedule.averaged)
            nbytes = sum(param.nbytes for param in params if param in averaged)
            total = sum(param.nbytes for param in averaged)
            facades = places_in(module)  # Dynamo cannot cut a graph between tensor subclasses.
            splits = nbytes > _SPLIT_ABOVE * total and not facades
            splits = splits and self._schedule.queue.session.peers.world > 1
            region = self._known[module] = _Region(
                params,
                _torch.forward_hooks(module, attach.Attached),
                any(param.placement == "parameters" for param in params),
                Pieces(params, total // _PIECES, self._schedule.recorder) if splits else None,
                facades,
            )
        return region


def _watch_wrappers(regions: Regions) -> None:
    """A wrapper of a model is no part of it, and so can only be seen as it is made.

    One hook serves all models. No finalizer removes it: that could run while torch calls the hooks.
    """
    _watching.add(regions)
    if not _hook:
        _hook.append(nn.modules.module.register_module_module_registration_hook(_registered))


def _registered(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    if child is not None and _watching and _torch.is_wrapper(parent):
        for regions in list(_watching):
            regions.wrapped(parent, child)
