"""Finds which ranks share a node, and whether two levels beat one. See Note [Levels]."""

import hashlib
import logging
import os
import socket
from collections.abc import Callable
from typing import NamedTuple

import torch

from ...codecs.base import Codec
from ...codecs.cast import EXACT
from ...planning.wiring import Routing
from ...runtime import probe
from ...runtime.program_order import ProgramOrderQueue
from ...runtime.session import Session
from ...transport import routes
from ...transport.collective import Collective, Subgroup
from ...transport.launchers import find_launch
from ...transport.routes import Replicas, Route, Routes, TwoLevels
from ...units import format_bytes
from ..params.param import Param

_log = logging.getLogger("fusedcomm")
_FEWEST_RANKS = 4  # Two nodes of two.
_CLEAR_GAIN = 1.05  # Two levels launch more, and so must be ahead by more than noise.


def lay_shards(session: Session, params: list[Param], shard_ranks: int | None) -> None:
    """All ranks call it, before any has a shard."""
    peers = session.peers
    if shard_ranks not in (None, peers.world):
        assert shard_ranks is not None
        route = Replicas(peers.rank, peers.world, shard_ranks)
        session.set_routes(session.routes._replace(sharded=route))
    connect(session, params)


def connect(session: Session, params: list[Param]) -> None:
    """Form the subgroups of the routes that they now take. All ranks call it."""
    session.form_subgroups(params[0].device, *_subgroups(session, params))


def _subgroups(session: Session, params: list[Param]) -> list[Subgroup]:
    kinds = dict.fromkeys([None, *(param.replicas for param in params)])
    taken = (route for replicas in kinds for route in session.routes.restricted(replicas))
    return [subgroup for route in taken for subgroup in route.subgroups]


def find_levels(
    queue: ProgramOrderQueue,
    device: torch.device,
    ranks_per_node: int | None,
    warn: Callable[[str], None],
    planned: int | None = None,
) -> TwoLevels | None:
    """All ranks call it. None unless there are several equal nodes, of several ranks each.

    Nodes of another size than a plan has `planned` are replaced by runs of that many ranks.
    """
    session = queue.session
    rank, world = session.peers.rank, session.peers.world
    if ranks_per_node is not None:
        table = routes.consecutive(world, ranks_per_node)
    elif world < _FEWEST_RANKS:
        return None
    else:
        rows = torch.full((world, 1), _node(), device=device)
        queue.start(Collective("all_gather", rows[rank], rows), "the names of the nodes")()
        table = routes.grouped(rows.view(-1).tolist())
    if planned is not None and any(len(node) != planned for node in table):
        table = routes.consecutive(world, planned)
    if len(sizes := sorted(set(map(len, table)))) > 1:
        warn(
            f"the nodes have from {sizes[0]} to {sizes[-1]} ranks, and two levels need equal "
            "nodes. Collectives go straight among all ranks."
        )
        return None
    if len(table) in (1, world):
        return None
    route = TwoLevels(rank, table)
    session.form_subgroups(device, route.inner, route.outer)
    return route


class Rates(NamedTuple):
    """Of an all-reduce, in bytes per second."""

    within: float
    across: float  # For each rank, while all do so.
    flat: float
    two_levels: float


def measure(session: Session, device: torch.device, levels: TwoLevels, codec: Codec) -> Rates:
    """All ranks call it, and get the same. The last two rates are those of `codec`."""
    ways: list[tuple[Route, Codec]] = [
        (_Alone(levels, levels.inner), EXACT),
        (_Alone(levels, levels.outer), EXACT),
        (Route(levels.shard, levels.world), codec),
        (levels, codec),
    ]
    speeds = (
        probe.measure(session, device, "all_reduce", route, probe.MOST_BYTES, sent_as)
        for route, sent_as in ways
    )
    return Rates(*(speed.bytes_per_second for speed in speeds))


def choose(
    session: Session, params: list[Param], levels: TwoLevels, codec: Codec
) -> TwoLevels | None:
    """Set the session's routes to the faster way. Returns `levels` if they can be chosen again.

    A subgroup's NCCL communicator takes 0.5 GB of the GPU or more, so it goes once the flat route
    wins.
    """
    on_nccl = session.peers.uses_nccl(device := params[0].device)
    if torch.are_deterministic_algorithms_enabled():  # The route decides the order of a sum.
        faster = codec.spec.quantizes or not on_nccl  # NCCL's own all-reduce knows of nodes.
    else:
        rates = measure(session, device, levels, codec)
        faster = rates.two_levels > _CLEAR_GAIN * rates.flat
        _log.info(
            "an all-reduce runs at %s within a node, %s across nodes for each rank, %s flat and %s "
            "in two levels: it goes %s",
            *(f"{format_bytes(rate)}/s" for rate in rates), "in two levels" if faster else "flat",
        )  # fmt: skip
    take(session, levels if faster else Route(levels.shard, levels.world))
    if faster or not on_nccl:
        return levels
    for subgroup in levels.inner, levels.outer:
        if subgroup not in _subgroups(session, params):
            session.disband(subgroup)
    return None


def take(session: Session, route: Route) -> None:
    """Send everything along it, but for the shards of `shard_ranks`, which have their own."""
    sharded = session.routes.sharded
    session.set_routes(Routes(route, route if sharded.among is None else sharded))


def routing_of(session: Session) -> Routing:
    """The session's routes, as a plan records them."""
    inner, among = session.routes.replicated.inner, session.routes.sharded.among
    return Routing(inner.size if inner else None, among.size if among else None)


class _Alone(Route):
    """One level, in all its subgroups at once."""

    def __init__(self, levels: TwoLevels, subgroup: Subgroup) -> None:
        super().__init__(levels.shard, levels.world)
        self.among = subgroup

    def all_reduce(self, flat: torch.Tensor) -> Collective:
        return Collective("all_reduce", flat, among=self.among)


def _node() -> int:
    """Containers may share a host's name. torchrun numbers the ranks of a node in a row."""
    launch = find_launch(os.environ) if "LOCAL_RANK" in os.environ else None
    first = launch and launch.rank - (launch.local_rank or 0)
    name = f"{socket.gethostname()} {first}".encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(name, digest_size=7).digest())
