"""One object per parameter holds all that training knows of it. See docs/internals.md."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import nn

from ... import _torch
from ...buffers import checks
from ...buffers.layout import Order
from ...errors import InputError
from ...kernels.table import FLOATS
from ...planning.placement import resolve
from ...transport import streams
from .gates import KEY, Gated

if TYPE_CHECKING:
    from ..optim.partial_step import Step


_UNREADABLE = (
    "was read by a call that cannot wait for it, such as torch.tensor, torch.as_tensor, scripted "
    "code or a torch.func transform. Give that `parameter.view_as(parameter)`, or call it after "
    'fc.synchronize(model), or with shard="parameters" inside fc.gathered(module).'
)


class State(Enum):
    """Where a parameter's weights are. In all states but the first two, it is gated."""

    READY = auto()  # Whole and current.
    SUMMONED = auto()  # Sharded, but whole inside fc.gathered.
    REDUCING = auto()  # Its average is in flight, and a step or a zeroing may wait behind that.
    ARRIVING = auto()  # Being written, by a gather or by a step on another stream.
    SHARDED = auto()  # Only in shards.
    ALL_GATHERING = auto()  # `whole` has memory, and some of its gathers have yet to be launched.
    UNSHARDED = auto()  # All gathers into `whole` have been launched.


READY, SUMMONED, REDUCING, ARRIVING, SHARDED, ALL_GATHERING, UNSHARDED = State


class Arrival(NamedTuple):
    """Work that writes some parameters."""

    wait: Callable[[], None]  # Until the current stream is behind it.
    home: object  # The program's stream. Another one that has waited vouches only for itself.
    params: Sequence["Param"]


class AccessHandler(Protocol):
    """What stands behind the gate."""

    lock: threading.RLock  # For states, which any thread's read may advance.

    def use(self, params: list["Param"], func: Any) -> dict[int, torch.Tensor]:
        """`func` is about to be called on these. Returns, by id, what to pass in place of some."""

    def used(self, result: object) -> None:
        """The call that was given stand-ins has returned this."""

    def settle(self, params: Sequence["Param"]) -> None:
        """Take these out of REDUCING."""

    def get_grad(self, param: "Param") -> torch.Tensor | None: ...

    def set_grad(self, param: "Param", value: torch.Tensor | None) -> None: ...


@dataclass(eq=False, slots=True)
class Param:
    """A tied parameter has a single one, under its first name."""

    name: str
    parameter: nn.Parameter
    index: int
    module: int  # Which module holds it.
    shape: torch.Size
    numel: int
    nbytes: int
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]  # Of the whole.
    placement: str  # "none", "optimizer", "parameters" or "local".
    trainable: bool  # Whether its gradient is averaged, or would be. Never goes back to False.
    gateable: bool  # Whether its class may be swapped, which is not so for a subclass.
    master_dtype: torch.dtype  # Of its shard. Under `param_dtype`, `dtype` is narrower.
    keeper: AccessHandler = field(init=False)
    renormed: bool = False  # Whether forward rewrites the rows that each rank looks up.
    order: Order | None = None  # In which all ranks count its elements in an all-reduce.

    state: State = READY
    gated: bool = False
    arrival: Arrival | None = None
    watched: bool = False  # Gated in a first pass, until a use of it is seen.
    unseen: bool = False  # The program reads it past the gate, so it is never left pending.
    hidden: torch.Tensor | None = None  # Its memory, while that has stale weights.
    decoy: torch.Tensor | None = None

    shard: nn.Parameter | None = None
    owed: torch.Tensor | None = None  # See Note [Owed].
    scattered: bool = False  # Its gradient lies in shards.
    whole: torch.Tensor | None = None  # While FILLING or FETCHED,
    users: set[object] = field(default_factory=set)  # and the streams that have used that.

    fired: int = 0  # How often this backward has added to its gradient,
    firings: int = 0  # and the most that any observed one did.
    stream: object = None  # Where it last did.
    counted_in: int = -1  # The one reduction that its first gradient counts towards, if so simple.

    # While REDUCING: the number of its last all-reduce, and what has been asked for since.
    last: int = 0
    step: "Step | None" = None
    group: int = 0
    set_to_none: bool | None = None

    @property
    def narrowed(self) -> bool:
        """See Note [Masters]."""
        return self.dtype != self.master_dtype

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def become(self, state: State) -> None:
        """The only place where the gate opens or closes."""
        self.state = state
        gated = (state is not READY and state is not SUMMONED) or self.scattered or self.watched
        if gated == self.gated or not self.gateable:
            return
        self.gated, parameter = gated, self.parameter
        if gated:
            parameter.__dict__[KEY] = self
            parameter.__class__ = Gated
        else:
            parameter.__class__ = nn.Parameter
            parameter.__dict__.pop(KEY, None)

    def hollow(self) -> torch.Tensor:
        """Its shape with no memory. A read that passes the gate by raises."""
        if self.decoy is None:
            with torch.inference_mode(False):
                element = torch.empty((), dtype=self.dtype, device=self.device)
                self.decoy = element.expand(self.shape)
            _torch.forbid_reads(element, f"fusedcomm: {self.name!r} {_UNREADABLE}")
        return self.decoy

    def hide(self) -> torch.Tensor:
        """Until `show`, only what this returns reaches its memory. Call both unguarded."""
        self.hidden = hidden = self.parameter.detach()
        self.parameter.data = self.hollow() if self.decoy is None else self.decoy
        return hidden

    def show(self) -> None:
        if self.hidden is not None:
            self.parameter.data, self.hidden = self.hidden, None

    def ready(self) -> None:
        """Return once the current stream may use its weights. It never launches a collective."""
        with self.keeper.lock:
            if self.state is REDUCING:
                self.keeper.settle([self])
            if (arrival := self.arrival) is None:
                return
            arrival.wait()
            if self.state is not ARRIVING:
                return
            at_home = streams.current(self.device) == arrival.home
            with _torch.no_torch_function():
                # With streams, the first use of each may yet come on another.
                for param in arrival.params if arrival.home is None else [self]:
                    if param.arrival is arrival:
                        param.show()
                        if at_home:
                            param.arrival = None
                            param.become(READY)


def collect(
    model: nn.Module, shard: Mapping[str, str], meta_allowed: bool
) -> tuple[list[Param], Callable[[str], bool]]:
    """The parameters that have elements, in registration order, and a test of a name for "local".

    Local ones come last: ranks may have different ones, and know the others by their index.
    `meta_allowed` takes a model on the meta device even if `shard` leaves all its weights whole.
    """
    names: dict[object, list[str]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if shard.get(prefix) == "local":  # On this rank it may be empty.
            names[prefix] = [prefix]
        for own in (_torch.own_parameters(module), _torch.own_buffers(module)):
            for key, tensor in own.items():
                name = f"{prefix}.{key}" if prefix else key
                names.setdefault(name if tensor is None else id(tensor), []).append(name)
    placements = dict(zip(names, resolve(shard, list(names.values()))))
    ignored = set(_torch.ignored_by_ddp(model))
    placements |= {key: "local" for key, own in names.items() if not ignored.isdisjoint(own)}
    known = {name: placements[key] for key, own in names.items() for name in own}
    rules = {"": "none", **shard, **dict.fromkeys(ignored, "local"), **known}

    @functools.cache
    def is_local(name: str) -> bool:
        """Also for what the model gets later."""
        return rules[name] == "local" if name in rules else is_local(name.rpartition(".")[0])

    meta_allowed = meta_allowed or "parameters" in placements.values()

    params: dict[int, Param] = {}
    for number, (prefix, module) in enumerate(model.named_modules()):
        for name, each in module.named_parameters(prefix, recurse=False):
            placement = placements[id(each)]
            if problem := flaw(each, module, placement, meta_allowed):
                raise InputError(f"parameter {name!r}: {problem}")
            if each.numel() and id(each) not in params:
                strides = torch.empty_like(each, device="meta").stride()
                params[id(each)] = Param(
                    name, each, len(params), number, each.shape, each.numel(), each.nbytes,
                    each.dtype, each.device, strides, placement, each.requires_grad,
                    gateable=type(each) is nn.Parameter, master_dtype=each.dtype,
                )  # fmt: skip
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and id(each) in params:
                params[id(each)].renormed |= module.max_norm is not None
    found = sorted(params.values(), key=lambda param: param.placement == "local")
    for index, param in enumerate(found):
        param.index = index
    if not any(param.trainable for param in found):
        raise InputError("expected a model with a parameter that requires a gradient, got none")
    placed = [param for param in found if param.device.type != "meta"]
    for param in placed:
        if param.device != placed[0].device:
            raise InputError(
                f"parameter {param.name!r}: expected device {placed[0].device}, like "
                f"{placed[0].name!r}, got {param.device}"
            )
    return found, is_local


def flaw(
    parameter: nn.Parameter, module: nn.Module | None, placement: str, meta_allowed: bool = False
) -> str | None:
    """Why it cannot be placed so; None if it can."""
    if nn.parameter.is_lazy(parameter):
        return "expected a shape; run a lazy module once before fc.parallelize"
    if parameter.is_meta and not meta_allowed:
        return (
            'expected data; only shard="parameters" or init=folder takes a model on the meta device'
        )
    if placement == "local":
        return None
    if not parameter.is_meta and (problem := checks.flaw(parameter, written=True)):
        return problem
    sharded = placement == "parameters" or (placement == "optimizer" and parameter.requires_grad)
    if sharded and type(parameter) not in (nn.Parameter, Gated):
        return f"expected an nn.Parameter to shard, got a {type(parameter).__name__}"
    if not parameter.requires_grad:
        return None
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
        return "sparse gradients are not supported; build its module with sparse=False"
    if parameter.dtype not in FLOATS and not parameter.is_complex():
        return f"expected a float of 16 bits or more to train, got {parameter.dtype}"
    if getattr(parameter, "grad_dtype", parameter.dtype) != parameter.dtype:
        return f"expected a grad_dtype of {parameter.dtype}, got {parameter.grad_dtype}"
    return None


def tensors_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    """In the order that numbers them in a state dict."""
    return chain.from_iterable([group["params"] for group in optimizer.param_groups])


def numbers_of(group: dict[str, Any], on_device: bool = False) -> dict[str, Any]:
    """An optimizer's hyperparameters. Those on a GPU only if asked: reading them would wait."""
    numbers: dict[str, Any] = {}
    for key, value in group.items():
        if key == "params":
            continue
        if isinstance(value, torch.Tensor):
            if value.numel() == 1 and (on_device or value.is_cpu):
                numbers[key] = value.item()
        elif isinstance(value, (int, float)):
            numbers[key] = float(value) if isinstance(value, float) else value
        elif isinstance(value, (tuple, list)) and all(isinstance(v, (int, float)) for v in value):
            numbers[key] = list(value)
    return numbers
