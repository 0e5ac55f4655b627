"""Which codec carries each parameter's gradient, and which its new weights."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import nn

from ... import _torch
from ...codecs import registry
from ...codecs.base import Codec
from ...codecs.cast import EXACT
from ...codecs.quantizing import QuantizingCodec
from ...errors import InputError
from ...names import plain, plain_keys
from ...planning.placement import by_longest_key
from ...planning.plan import Plan
from ...planning.profile import Profile
from ...planning.wiring import Codecs, Routing, contradiction, split_by_codec
from ..params.param import Param

WireDtype: TypeAlias = torch.dtype | Mapping[str, torch.dtype | None] | None


def asked_codecs(wire_dtype: object, model: nn.Module, casts: bool) -> dict[str, Codec]:
    """For each name of each of the model's parameters. A dict is keyed as `shard` is."""
    if isinstance(wire_dtype, Mapping):
        rules = {"": EXACT.spec.name} | {
            key: registry.find(each, casts, f"wire_dtype[{key!r}]").spec.name
            for key, each in wire_dtype.items()
        }
    else:
        rules = {"": registry.find(wire_dtype, casts).spec.name}
    names: dict[int, list[str]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for key, parameter in _torch.own_parameters(module).items():
            if parameter is not None:
                names.setdefault(id(parameter), []).append(f"{prefix}.{key}" if prefix else key)
    unwrapped = [list(map(plain, tied)) for tied in names.values()]
    found = by_longest_key(plain_keys(rules), unwrapped, "wire_dtype", "sends")
    return {name: registry.named(own) for tied, own in zip(names.values(), found) for name in tied}


class Wires:
    """The codecs that a plan records, and for all else those of `wire_dtype`."""

    def __init__(
        self,
        wire_dtype: WireDtype,
        model: nn.Module,
        params: list[Param],
        plan: Plan | None,
        shards: int,
        replicated: bool,
    ) -> None:
        """`replicated` is whether several groups of ranks each have all the `shards`."""
        entries = zip(plan.parameters, plan.codecs) if plan else ()
        self._planned = {entry.name: codecs for entry, codecs in entries if entry.trainable}
        self._given, self._shards, self._replicated = wire_dtype, shards, replicated
        lossy = {each.gradients for each in self._planned.values()} - {EXACT.spec.name}
        if wire_dtype is None and len(lossy) == 1:  # It also holds for what is unfrozen later.
            wire_dtype = registry.named(*lossy).wire_dtype
        self._asked = asked_codecs(wire_dtype, model, casts=True)
        carried = Counter[Codec]()
        for param in (each for each in params if each.placement != "local"):
            carried[self._named(param.name)] += param.numel * param.trainable
        self.main = max(carried, key=carried.__getitem__, default=self._named(params[0].name))
        """The codec of most gradients, by which the link is timed."""
        quantizing = (each for each in (self.main, *carried) if isinstance(each, QuantizingCodec))
        self.coarsest: QuantizingCodec[Any] | None
        self.coarsest = max(quantizing, key=lambda codec: codec.resolution, default=None)

    def __str__(self) -> str:
        """The argument, in words that all ranks must agree on."""
        if isinstance(self._given, Mapping):
            return str(dict(sorted(self._given.items())))
        return str(self.main.wire_dtype if self._given is None else self._given)

    def check(self, params: list[Param]) -> None:
        """Refuse a `wire_dtype` that contradicts the plan."""
        for param in params if self._given is not None else ():
            planned, asked = self.gradients(param), self._asked.get(param.name, EXACT)
            shared = param.trainable and param.placement != "local"
            if shared and planned is not _serving(asked, param):
                raise InputError(contradiction(param.name, planned.spec.name, asked.spec.name))

    def gradients(self, param: Param) -> Codec:
        return _serving(self._named(param.name), param)

    def weights(self, param: Param) -> Codec:
        """Only the all-gather after a step is encoded, and only if it spans all ranks."""
        if param.placement != "optimizer" or self._replicated or self._shards_of(param) == 1:
            return EXACT
        planned = self._planned.get(param.name)
        codec = registry.named(planned.weights) if planned else self._asked[param.name]
        return _serving(codec, param) if codec.spec.quantizes else EXACT

    def has_delta(self, param: Param) -> bool:
        """Whether its new weights travel as a change. See Note [Deltas]."""
        codec = self.weights(param)
        shards = self._shards_of(param)
        return isinstance(codec, QuantizingCodec) and not codec.is_exact(param.shape, shards)

    def described(self, profile: Profile) -> Profile:
        """The profile with these codecs."""
        parameters = (
            p if (own := self._named(p.name)) is self.main else replace(p, wire=own.spec.name)
            for p in profile.parameters
        )
        itemsize = self.main.spec.itemsize
        return replace(profile, parameters=tuple(parameters), wire_itemsize=itemsize)

    def recorded(self, plan: Plan, params: list[Param], route: Routing) -> Plan:
        """A plan that the search has found, with these codecs and that route.

        An operation may have shards of several dtypes, so its codec goes by the dtype that travels.
        """
        served = {(self.gradients(param), param.dtype_name) for param in params}
        codecs = []
        for entry, placement in zip(plan.parameters, plan.placements):
            codec = self._named(entry.name)
            spec = (codec if (codec, entry.dtype) in served else EXACT).spec
            deltas = spec.quantizes and placement == "optimizer" and not self._replicated
            codecs.append(Codecs(spec.name, spec.name) if deltas else Codecs(spec.name))
        whole = [each for each in plan.operations if each.kind == "all_reduce"][: plan.unhalved]
        return replace(
            plan, operations=tuple(split_by_codec(plan.operations, codecs)),
            unhalved=len(split_by_codec(whole, codecs)), codecs=tuple(codecs), route=route,
        )  # fmt: skip

    def _named(self, name: str) -> Codec:
        planned = self._planned.get(name)
        return registry.named(planned.gradients) if planned else self._asked.get(name, EXACT)

    def _shards_of(self, param: Param) -> int:
        """If they are not `replicated`."""
        return self._shards if (replicas := param.replicas) is None else replicas.size


def _serving(codec: Codec, param: Param) -> Codec:
    return codec if codec.serves(param.dtype, param.master_dtype) else EXACT
