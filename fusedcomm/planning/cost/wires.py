"""What another wire, or two levels, would make of a profile's link."""

from dataclasses import replace
from typing import NamedTuple

from ..profile import Link, Profile


class Nodes(NamedTuple):
    """The profile's link is then that of a whole node, which a ring crosses once."""

    ranks: int
    bytes_per_second: float  # Of each rank, within its node.


def routed(profile: Profile, nodes: Nodes | None, two_levels: bool) -> Profile:
    """With links that hold for its `wire_itemsize` on that route."""
    if nodes is None:
        return profile
    world, inner, coded = profile.world, nodes.ranks, profile.codec.quantizes
    links = {}
    for name, link in profile.links.items():
        per_byte = 1 / link.bytes_per_second
        if two_levels:
            per_byte *= (world - inner) / (world - 1)
            halves = 2 if name == "all_reduce" else 1
            # Within a node, the half that reduces moves fp32 in place of codes.
            moved = halves + 3 * (coded and name != "all_gather")
            per_byte += moved * (1 - 1 / inner) / nodes.bytes_per_second
        elif coded and name != "all_gather":
            # Codes go straight to their rank, so those of every rank cross the node's link.
            straight = inner * (world - inner) / (world - 1)
            per_byte *= (straight + 1) / 2 if name == "all_reduce" else straight
        links[name] = Link(link.latency, 1 / per_byte)
    return replace(profile, links=links)
