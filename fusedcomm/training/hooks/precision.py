"""`param_dtype`: sharded weights travel and compute in a narrow float, and their shards stay wide.

Note [Masters]
Only a parameter's shard, with its gradient and optimizer state, has `Param.master_dtype`. The pack
of a gather rounds it, and the unpack of a reduction widens the gradient, so neither cast is a pass
of its own. To autograd and to the model, the parameter simply has the narrow `Param.dtype`, but for
the time that fc.gathered holds it.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from ..._torch import no_torch_function
from ...kernels.table import FLOATS
from ..attach import Attached
from ..params import unsharded
from ..params.param import SUMMONED, Param
from ..params.twins import parameters_of


def narrow(params: list[Param], dtype: torch.dtype) -> None:
    for param in params:
        if param.placement == "parameters" and _computes(param):
            param.compute_in(dtype)


@contextlib.contextmanager
def as_masters(params: list[Param]) -> Iterator[None]:
    """Within it, these freed parameters show the dtype of their shards."""

    def show(param: Param, dtype: torch.dtype) -> None:
        param.compute_in(dtype)
        with no_torch_function():
            unsharded.empty_out(param)

    narrowed = {param: param.dtype for param in params if param.narrowed}
    for param in narrowed:
        show(param, param.master_dtype)
    try:
        yield
    finally:
        for param, dtype in narrowed.items():
            show(param, dtype)


class Cast:
    """A module's pre-hook. It stays on under torch.compile, and becomes part of the graph."""

    def __init__(self, narrow: torch.dtype) -> None:
        self.narrow = narrow
        self.dtype: torch.dtype | None = None

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return None if self.dtype is None else (self._cast(args), self._cast(kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return Attached, (None, None)

    def _cast(self, value: Any) -> Any:
        """A container is copied only if something in it changes: the module may be filling it."""
        if isinstance(value, torch.Tensor):
            # A module that is not narrow widens only what has come from one that is.
            due = value.is_floating_point() and self.narrow in (self.dtype, value.dtype)
            return value.to(self.dtype) if due and value.dtype != self.dtype else value
        if isinstance(value, (tuple, list)):
            items = [self._cast(item) for item in value]
            if all(new is old for new, old in zip(items, value)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, dict):
            entries = {key: self._cast(item) for key, item in value.items()}
            if all(entries[key] is old for key, old in value.items()):
                return value
            if type(value) is dict:
                return entries
            value = copy.copy(value)
            for key, item in entries.items():
                value[key] = item
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
            if (changed := self._cast(fields)) is not fields:
                value = copy.copy(value)
                for name, item in changed.items():
                    object.__setattr__(value, name, item)
        return value


class Casts:
    """Each module's floating inputs take the dtype in which its weights compute."""

    def __init__(self, model: nn.Module, params: list[Param], dtype: torch.dtype | None) -> None:
        """With no `dtype`, it does nothing."""
        self._casts: list[tuple[Cast, set[Param], set[Param]]] = []
        self._handles = []
        self._root: Cast | None = None
        floats = {id(param.parameter): param for param in params if _computes(param)}
        for module in model.modules() if dtype is not None else ():
            inside, own = (
                set(filter(None, map(floats.get, map(id, parameters_of(module, recurse)))))
                for recurse in (True, False)
            )
            if inside and dtype is not None:
                self._casts.append((cast := Cast(dtype), inside, own))
                self._root = cast if module is model else self._root
                register = nn.Module.register_forward_pre_hook  # A scripted module's own refuses.
                self._handles.append(register(module, cast, prepend=True, with_kwargs=True))
        self.follow(params)

    def follow(self, changed: Collection[Param]) -> None:
        """These have entered or left fc.gathered."""
        for cast, inside, own in self._casts:
            if not inside.isdisjoint(changed):
                cast.dtype = _common_dtype(inside) or _common_dtype(own)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Within it, the inputs of the model itself are not cast."""
        root = self._root or Cast(torch.float32)
        before, root.dtype = root.dtype, None
        try:
            yield
        finally:
            root.dtype = before

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


def _computes(param: Param) -> bool:
    """Whether its elements are floats that the model computes with as they are."""
    return param.dtype in FLOATS and (param.twin is None or param.twin.narrows)


def _common_dtype(params: set[Param]) -> torch.dtype | None:
    dtypes = {param.master_dtype if param.state is SUMMONED else param.dtype for param in params}
    return dtypes.pop() if len(dtypes) == 1 else None
