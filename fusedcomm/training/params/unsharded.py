"""Sharded weights while they are unsharded: their memory, and what autograd keeps of them.

Note [Aliases]
A parameter placed as "parameters" stays gated, with its shape but no memory. Each call that uses it
is given an alias, which has the all-gathered values and passes its gradient on to the parameter.
Freeing is only dropping our reference, so a view that the program keeps stays valid. What autograd
saves of an alias is replaced by a token, and all-gathered again when backward asks for it.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import _torch
from ..._torch import no_torch_function
from ...transport import streams
from ...transport.meshes import DTensor
from .param import ALL_GATHERING, SHARDED, Param, param_of
from .twins import Facade

_PART = "fusedcomm part"  # In the metadata of a node of autograd.


@dataclass(slots=True)
class _Memory:
    tensor: torch.Tensor
    address: int
    owner: object  # The stream that allocated it,
    users: set[object] = field(default_factory=set)  # and those that have used it.


class UnshardedWeights:
    """Allocates and frees the targets of all-gathers, and counts their bytes."""

    def __init__(self, device: torch.device) -> None:
        self.has_streams = streams.runtime(device) is not None
        self.nbytes = 0
        self.peak_bytes = 0
        self.alive: dict[Param, _Memory] = {}
        self.spares: dict[Param, None] = {}  # Oldest first. See Note [Lifetimes].
        self.spare_bytes = 0
        self._by_address: dict[int, Param] = {}  # But for spares, which no token may stand for.
        self._pinned: list[torch.Tensor] = []

    def allocate(self, param: Param) -> None:
        owner = streams.current(param.device) if self.has_streams else None
        tensor = empty(param)
        self.alive[param] = memory = _Memory(tensor, tensor.data_ptr(), owner)
        param.become(ALL_GATHERING)
        self._by_address[memory.address] = param
        self.nbytes += param.nbytes
        self.peak_bytes = max(self.peak_bytes, self.nbytes)

    def get(self, param: Param) -> torch.Tensor | None:
        memory = self.alive.get(param)
        return None if memory is None else memory.tensor

    def use(self, param: Param, stream: object) -> torch.Tensor:
        """Its weights, for the current stream, which has waited for them."""
        memory = self.alive[param]
        if stream is not None and stream != memory.owner and stream not in memory.users:
            streams.lend(memory.tensor)  # A view of it may outlast `free`.
        memory.users.add(stream)
        return memory.tensor

    def pin(self, tensors: list[torch.Tensor]) -> None:
        """Keep them until `unpin`, for a kernel that has been given only their addresses."""
        self._pinned += tensors

    def unpin(self) -> None:
        self._pinned = []

    def retire(self, param: Param) -> None:
        """Make it a spare."""
        if param in self.alive and param not in self.spares:
            del self._by_address[self.alive[param].address]
            self.spares[param] = None
            self.spare_bytes += param.nbytes

    def revive(self, param: Param) -> None:
        """If it is a spare, it is in use again."""
        if param in self.spares:
            self._by_address[self.alive[param].address] = param
            del self.spares[param]
            self.spare_bytes -= param.nbytes

    def behind(self, result: object) -> Param | None:
        """The parameter whose weights this result of a call, or the first of several, views."""
        tensor = result[0] if isinstance(result, (tuple, list)) and result else result
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
            return None
        if tensor.is_nested or _torch.in_transform():
            return None
        return self._by_address.get(tensor.untyped_storage().data_ptr())

    def free(self, param: Param) -> None:
        """The stream that allocated it may reuse the memory at once, so that one waits first."""
        if param not in self.alive:
            return
        memory = self.alive.pop(param)
        if (owner := memory.owner) is not None and memory.users != {owner}:
            events = [streams.record(param.device, stream) for stream in memory.users - {owner}]
            with streams.on(param.device, owner):
                streams.wait(param.device, events)
                if param.arrival is not None and not memory.users:
                    param.arrival.wait()
        if param in self.spares:
            del self.spares[param]
            self.spare_bytes -= param.nbytes
        else:
            del self._by_address[memory.address]
        self.nbytes -= param.nbytes
        param.expect(SHARDED, None)

    def saved_tensor_hooks(
        self, use: Callable[[Param], torch.Tensor], own: set[Param]
    ) -> torch.autograd.graph.saved_tensors_hooks:
        """Hooks that save tokens for `own`, which `use` all-gathers. See Note [Aliases]."""
        by_address, dtypes = self._by_address, {param.dtype for param in own}
        only_dtype = dtypes if len(dtypes) == 1 else set()

        @_torch.never_compiled
        def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
            if type(tensor) is DTensor:
                local = _torch.local_tensor(tensor)
                if (param := _cast_from(tensor, own)) is not None:
                    return _Distributed(_token(use, param, local), _torch.spec(tensor))
                if type(token := pack(local)) is _Token:
                    return _Distributed(token, _torch.spec(tensor))
                return _Kept(tensor.detach(), _torch.version(tensor))
            if isinstance(tensor, Facade):
                return lambda: tensor
            if type(tensor) is not torch.Tensor:
                # A custom Function saves the parameter itself, and so does any inside fc.gathered.
                gated = param_of(tensor)
                param = gated or next((p for p in own if p.parameter is tensor), None)
                if param is not None and param in own:
                    return _Token(use, param, None, tensor.dtype)
                if gated is not None:
                    return lambda: tensor
            elif tensor.layout is torch.strided and not tensor.is_nested:
                param = by_address.get(tensor.untyped_storage().data_ptr())
                if param is None and tensor.dtype in only_dtype:  # No cast would lead to this.
                    return _Kept(tensor.detach(), _torch.version(tensor))
                if param is None or tensor.dtype != param.dtype:
                    param = _cast_from(tensor, own)
                if param is not None and not tensor.is_conj():
                    return _token(use, param, tensor)
            return _Kept(tensor.detach(), _torch.version(tensor))

        return _torch.internal_saved_tensor_hooks(pack, _unpack)


@_torch.never_compiled
def _unpack(saved: Callable[[], torch.Tensor]) -> torch.Tensor:
    return saved()


def mark_part(tensor: torch.Tensor, param: Param) -> None:
    """This is a DTensor around a twin's alias, or the local tensor of one."""
    node: Any = tensor.grad_fn
    if node is not None:
        node.metadata[_PART] = id(param)  # The collector cannot follow a graph.


def _token(use: Callable[[Param], torch.Tensor], param: Param, view: torch.Tensor) -> "_Token":
    return _Token(use, param, (view.shape, view.stride(), view.storage_offset()), view.dtype)


def _cast_from(tensor: torch.Tensor, own: set[Param]) -> Param | None:
    """The parameter, if this is autocast's copy of its alias, or a view of that."""
    base = _torch.base(tensor)
    base = tensor if base is None else base
    node: Any = base.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or _torch.version(base):
        return None
    view = node.next_functions[0][0]
    if view is not None and (part := view.metadata.get(_PART)) is not None:
        param = next((each for each in own if id(each) == part), None)
        local = _torch.local_tensor(base) if type(base) is DTensor else base
        dense = param and local.is_contiguous() and local.device == param.device
        return param if dense and base.dtype == tensor.dtype and not tensor.is_conj() else None
    if view is None or view.name() != "ViewBackward0" or type(base) is DTensor:
        return None
    param = param_of(getattr(view.next_functions[0][0], "variable", None))
    if param is None or param not in own:
        return None
    same = base.shape, base.stride(), base.device, base.dtype
    return param if same == (param.shape, param.strides, param.device, tensor.dtype) else None


@dataclass(slots=True)
class _Token:
    use: Callable[[Param], torch.Tensor]
    param: Param
    view: tuple[Any, ...] | None
    dtype: torch.dtype

    def __call__(self) -> torch.Tensor:
        with _torch.outside_modes():
            weights = self.use(self.param)
            weights = weights if self.dtype == weights.dtype else weights.to(self.dtype)
            return weights.detach() if self.view is None else weights.as_strided(*self.view)


@dataclass(slots=True)
class _Distributed:
    """A DTensor whose local tensor is a token."""

    local: _Token
    spec: object

    def __call__(self) -> torch.Tensor:
        return _torch.around(self.local(), self.spec)


@dataclass(slots=True)
class _Kept:
    """Any other saved tensor. With hooks in place, autograd leaves this check to them."""

    tensor: torch.Tensor
    version: int

    def __call__(self) -> torch.Tensor:
        if _torch.version(self.tensor) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(self.tensor.shape)}"
            )
        return self.tensor


def empty(param: Param, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Memory for it, unsharded."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return empty(param, dtype)
    dtype = dtype or param.dtype
    return torch.empty_strided(param.shape, param.strides, dtype=dtype, device=param.device)


def like(param: Param) -> torch.Tensor:
    """A tensor on the meta device with its shape and strides."""
    return torch.empty_strided(param.shape, param.strides, dtype=param.dtype, device="meta")


def alias_of(parameter: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """See Note [Aliases]. It shares the parameter's version counter, so a write to it shows."""
    recorded = parameter.requires_grad and torch.is_grad_enabled()
    alias = parameter.view_as(parameter) if recorded else parameter.detach()
    alias.data = weights
    return alias


@contextlib.contextmanager
def lent(params: list[Param], tensors: list[torch.Tensor]) -> Iterator[None]:
    """Within it, the parameters themselves have the gathered values: a graph takes no aliases.

    They are hollow again by the time of backward, so what autograd saves of one is an alias.
    """
    ids = {id(param.parameter) for param in params}
    pack, unpack = _torch.saved_tensor_hooks() or (_keep, _unpack)

    @_torch.never_compiled
    def pack_alias(tensor: torch.Tensor) -> Any:
        return pack(tensor.detach() if id(tensor) in ids else tensor)

    try:
        with no_torch_function():
            for param in reversed(params):  # From now on only the parameter holds its weights.
                param.parameter.data = tensors.pop()
        with _torch.internal_saved_tensor_hooks(pack_alias, unpack):
            yield
    finally:
        with no_torch_function():
            for param in params:
                param.parameter.data = param.hollow()


def _keep(tensor: torch.Tensor) -> _Kept:
    return _Kept(tensor.detach(), _torch.version(tensor))


def set_data(parameter: torch.nn.Parameter, data: torch.Tensor) -> None:
    if parameter.is_meta:  # `.data` cannot change a tensor's type of device.
        _torch.swap_contents(parameter, torch.nn.Parameter(data, parameter.requires_grad))
    else:
        parameter.data = data


def empty_out(param: Param) -> None:
    """Free the weights of a parameter that has a shard. Call it under `no_torch_function`."""
    set_data(param.parameter, param.hollow())
    param.become(SHARDED)
