"""The twin of a frozen 4-bit weight of bitsandbytes, whose scales are sharded beside it.

bitsandbytes keeps both for backward where no saved-tensor hook sees them. So it is given the facade
and the gated scales themselves, and each operator that it calls on them gathers them anew.
"""

import copy
import functools
import sys
from typing import Any, cast

import torch
from torch import nn

from ... import _torch
from ..._torch import no_torch_function
from ...trees import substitute
from ..params import gates
from ..params.twins import Facade, Twin, behind, twin_of

Tensor = torch.Tensor
# On some CPUs a module in eval mode rewrites its weight in another layout, unless this is off.
_REPACKS = "support_avx512bf16_for_cpu"


def is_four_bit(parameter: nn.Parameter) -> bool:
    """Whether it is one that has been quantized."""
    modules = sys.modules.get("bitsandbytes.nn.modules")
    known = modules is not None and isinstance(parameter, modules.Params4bit)
    return known and getattr(parameter, "quant_state", None) is not None


class FourBitTwin(Twin):
    """Has the packed codes. The scales are its companion, under the key that bitsandbytes saves."""

    narrows = False
    shown: Any

    def __init__(self, shown: Any, module: nn.Module) -> None:
        self._repacking = module if vars(module).get(_REPACKS) else None
        if self._repacking is not None:
            module.state_dict()  # This undoes that layout.
            vars(module)[_REPACKS] = False
        super().__init__(shown, shown.data, None)
        self._kind: Any = type(shown)
        state = shown.quant_state
        state.absmax = self.companions["absmax"] = nn.Parameter(state.absmax, requires_grad=False)
        self.adopt(state.absmax)
        hollow = torch.empty((), dtype=shown.dtype, device=shown.device)
        shown.data = hollow.expand(shown.shape)
        _torch.forbid_reads(hollow, "fusedcomm: a 4-bit weight was read outside torch's operators")
        shown.__class__ = _facade_of(cast(Any, self._kind))

    def real(self, weights: Tensor) -> Tensor:
        real: Tensor = weights.detach().as_subclass(self._kind)
        vars(real).update(self.attributes())
        return real

    def restore(self) -> None:
        super().restore()
        shown = self.shown
        shown.__class__ = self._kind
        shown.data, shown.quant_state.absmax = self.parameter.data, self.companions["absmax"].data
        if self._repacking is not None:
            vars(self._repacking)[_REPACKS] = True


class _FourBitFacade(Facade):
    """Stands before the weight's own class."""

    __slots__ = ()

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with no_torch_function():
            if func in gates.PASSIVE or func in (gates.GET_GRAD, gates.SET_GRAD):
                return func(*args, **kwargs)
            if func is Tensor.view and args[1:] == (-1, 1) and args[0].shape[1:] == (1,):
                return args[0]
        args, kwargs = substitute((args, kwargs), behind)
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            memo[id(self)] = copy.deepcopy(self._real(), memo)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._real().__reduce_ex__(protocol)

    def _real(self) -> Any:
        twin = twin_of(self)
        assert twin is not None
        real: Any = twin.real(twin.parameter)
        real.quant_state = copy.copy(real.quant_state)
        real.quant_state.absmax = real.quant_state.absmax.detach()
        return real


@functools.cache
def _facade_of(kind: Any) -> Any:
    """PEFT knows such weights by the name of their class."""
    facade: Any = type(kind.__name__, (_FourBitFacade, kind), {"__slots__": ()})
    _torch.keep_out_of_graphs(facade)
    return facade
