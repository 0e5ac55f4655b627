"""The plain parameter that we train in place of a DTensor or a 4-bit weight.

Note [Twins]
Only a plain parameter can be gated, packed and stepped in shards. So a parameter of such a class
gives its memory to a plain *twin*, and optimizers hold that. The original stays in its module as a
*facade*: it keeps its shape and its kind, and each use of it is a use of the twin.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .parts import Split

_KEY = "_fusedcomm_twin"  # On the facade, the twin, its companions and their shards.


class Facade:
    """A mixin of each class whose instances pass their uses on to a plain tensor."""

    __slots__ = ()


class Twin(ABC):
    """Making one turns `shown` into a facade, until `restore`."""

    narrows = True  # Whether `param_dtype` applies to it.

    def __init__(self, shown: nn.Parameter, memory: torch.Tensor, split: Split | None) -> None:
        self.shown, self.split = shown, split
        self.parameter = nn.Parameter(memory, shown.requires_grad)
        self.companions: dict[str, nn.Parameter] = {}
        """What belongs to it and no module lists, by the ending of its key in a state dict."""
        self.adopt(shown)
        self.adopt(self.parameter)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def adopt(self, tensor: torch.Tensor) -> None:
        """From now on `twin_of` knows it."""
        vars(tensor)[_KEY] = self

    @abstractmethod
    def real(self, weights: torch.Tensor) -> torch.Tensor:
        """An instance of the original class, with these weights of the twin's."""

    def combine(self, norms: torch.Tensor, order: float) -> torch.Tensor:
        """Given those of this rank's parts, the norms of whole tensors that are split like it."""
        return norms

    def whole(self, own: torch.Tensor) -> torch.Tensor:
        """All of a tensor of which this is the rank's padded part. All ranks call it."""
        return own

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """The reverse of `whole`."""
        return whole if self.split is None else self.split.cut(whole)

    def begin(self, watch_grad: Callable[[], None]) -> None:  # noqa: B027
        """Training starts. `watch_grad` must be called if the twin is given another gradient."""

    def restore(self) -> None:
        """Give the original the twin's weights, which must all be there."""
        del vars(self.shown)[_KEY], vars(self.parameter)[_KEY]

    def attributes(self) -> dict[str, Any]:
        """What the program and its libraries have set on the original."""
        return {key: value for key, value in vars(self.shown).items() if key != _KEY}


def twin_of(tensor: object) -> Twin | None:
    """For a facade, a twin, a companion, or the shard of one."""
    twin: Twin | None = vars(tensor).get(_KEY) if isinstance(tensor, torch.Tensor) else None
    return twin


def behind(value: Any) -> Any:
    """The twin of a facade. Anything else stands for itself."""
    twin = twin_of(value)
    return twin.parameter if twin is not None and twin.shown is value else value


def shown_as(parameter: nn.Parameter) -> nn.Parameter:
    """What its module holds."""
    twin = twin_of(parameter)
    return twin.shown if twin is not None and twin.parameter is parameter else parameter


def parameters_of(module: nn.Module, recurse: bool = True) -> Iterator[nn.Parameter]:
    """As `module.parameters()`, with twins and their companions in place of facades."""
    for parameter in module.parameters(recurse):
        if (twin := twin_of(parameter)) is None:
            yield parameter
        else:
            yield from (twin.parameter, *twin.companions.values())
