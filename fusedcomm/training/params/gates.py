"""Sees every use of a parameter that is not ready to be used.

Forward hooks would miss reads: nn.MultiheadAttention never calls its `out_proj`, and users read
weights anywhere. So such a parameter's class is swapped for `Gated` until it is ready.

Note [Unseen reads]
`torch.as_tensor(p, dtype=)`, `x.new_tensor(p)`, `vmap` and scripted code pass the gate by. In the
first passes, every parameter is gated and `Watch` looks at the operators below. A parameter that
reaches one before the gate has seen it is marked `unseen`. So is one that gets a gradient with no
use seen at all, as from a C++ extension that takes its address.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ... import _torch
from ..._torch import no_torch_function
from ...trees import substitute, tensors_in

KEY = "_fusedcomm_param"
"""While a parameter is gated, its attribute of this name is its `Param`."""

GET_GRAD, SET_GRAD = torch.Tensor.grad.__get__, torch.Tensor.grad.__set__  # type: ignore[union-attr]
GET_DATA, SET_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__  # type: ignore[attr-defined]

# Unlike `.data`, these let us see that an alias was written.
ON_ALIASES = {GET_DATA: torch.Tensor.detach, SET_DATA: torch.Tensor.copy_}


def accessors(properties: str, methods: str) -> frozenset[Any]:
    """Tensor's properties and methods of those names, as `__torch_function__` is given them."""
    descriptors = [getattr(torch.Tensor, name) for name in properties.split()]
    return frozenset(
        [each.__get__ for each in descriptors]
        + [each.__set__ for each in descriptors]
        + [getattr(torch.Tensor, name) for name in methods.split()]
    )


PASSIVE = accessors(
    "shape dtype device layout ndim itemsize nbytes requires_grad is_leaf grad_fn retains_grad "
    "is_cuda is_cpu is_meta is_sparse is_quantized is_nested is_mkldnn "
    + _torch.PASSIVE_PROPERTIES,
    "size dim ndimension numel nelement element_size is_floating_point is_complex get_device "
    "requires_grad_ register_hook register_post_accumulate_grad_hook __len__ __hash__",
) | {torch.numel, torch.is_floating_point, torch.is_complex}
"""What says nothing about a tensor's values."""


class Gated(nn.Parameter):
    """The class of a parameter whose uses go to its `AccessHandler` first."""

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in PASSIVE:
            with no_torch_function():
                return func(*args, **kwargs)
        # Most calls have only tensors and numbers, all by position.
        flat = not kwargs and _SIMPLE.issuperset(map(type, args))
        # Another thread may open a gate at any moment, so each is read just once.
        found = map(attached, args if flat else tensors_in((args, kwargs)))
        params = list(dict.fromkeys(filter(None, found)))
        if params and func == GET_GRAD:
            return params[0].handler.get_grad(params[0])
        if params and func == SET_GRAD:
            return params[0].handler.set_grad(params[0], args[1])
        if params and func == SET_DATA and params[0].handler.is_alias(params[0], args[1]):
            return None  # As when a module is cast to the dtype that it has.
        aliases, handlers = use(params, func)
        if not aliases:
            return _call_plainly(func, types, args, kwargs)
        if flat:
            args = [aliases.get(id(each), each) for each in args]
        else:
            args, kwargs = substitute((args, kwargs), lambda each: aliases.get(id(each), each))
        func = ON_ALIASES.get(func, func)
        if len(aliases) == len(params):
            result = func(*args, **kwargs)
        else:
            result = _call_plainly(func, types, args, kwargs)
        for handler in handlers:
            handler.used(result)
        return result

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """A parametrization sets a parameter to itself, which would count as a write."""
        if len(args) == 1 and args[0] is self:
            return self
        return super().set_(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        if id(self) not in memo:
            memo[id(self)] = nn.Parameter(self.data.clone(), self.requires_grad)
        copy: nn.Parameter = memo[id(self)]
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = nn.Parameter(self.data, self.requires_grad)
        vars(plain).update({key: value for key, value in vars(self).items() if key != KEY})
        return plain.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.data, self.requires_grad))


_SIMPLE = frozenset((Gated, torch.Tensor, nn.Parameter, int, float, bool, type(None)))
# A deferred step keeps the gate closed to other threads while it runs.
_torch.allow_foreach(Gated)
# Looking is a use, which would gather sharded weights on just the ranks that compile.
_torch.keep_out_of_graphs(Gated)


class Watch(_torch.DispatchMode):
    """Reports gated parameters that reach an operator. See Note [Unseen reads]."""

    supports_higher_order_operators = True

    def __init__(self, on_unseen: Callable[[Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_unseen = on_unseen

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        gated = list(filter(None, map(attached, tensors_in((args, kwargs)))))
        for param in gated:
            self._on_unseen(param)
        if not gated:
            return func(*args, **kwargs)
        with no_torch_function():
            return func(*args, **kwargs)


@contextlib.contextmanager
def opened(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Make them plain for one call of a compiled graph. Their weights must be there."""
    try:
        for parameter in parameters:
            parameter.__class__ = nn.Parameter
        yield
    finally:
        for parameter in parameters:
            if KEY in parameter.__dict__:
                parameter.__class__ = Gated


def use(params: list[Any], func: Any) -> tuple[dict[int, torch.Tensor], list[Any]]:
    """Tell their handlers. Returns the aliases by id, and the handlers: there may be two models."""
    aliases: dict[int, torch.Tensor] = {}
    handlers = list(dict.fromkeys([param.handler for param in params]))
    for handler in handlers:
        aliases |= handler.use([param for param in params if param.handler is handler], func)
    return aliases, handlers


def attached(tensor: object) -> Any:
    """What a gated parameter has under `KEY`, and None for anything else."""
    return tensor.__dict__.get(KEY) if type(tensor) is Gated else None


def _call_plainly(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Run a call whose parameters are ready, though some may still be gated."""
    with no_torch_function():
        if all(kind in (Gated, torch.Tensor, nn.Parameter) for kind in types):
            return func(*args, **kwargs)
        # Another tensor subclass is there, and must get its turn.
        args, kwargs = substitute(
            (args, kwargs), lambda each: each.view_as(each) if type(each) is Gated else each
        )
    return func(*args, **kwargs)
