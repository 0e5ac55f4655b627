"""The twin of a DTensor parameter, and the facades of that parameter and of its gradient.

Each call is given a real DTensor around the twin's weights, through which autograd reaches the
twin. A gradient that torch computes in parts, as under sequence parallelism, is summed on that way.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import _torch
from ..._torch import no_torch_function
from ...buffers import boxes
from ...errors import InputError
from ...transport import meshes
from ...transport.meshes import DTensor
from ...trees import substitute, tensors_in
from ..grads.calls import as_edit, as_norm
from ..grads.proxy import ALIASES, WatchedGrad, behind, whole_of
from ..params import gates, unsharded
from ..params.parts import Split, unpadded
from ..params.twins import Facade, Twin, twin_of

Tensor = torch.Tensor
# What a facade has to ask its twin, since `param_dtype` and `init` change it.
_OF_THE_TWIN = gates.accessors("dtype device is_cuda is_cpu is_meta itemsize", "element_size")


class DTensorTwin(Twin):
    """Has the local tensor, padded if other ranks' are larger."""

    shown: Any

    def __init__(self, shown: Any, split: Split | None) -> None:
        local, gradient = _torch.local_tensor(shown), shown.grad
        self._shape = local.shape
        self._padded_shape = local.shape if split is None else split.padded_shape
        self._layout = {"shape": shown.shape, "stride": shown.stride()}
        self._watch_grad: Callable[[], None] = lambda: None
        super().__init__(shown, self.padded(local.data), split)
        if gradient is not None:
            self.parameter.grad, shown.grad = self.local(gradient), None
        self._hooks: dict[object, Any] = {}
        _torch.set_local_tensor(shown, None)
        shown.__class__ = ParameterFacade
        self.follow_hooks()

    def real(self, weights: Tensor) -> Tensor:
        local, shown = unpadded(weights, self._shape), self.shown
        return DTensor.from_local(local, shown.device_mesh, shown.placements, **self._layout)

    def local(self, value: Any) -> Tensor:
        """What the twin would have of a DTensor of its shape, or of a whole tensor."""
        if not isinstance(value, DTensor):
            return self.cut(value)
        return self.padded(value.redistribute(placements=self.shown.placements).to_local().detach())

    def padded(self, local: Tensor) -> Tensor:
        if local.shape == self._padded_shape:
            return local.contiguous()
        padded = local.new_zeros(self._padded_shape)
        unpadded(padded, local.shape).copy_(local)
        return padded

    def unpadded(self, tensor: Tensor) -> Tensor:
        return unpadded(tensor, self._shape)

    def combine(self, norms: Tensor, order: float) -> Tensor:
        combined: Tensor = torch.linalg.vector_norm(meshes.stacked(norms, self.shown), order, dim=0)
        return combined

    def whole(self, own: Tensor) -> Tensor:
        if (split := self.split) is None:
            return own
        whole, rows = own.new_empty(split.shape), meshes.stacked(own.detach(), self.shown)
        for box, padded in zip(split.boxes, rows):
            boxes.put(whole, box, unpadded(padded, boxes.shape_of(box)))
        return whole

    def begin(self, watch_grad: Callable[[], None]) -> None:
        self._watch_grad = watch_grad
        with no_torch_function():
            if self.shown.is_meta:  # `init` has filled the twin.
                _torch.swap_contents(self.shown, self._body())
        self.follow_hooks()

    def restore(self) -> None:
        shown, parameter = self.shown, self.parameter
        for hook in self._hooks.values():
            hook.remove()
        super().restore()
        shown.__class__ = DTensor
        _torch.set_local_tensor(shown, self.unpadded(parameter.data))
        if parameter.grad is not None:
            shown.grad = self.real(parameter.grad.detach())

    def set_data(self, value: Tensor) -> None:
        """It leaves the old memory alone, which the program may keep in order to put it back."""
        if value.shape != self.shown.shape:
            raise InputError(
                f"data: expected the DTensor's shape {tuple(self.shown.shape)}, got "
                f"{tuple(value.shape)}"
            )
        self.parameter.data = self.local(value)

    def set_grad(self, value: Any) -> None:
        if isinstance(value, GradFacade) and value.twin is self:  # The end of `p.grad *= 2`.
            self.parameter.grad = value.local
        else:
            self.parameter.grad = None if value is None else self.local(value)
            with no_torch_function():
                self._watch_grad()

    def follow_hooks(self) -> None:
        """The program may have frozen or unfrozen the facade, or have put hooks on it."""
        shown, parameter = self.shown, self.parameter
        with no_torch_function():
            parameter.requires_grad = shown.requires_grad
            if not shown.requires_grad or parameter.is_meta:
                return
            self._hook(shown.register_post_accumulate_grad_hook, DTensorTwin._take_stray)
            if _torch.gradient_hooks(shown) or (self.split and self.split.batches > 1):
                self._hook(parameter.register_hook, DTensorTwin._before_accumulation)
            if len(_torch.accumulation_hooks(shown) or ()) > 1:
                register = parameter.register_post_accumulate_grad_hook
                self._hook(register, DTensorTwin._after_accumulation)

    def _hook(self, register: Callable[..., Any], method: Callable[..., Any]) -> None:
        if method not in self._hooks:
            self._hooks[method] = register(_Hook(weakref.ref(self), method))

    def _take_stray(self, _: Tensor) -> None:
        """A custom autograd function was given the facade itself, which now has a gradient."""
        with no_torch_function():
            gradient, self.shown.grad = self.shown.grad, None
        torch.autograd.backward(self.parameter, self.local(gradient))

    def _before_accumulation(self, gradient: Tensor) -> Tensor:
        if self.split and self.split.batches > 1:
            gradient = gradient / self.split.batches
        for hook in list((_torch.gradient_hooks(self.shown) or {}).values()):
            if (changed := hook(self.real(gradient))) is not None:
                gradient = self.local(changed)
        return gradient

    def _after_accumulation(self, _: Tensor) -> None:
        for hook in list((_torch.accumulation_hooks(self.shown) or {}).values()):
            if not isinstance(hook, _Hook):
                hook(self.shown)

    def _body(self) -> Tensor:
        with torch.no_grad():
            hollow = self.parameter.new_empty(()).expand(self._padded_shape)
            return self.real(hollow).detach().requires_grad_(self.shown.requires_grad)


class _Hook(NamedTuple):
    """The collector cannot follow autograd's hooks, so they must not hold the twin."""

    alive: "weakref.ref[DTensorTwin]"
    method: Callable[..., Any]

    @_torch.never_compiled
    def __call__(self, tensor: Tensor) -> Any:
        return None if (twin := self.alive()) is None else self.method(twin, tensor)


class _DTensorFacade(_torch.Indirect, Facade):
    """These methods of DTensor's are autograd functions, which no `__torch_function__` sees."""

    __slots__ = ()
    __torch_function__: Any

    def to_local(self, **kwargs: Any) -> Any:
        return self.__torch_function__(DTensor.to_local, (), (self,), kwargs)

    def redistribute(self, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(DTensor.redistribute, (), (self, *args), kwargs)

    def fetch(self) -> Tensor:
        with torch.no_grad():
            local: Tensor = self.to_local()
        return local


class ParameterFacade(_DTensorFacade):
    """The class of a DTensor parameter while its twin trains."""

    __slots__ = ()

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        found: Any = (twin_of(each) for each in tensors_in((args, kwargs)) if type(each) is cls)
        twins: list[DTensorTwin] = list(dict.fromkeys(found))
        twin = twins[0]
        if func in gates.PASSIVE:
            with no_torch_function():
                result = func(twin.parameter) if func in _OF_THE_TWIN else func(*args, **kwargs)
            if func in _HOOKING:
                twin.follow_hooks()
            return result
        if func == gates.GET_GRAD:
            return None if (local := twin.parameter.grad) is None else GradFacade.of(twin, local)
        if func == gates.SET_GRAD:
            return twin.set_grad(args[1])
        if func == gates.SET_DATA:
            return twin.set_data(args[1])
        if func is torch.autograd.grad or func is torch.autograd.backward:
            return _differentiate(func, args, kwargs)
        return _call(gates.ON_ALIASES.get(func, func), twins, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            memo[id(self)] = nn.Parameter(copy.deepcopy(self.detach()), self.requires_grad)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)


_HOOKING = gates.accessors("", "requires_grad_ register_hook register_post_accumulate_grad_hook")
_HOOKING |= {Tensor.requires_grad.__set__}  # type: ignore[attr-defined]


def _call(func: Any, twins: list[DTensorTwin], args: Any, kwargs: Any) -> Any:
    params = list(filter(None, (gates.attached(twin.parameter) for twin in twins)))
    aliases, handlers = gates.use(params, func)
    with no_torch_function():
        real = [twin.real(aliases.get(id(twin.parameter), twin.parameter)) for twin in twins]
    by_id = {id(twin.shown): each for twin, each in zip(twins, real)}
    args, kwargs = substitute((args, kwargs), lambda each: by_id.get(id(each), each))
    freed = [param for param in params if id(param.parameter) in aliases]
    for param in freed:
        unsharded.mark_part(by_id[id(param.twin.shown)], param)
    result = func(*args, **kwargs)
    if freed and func is DTensor.to_local:
        unsharded.mark_part(result, freed[0])
    for handler in handlers if aliases else ():
        handler.used(_torch.local_tensor(result) if type(result) is DTensor else result)
    for twin, each in zip(twins, real):
        if not each.is_inference() and _torch.version(each):  # A DTensor counts writes by itself.
            torch.autograd.graph.increment_version(twin.parameter)
    return next((twin.shown for twin, each in zip(twins, real) if each is result), result)


def _differentiate(func: Any, args: Any, kwargs: Any) -> Any:
    """With respect to the twins, since no graph has the facades."""

    def twin(tensor: Any) -> Any:
        return twin_of(tensor) if type(tensor) is ParameterFacade else None

    plain = substitute((args, kwargs), lambda each: twin(each).parameter if twin(each) else each)
    if (gradients := func(*plain[0], **plain[1])) is None:
        return None
    return tuple(
        own.real(gradient) if (own := twin(each)) and gradient is not None else gradient
        for each, gradient in zip(args[1], gradients)
    )


class GradFacade(_DTensorFacade):
    """What a facade shows as its `.grad`. Norms and edits go to the twin's, and so its source."""

    twin: DTensorTwin
    local: Tensor

    @classmethod
    def of(cls, twin: DTensorTwin, local: Tensor) -> "GradFacade":
        made: GradFacade = cls.like(twin.shown, local.dtype)
        made.twin, made.local = twin, local
        return made

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in gates.PASSIVE:
            with no_torch_function():
                return func(*args, **kwargs)
        if func in ALIASES or (func is Tensor.float and args[0].dtype == torch.float32):
            return args[0]
        if func == gates.SET_DATA:
            if args[0] is not args[1]:  # Or it is the end of `p.grad.data *= 2`.
                args[0].copy_(args[1])
            return None
        own = [each for each in tensors_in((args, kwargs)) if type(each) is cls]
        if as_edit(func, args, kwargs) is not None:
            result = func(*substitute(args, _local), **kwargs)
            return result if result is None else args[0]
        if (asked := as_norm(func, args, kwargs)) is None:
            return _call_on_elements(func, own, args, kwargs)
        if all(isinstance(each.local, WatchedGrad) or not each.twin.split for each in own):
            return func(*substitute(args, _local), **substitute(kwargs, _local))
        if func is _torch.foreach_norm:
            norm = functools.partial(torch.linalg.vector_norm, ord=asked.order, dtype=asked.dtype)
            return tuple(map(norm, asked.tensors))
        local = func(*substitute(args, _local), **substitute(kwargs, _local))
        return own[0].twin.combine(local, asked.order)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _local(tensor: Tensor) -> Tensor:
    return behind(tensor) if type(tensor) is GradFacade else tensor


def _call_on_elements(func: Any, facades: list[GradFacade], args: Any, kwargs: Any) -> Any:
    with no_torch_function():
        wholes = [whole_of(each.local, func).detach() for each in facades]
    real = [each.twin.real(whole) for each, whole in zip(facades, wholes)]
    by_id = {id(facade): each for facade, each in zip(facades, real)}
    args, kwargs = substitute((args, kwargs), lambda each: by_id.get(id(each), each))
    result = func(*args, **kwargs)
    for whole, each in zip(wholes, real):
        if not each.is_inference() and _torch.version(each):
            torch.autograd.graph.increment_version(whole)
    return next((facade for facade, each in zip(facades, real) if each is result), result)


for _kind in (ParameterFacade, GradFacade):
    _torch.allow_foreach(_kind)
    _torch.keep_out_of_graphs(_kind)
