"""Starts a command's ranks on this machine, when no launcher has."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from ..measure import network
from ..transport.launchers import find_launch

# Once one rank has failed, the others get this long to say what they saw.
_AFTER_FAILURE_SECONDS = 3.0


def launched() -> bool:
    return find_launch(os.environ) is not None


def start(
    count: int | None,
    command: Sequence[str],
    bits_per_second: float | None = None,
    node_ranks: int = 1,
) -> int:
    """Run `command` as `count` ranks, and return the first bad exit status. None outlives this.

    With a limited link, each `node_ranks` of them share one, and are not limited among themselves.
    """
    world = count or max(_count_gpus(), 2)
    if bits_per_second is None:
        return _start(command, network.loopback(world))
    with network.limited(-(-world // node_ranks), bits_per_second) as link:
        prefixes = [link.prefixes[rank // node_ranks] for rank in range(world)]
        return _start(command, link._replace(prefixes=prefixes))


def _start(command: Sequence[str], link: network.Network) -> int:
    world = len(link.prefixes)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "OMP_NUM_THREADS": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",  # The store warns of every address that has no name.
        **os.environ,
        **({"GLOO_SOCKET_IFNAME": link.interface} if link.interface else {}),
        "MASTER_ADDR": link.first_address,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(world),
        "LOCAL_WORLD_SIZE": str(world),
    }
    processes: list[subprocess.Popen[bytes]] = []
    # The ranks get none of the terminal's signals, so we must live to end them. Under nohup, a
    # hangup stays ignored.
    before = {
        number: signal.signal(number, lambda number, _: sys.exit(128 + number))
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        for rank, prefix in enumerate(link.prefixes):
            own = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            # In a session of its own, a rank does not get Ctrl-C and print a traceback for it.
            processes.append(subprocess.Popen([*prefix, *command], env=own, start_new_session=True))
        return _supervise(processes)
    finally:
        for process in processes:  # All before any wait, which a second Ctrl-C may cut short.
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)  # With its children: a data loader's, say.
        for process in processes:
            process.wait()
        for number, handler in before.items():
            signal.signal(number, handler)


def _supervise(processes: list[subprocess.Popen[bytes]]) -> int:
    """Each rank's waits have deadlines of their own, so this one needs none until a failure."""
    failure, deadline = 0, float("inf")
    while True:
        statuses = [process.poll() for process in processes]
        if not failure and (failure := next(filter(None, statuses), 0)):
            deadline = time.monotonic() + _AFTER_FAILURE_SECONDS
            if failure < 0:  # It could not say so itself.
                rank, cause = statuses.index(failure), signal.strsignal(-failure)
                print(f"fusedcomm: rank {rank} was ended by a signal: {cause}", file=sys.stderr)
        if None not in statuses or time.monotonic() > deadline:
            return failure if failure >= 0 else 128 - failure
        time.sleep(0.05)


def _count_gpus() -> int:
    if not any(os.path.exists(f"/dev/{name}") for name in ("nvidiactl", "kfd", "dxg")):
        return 0  # Without importing torch, which takes seconds.
    import torch

    return torch.cuda.device_count()
