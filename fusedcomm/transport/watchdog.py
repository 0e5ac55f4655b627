"""Moves the deadline at which torch's NCCL watchdog ends the process."""

import logging
import warnings
from datetime import timedelta

from .. import _torch
from .peers import Peers

_log = logging.getLogger("fusedcomm")
# Our own deadline comes first, since it can say what was awaited.
_MARGIN = timedelta(seconds=5)


def allow(peers: Peers, seconds: float) -> None:
    """Let the group's NCCL collectives take that long, from now on. It never shortens."""
    name = peers.backends().get("cuda", "gloo")
    if peers.group is None or name == "gloo":
        return
    wanted = timedelta(seconds=seconds)
    try:
        if (limit := _torch.gpu_timeout(peers.group)) < wanted:
            _torch.set_gpu_timeout(peers.group, wanted + _MARGIN)
            _log.info("the %s group's timeout is raised from %s to %s", name, limit, wanted)
    except (AttributeError, RuntimeError) as error:
        warnings.warn(
            f"the timeout of the {name} group could not be raised to {seconds:g} s, and may end a "
            f"wait sooner: give it to init_process_group or fc.init too. The cause: {error}",
            stacklevel=2,
        )
