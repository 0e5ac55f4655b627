"""Which codec carries each parameter's gradient, and which its new weights."""

from dataclasses import replace

from ...codecs import registry
from ...codecs.base import Codec
from ...codecs.cast import EXACT
from ...codecs.quantizing import QuantizingCodec
from ...errors import InputError
from ...planning.plan import Plan
from ...planning.wiring import Codecs, Routing, contradiction
from ..params.param import Param


class Wires:
    """The codecs that a plan records, and for all else that of `wire_dtype`."""

    def __init__(self, asked: Codec, plan: Plan | None, shards: int, replicated: bool) -> None:
        """`replicated` is whether several groups of ranks each have all the `shards`."""
        entries = zip(plan.parameters, plan.codecs) if plan else ()
        self._planned = {entry.name: codecs for entry, codecs in entries if entry.trainable}
        named = (registry.named(each.gradients) for each in self._planned.values())
        lossy = [codec for codec in named if codec is not EXACT]
        narrowest = max(lossy, key=lambda codec: codec.spec.quantizes, default=EXACT)
        self.main = narrowest if asked is EXACT else asked
        """The codec by which the link is timed and the plan is searched."""
        self._asked, self._shards, self._replicated = asked, shards, replicated

    def check(self, params: list[Param]) -> None:
        """Refuse a `wire_dtype` that contradicts the plan."""
        for param in params if self._asked is not EXACT else ():
            planned = self.gradients(param)
            shared = param.trainable and param.placement != "local"
            if shared and planned is not _serving(self._asked, param):
                names = planned.spec.name, self._asked.spec.name
                raise InputError(contradiction(param.name, *names))

    def gradients(self, param: Param) -> Codec:
        planned = self._planned.get(param.name)
        return _serving(registry.named(planned.gradients) if planned else self.main, param)

    def weights(self, param: Param) -> Codec:
        """Only the all-gather after a step is encoded, and only if it spans all ranks."""
        if param.placement != "optimizer" or self._replicated or self._shards == 1:
            return EXACT
        planned = self._planned.get(param.name)
        codec = _serving(registry.named(planned.weights) if planned else self.main, param)
        return codec if codec.spec.quantizes else EXACT

    def has_delta(self, param: Param) -> bool:
        """Whether its new weights travel as a change. See Note [Deltas]."""
        codec = self.weights(param)
        return isinstance(codec, QuantizingCodec) and not codec.is_exact(param.shape, self._shards)

    def recorded(self, plan: Plan, params: list[Param], route: Routing) -> Plan:
        """A plan that the search has found, with these codecs and that route.

        An operation may have shards of several dtypes, so its codec goes by the dtype that travels.
        """
        spec = self.main.spec
        served = {p.dtype_name for p in params if self.main.serves(p.dtype, p.master_dtype)}
        codecs = []
        for entry, placement in zip(plan.parameters, plan.placements):
            name = spec.name if entry.dtype in served else EXACT.spec.name
            deltas = spec.quantizes and placement == "optimizer" and not self._replicated
            codecs.append(Codecs(name, name) if deltas else Codecs(name))
        return replace(plan, codecs=tuple(codecs), route=route)


def _serving(codec: Codec, param: Param) -> Codec:
    return codec if codec.serves(param.dtype, param.master_dtype) else EXACT
