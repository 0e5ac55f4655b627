"""A parameter's description, and the state of its weights on this rank.

A field that changes is written by `Param`'s own methods, or by the one module that its comment
names.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from ... import _torch
from ...buffers.layout import Order
from ...transport import streams
from ...transport.collective import Subgroup
from . import gates
from .entries import Entries
from .parts import Split
from .twins import Twin, twin_of

_UNREADABLE = (
    "was read by a call that cannot wait for it, such as torch.tensor, torch.as_tensor, scripted "
    "code or a torch.func transform. Give that `parameter.view_as(parameter)`, or call it after "
    'fc.synchronize(model), or with shard="parameters" inside fc.gathered(module).'
)


class State(Enum):
    """Where a parameter's weights are. In all states but the first two, it is gated."""

    READY = auto()  # Unsharded and current.
    SUMMONED = auto()  # Sharded, but unsharded for a block of fc.gathered.
    REDUCING = auto()  # Its average is in flight, and a step or a zeroing may wait behind that.
    ARRIVING = auto()  # Being written, by an all-gather or by a step on another stream.
    SHARDED = auto()  # Only in shards.
    ALL_GATHERING = auto()  # It has memory, and some of its all-gathers have yet to be launched.
    UNSHARDED = auto()  # All its all-gathers have been launched.


READY, SUMMONED, REDUCING, ARRIVING, SHARDED, ALL_GATHERING, UNSHARDED = State


class Arrival(NamedTuple):
    """Work that writes the weights of some parameters."""

    wait: Callable[[], None]  # Until the current stream is behind it.
    home: object  # The program's stream. Another one that has waited vouches only for itself.
    params: Sequence["Param"]


class AccessHandler(Protocol):
    """Serves the program's uses of gated parameters."""

    lock: threading.RLock  # For states, which any thread's read may advance.

    def use(self, params: list["Param"], func: Any) -> dict[int, torch.Tensor]:
        """`func` is about to be called on these. Returns, by id, what to pass in place of some."""

    def used(self, result: object) -> None:
        """The call that was given such replacements has returned this."""

    def is_alias(self, param: "Param", value: object) -> bool:
        """Whether this is what a call has been given in place of that sharded parameter."""

    def flush(self, param: "Param") -> None:
        """Apply what is deferred for a parameter that is REDUCING."""

    def get_grad(self, param: "Param") -> torch.Tensor | None: ...

    def set_grad(self, param: "Param", value: torch.Tensor | None) -> None: ...


@dataclass(eq=False, slots=True)
class Param:
    """One parameter of the model. A tied one has a single `Param`, under its first name."""

    name: str
    parameter: nn.Parameter
    index: int  # In the model's list of these. Set by `collect`.
    module: int  # The number of the module that holds it.
    shape: torch.Size
    numel: int
    dtype: torch.dtype
    device: torch.device  # `api` replaces the meta device.
    strides: tuple[int, ...]  # When unsharded.
    placement: str  # "none", "optimizer", "parameters" or "local".
    trainable: bool  # Whether its gradient is averaged. `placing` sets it when it is unfrozen.
    gateable: bool  # Whether its class may be swapped, which is not so for a subclass.
    master_dtype: torch.dtype  # Of its shard. Under `param_dtype`, `dtype` is narrower.
    table: nn.Embedding | nn.EmbeddingBag | None = None  # One that holds it. Set by `collect`.
    order: Order | None = None  # In which rank 0 stores its elements. Set by `state`.
    shard: nn.Parameter | None = None  # Set by `shards`.
    unseen: bool = False  # Read past the gate, so never deferred. Set by `hooks.unseen`.

    handler: AccessHandler = field(init=False)
    state: State = READY
    arrival: Arrival | None = None
    watched: bool = False  # Gated in an observed pass, until a use of it is seen.
    grad_sharded: bool = False  # Its gradient lies in shards.
    hidden: torch.Tensor | None = None  # Its memory, while that has stale weights.
    entries: Entries | None = None  # Once the program has asked for a state dict.
    _hollows: dict[tuple[object, ...], torch.Tensor] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def narrowed(self) -> bool:
        """Whether it computes in another dtype than its shard has. See Note [Masters]."""
        return self.dtype != self.master_dtype

    @property
    def twin(self) -> Twin | None:
        """If it is one: see Note [Twins]."""
        return twin_of(self.parameter)

    @property
    def split(self) -> Split | None:
        """If it is only this rank's part of a parameter: see Note [Meshes]."""
        return None if (twin := self.twin) is None else twin.split

    @property
    def replicas(self) -> Subgroup | None:
        """The ranks that have the same part, if it is split."""
        return None if (split := self.split) is None else split.replicas

    @property
    def whole_shape(self) -> torch.Size:
        return self.shape if (split := self.split) is None else split.shape

    @property
    def sparse(self) -> bool:
        return self.table is not None and self.table.sparse

    @property
    def renormed(self) -> bool:
        """Whether forward rewrites the rows that it reads."""
        return self.table is not None and self.table.max_norm is not None

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def reduced_order(self) -> Order | None:
        """In which a reduction counts its elements. Shards are always row-major."""
        return self.order if self.placement == "none" else None

    @property
    def is_freed(self) -> bool:
        """Whether its values are only in shards, but for the passes that all-gather them."""
        return self.placement == "parameters" and self.state is not SUMMONED

    @property
    def stepped(self) -> nn.Parameter:
        """What an optimizer holds for it."""
        return self.parameter if self.shard is None else self.shard

    def place(self, placement: str) -> None:
        self.placement = placement

    def compute_in(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def serve_by(self, handler: AccessHandler) -> None:
        self.handler = handler

    def become(self, state: State) -> None:
        """Change its state, and open or close the gate to match."""
        self.state = state
        gated = (state is not READY and state is not SUMMONED) or self.grad_sharded or self.watched
        parameter = self.parameter
        if gated == (gates.KEY in parameter.__dict__) or not self.gateable:
            return
        if gated:
            parameter.__dict__[gates.KEY] = self
            parameter.__class__ = gates.Gated
        else:
            parameter.__class__ = nn.Parameter
            parameter.__dict__.pop(gates.KEY, None)

    def expect(self, state: State, arrival: Arrival | None) -> None:
        """As `become`, with the work that a reader must first wait for."""
        self.arrival = arrival
        self.become(state)

    def watch(self, watched: bool) -> None:
        self.watched = watched
        self.become(self.state)

    def shard_grad(self, sharded: bool) -> None:
        self.grad_sharded = sharded
        self.become(self.state)

    def hollow(self, strided: bool = False) -> torch.Tensor:
        """A tensor with its shape and no memory. A read that passes the gate by raises."""
        return self._hollow(self.shape, self.strides if strided else None, self.dtype, self.device)

    def hide(self) -> torch.Tensor:
        """Until `show`, only the result reaches its memory. Call both under `no_torch_function`."""
        self.hidden = hidden = self.parameter.detach()
        self.parameter.data = self.hollow()
        if self.entries is not None:
            self.entries.hide(self.ready, lambda e: self._hollow(e.shape, None, e.dtype, e.device))
        return hidden

    def show(self) -> None:
        if self.hidden is not None:
            self.parameter.data, self.hidden = self.hidden, None
            if self.entries is not None:
                self.entries.show()

    def note_entry(self, entry: torch.Tensor) -> None:
        """The program has been given this alias of its weights, or of its optimizer's state."""
        self.entries = self.entries or Entries()
        self.entries.add(entry)

    def is_aliased(self, tensor: torch.Tensor) -> bool:
        """Whether the program can reach that memory by other than the entries that we know."""
        return _torch.has_alias(tensor, self.entries.aliases_of(tensor) if self.entries else 0)

    def ready(self) -> None:
        """Return once the current stream may use its weights. It never launches a collective."""
        with self.handler.lock:
            if self.state is REDUCING:
                self.handler.flush(self)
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
                            param.expect(READY, None)

    def _hollow(self, *traits: Any) -> torch.Tensor:
        if (found := self._hollows.get(traits)) is None:
            shape, strides, dtype, device = traits
            with torch.inference_mode(False):
                if strides is None:
                    found = (memory := torch.empty((), dtype=dtype, device=device)).expand(shape)
                else:
                    found = memory = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            _torch.forbid_reads(memory, f"fusedcomm: {self.name!r} {_UNREADABLE}")
            self._hollows[traits] = found
        return found


param_of: Callable[[object], Param | None] = gates.attached
"""The `Param` of a gated parameter, and None for anything else."""
