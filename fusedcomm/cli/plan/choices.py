"""The table of `fusedcomm plan` that says what each wire and route would gain."""

from collections.abc import Sequence
from typing import NamedTuple

from ...codecs.specs import of_itemsize
from ...planning.cost.wires import Nodes, routed
from ...planning.plan import Plan
from ...planning.profile import Profile, on_wire, wire_name
from ...planning.search import search
from ...planning.simulate import simulate


class Choice(NamedTuple):
    wire: str
    two_levels: bool
    step_seconds: float
    error: float  # Of an average of normal values, as a share of its norm.


def compare(profile: Profile, like: Plan, overlap: bool, nodes: Nodes | None) -> list[Choice]:
    """Each gets a search of its own, with the placements and the memory limit of `like`."""
    widths = [p.itemsize for p in profile.parameters if p.trainable and "float" in p.dtype]
    if profile.world == 1 or not widths:
        return []
    shard = {p.name: how for p, how in zip(like.parameters, like.placements)}
    choices = []
    for itemsize in (None, *(each for each in (2, 1, 0.5) if each < max(widths))):
        for two_levels in (False, True)[: 2 if nodes else 1]:
            own = routed(on_wire(profile, itemsize), nodes, two_levels)
            limit = like.memory_limit_bytes
            plan = search(own, shard=shard, overlap_forward=overlap, memory_limit_bytes=limit)
            seconds = simulate(plan, own, overlap_forward=overlap).step_seconds
            name = wire_name(itemsize) if itemsize else "exact"
            choices.append(Choice(name, two_levels, seconds, of_itemsize(itemsize).error))
    return choices


def describe(choices: Sequence[Choice], ddp_seconds: float) -> list[str]:
    nodes = any(choice.two_levels for choice in choices)
    return [
        f"  {wire + nodes * (', two levels' if two_levels else ', flat'):<26}"
        f"{seconds * 1e3:>10.1f} ms{ddp_seconds / seconds if seconds else 1:>8.2f}x"
        + (f"   an average is {100 * error:g}% off" if error else "")
        for wire, two_levels, seconds, error in choices
    ]
