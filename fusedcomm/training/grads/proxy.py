"""What the program is given as a `.grad` that is in flight, sharded, or only being watched.

Note [Gradients]
Each of these has a *source*, which gets the first go at a norm or an edit of `calls`. So
torch's own clipping and GradScaler work on gradients that no rank has whole. For any other call the
source gives the whole gradient, waiting for it if it must, or raises.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch

from ... import _torch
from ..._torch import no_torch_function
from ...buffers.edits import Edit
from ...errors import FusedCommError
from ...trees import substitute
from ..params.gates import GET_DATA, PASSIVE, SET_DATA
from ..params.guard import Placeholder
from ..params.param import Param
from ..params.twins import Facade
from .calls import Norm, as_edit, as_norm

Tensor = torch.Tensor


class Locals(Protocol):
    """Adds all ranks' local gradients to the calls on a model's. See Note [Local gradients]."""

    def total_norm(self, asked: Norm) -> dict[int, Tensor]:
        """The norms that it answers for, by position."""

    def find_non_finite(self, gradients: Sequence[Tensor], found: Tensor) -> None:
        """It may raise GradScaler's flag."""

    def agree_on(self, edit: Edit) -> Edit:
        """The edit to make in its place."""


class Source(Protocol):
    """Answers for one kind of gradient. It is called under `no_torch_function`."""

    @property
    def local(self) -> Locals | None:
        """None unless some rank has local parameters in its model."""

    def norms(
        self, gradients: list["WatchedGrad"], order: float, dtype: torch.dtype
    ) -> list[Tensor | None]:
        """None stands for one that is to be taken from the whole gradient."""

    def non_finite(self, gradients: list["WatchedGrad"]) -> Tensor | None:
        """Whether any element is, on any rank. None leaves it to the whole gradients."""

    def edit(self, gradients: list["WatchedGrad"], edit: Edit) -> None:
        """Now, or before anything can tell."""

    def whole(self, gradient: "WatchedGrad", func: Any) -> Tensor:
        """What to give to `func`, which is None for a norm or an edit."""


class WatchedGrad(Tensor):
    """A real tensor whose class is swapped for a while. See Note [Gradients]."""

    source: "weakref.ref[Source]"  # Autograd holds us, and the collector cannot follow that.
    number: int  # Of its parameter.
    origin: Tensor | None  # The tensor that it stands for, if that is not itself.

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Facade) for kind in types):
            return NotImplemented  # It calls again, with the gradients that it stands for.
        kwargs = kwargs or {}
        with no_torch_function():
            if func in PASSIVE:
                return func(*args, **kwargs)
            if func in ALIASES or (func is Tensor.float and args[0].dtype == torch.float32):
                return args[0].alias()
            if func == SET_DATA and _same(*args):  # The end of `p.grad.data *= 2`.
                return None
            if (norm := as_norm(func, args, kwargs)) is not None:
                if (norms := _norms(norm)) is not None:
                    return tuple(norms) if func is _torch.foreach_norm else norms[0]
                args, kwargs = whole_of((args, kwargs), None)
                return func(*args, **kwargs)
            if (found := as_edit(func, args, kwargs)) is not None:
                _edit(*found, args[1] if func is _torch.unscale_ else None)
                return None if func is _torch.unscale_ else args[0]
            args, kwargs = whole_of((args, kwargs), func)
            if func in _COPIES:
                args = args[0].detach(), *args[1:]
            if all(kind is Tensor or issubclass(kind, WatchedGrad) for kind in types):
                return func(*args, **kwargs)
            args, kwargs = substitute((args, kwargs), _plain)
        return func(*args, **kwargs)  # Another subclass is there, and must get its turn.

    def alias(self) -> Tensor:
        """Unlike `.data`, it counts the writes to it."""
        return mark(self.detach(), self.source, self.number, own(self))

    def __repr__(self) -> str:  # type: ignore[override]
        with no_torch_function():
            try:
                return repr(whole_of(self, repr).detach())
            except FusedCommError:
                return f"<sharded gradient of shape {tuple(self.shape)}>"


class GradProxy(WatchedGrad, Placeholder):
    """Stands for a gradient that is in flight or sharded. It has its shape, and no memory."""

    @staticmethod
    def of(
        param: Param, source: "weakref.ref[Source]", origin: Tensor | None = None
    ) -> "GradProxy":
        made: GradProxy = _torch.without_memory(
            GradProxy, param.shape, param.strides, dtype=param.master_dtype, device=param.device
        )
        made.source, made.number, made.origin = source, param.index, origin
        return made

    def stand_for(self, gradient: Tensor | None) -> None:
        self.origin = gradient

    def resolve(self) -> Tensor:
        whole: Tensor = whole_of(self, Tensor.copy_)
        return whole

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For the calls of Note [Unseen reads]."""
        with no_torch_function():
            args, kwargs = whole_of((args, kwargs or {}), func)
            return func(*args, **kwargs)

    def alias(self) -> Tensor:
        return self


for _kind in (WatchedGrad, GradProxy):
    _torch.allow_foreach(_kind)
    _torch.keep_out_of_graphs(_kind)
ALIASES = frozenset((GET_DATA, Tensor.detach, torch.detach))
_COPIES = frozenset((Tensor.__deepcopy__, Tensor.__reduce_ex__))


def mark(
    tensor: Tensor, source: "weakref.ref[Source]", number: int, origin: Tensor | None = None
) -> Tensor:
    tensor.__class__ = WatchedGrad
    vars(tensor).update(source=source, number=number, origin=origin)
    return tensor


def unmark(tensor: Tensor) -> None:
    tensor.__class__ = Tensor
    for key in ("source", "number", "origin"):
        vars(tensor).pop(key, None)


def behind(gradient: Tensor) -> Tensor:
    """The twin's gradient, if this is the facade of one. See Note [Twins]."""
    local: Tensor = vars(gradient)["local"] if isinstance(gradient, Facade) else gradient
    return local


def own(gradient: WatchedGrad) -> Tensor:
    """The tensor that its source knows it by."""
    return gradient if gradient.origin is None else gradient.origin


def _same(first: object, second: object) -> bool:
    return (
        isinstance(first, WatchedGrad)
        and isinstance(second, WatchedGrad)
        and own(first) is own(second)
    )


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach() if isinstance(tensor, WatchedGrad) else tensor


def whole_of(value: Any, func: Any) -> Any:
    """With the elements of each gradient in it, for a call of `func`."""

    def whole(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, WatchedGrad):
            return tensor
        if (source := tensor.source()) is not None:
            return source.whole(tensor, func)
        return own(tensor) if type(tensor) is GradProxy else tensor

    return substitute(value, whole)


def _by_source(tensors: Sequence[Any]) -> dict[tuple[Source | None, torch.dtype], list[int]]:
    positions: dict[tuple[Source | None, torch.dtype], list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        source = tensor.source() if isinstance(tensor, WatchedGrad) else None
        positions[source, tensor.dtype].append(position)
    return positions


def _locals_of(sources: Iterable[tuple[Source | None, torch.dtype]]) -> list[Locals]:
    return list(dict.fromkeys(each.local for each, _ in sources if each and each.local))


def own_norms(asked: Norm) -> list[Tensor]:
    """The norm of each gradient, from its source or its elements."""
    norms = _norms(asked, in_total=False)
    return norms or _torch.foreach_norm(whole_of(asked.tensors, None), asked.order, asked.dtype)  # type: ignore[return-value]


def _norms(asked: Norm, in_total: bool = True) -> list[Tensor] | None:
    """None if no source knows any."""
    tensors: Sequence[Any] = asked.tensors
    norms: dict[int, Tensor] = {}
    by_source = _by_source(tensors)
    for local in _locals_of(by_source) if in_total else ():
        norms |= local.total_norm(asked)
    for (source, dtype), positions in by_source.items():
        if source is not None and positions[0] not in norms:
            gradients = [tensors[at] for at in positions]
            known = source.norms(gradients, asked.order, (asked.dtype or dtype).to_real())
            norms.update((at, norm) for at, norm in zip(positions, known) if norm is not None)
    if not norms:
        return None
    if rest := [at for at in range(len(tensors)) if at not in norms]:
        whole = whole_of([tensors[at] for at in rest], None)
        norms.update(zip(rest, _torch.foreach_norm(whole, asked.order, asked.dtype)))
    return [norms[at] for at in range(len(tensors))]


def _edit(tensors: Sequence[Any], edit: Edit, found: Tensor | None) -> None:
    """`found` is GradScaler's flag, which must come out the same on every rank."""
    by_source = _by_source(tensors)
    for local in _locals_of(by_source):
        if found is not None:
            local.find_non_finite(tensors, found)
        edit = local.agree_on(edit)
    for (source, _), positions in by_source.items():
        gradients = [tensors[at] for at in positions]
        if found is not None:
            if source is None or (flag := source.non_finite(gradients)) is None:
                _torch.unscale_(whole_of(gradients, None), found, torch.ones_like(found))
            else:
                found.masked_fill_(flag, 1.0)
        if source is None:
            edit.apply(whole_of(gradients, None))
        else:
            source.edit(gradients, edit)
