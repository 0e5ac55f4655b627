"""fc.barrier and fc.print_once, with which one script runs alone or on many ranks."""

import os
from typing import Any

from ..transport.launchers import find_launch
from ..transport.peers import Group, Peers
from .call import Call


def barrier(*, group: Group = None) -> None:
    """Return once every rank of the group has called it. Work queued on a GPU may still run."""
    with Call("fc.barrier", group) as call:
        call.agree()


def print_once(*values: object, group: Group = None, flush: bool = True, **options: Any) -> None:
    """`print`, on the group's first rank alone. It waits for no other rank.

    With no process group, as before `fc.init`, the launcher's variables tell which rank this is.
    """
    peers = Peers.of(group)
    launch = find_launch(os.environ) if peers.group is None else None
    if (peers.rank if launch is None else launch.rank) == 0:
        print(*values, flush=flush, **options)
