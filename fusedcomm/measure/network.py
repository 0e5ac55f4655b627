"""A rate-limited network on this machine, with a namespace for each rank.

The namespaces have no names. Each lasts as long as a process that reads a pipe from ours, so they
vanish however we end, and the machine's own network is never touched.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import FusedCommError

_TOOLS = ("ip", "tc", "unshare", "nsenter")
_DEVICE = "wire0"
OPEN_BITS_PER_SECOND = 1e10  # For a link whose ranks will set its rate themselves.


class Network(NamedTuple):
    prefixes: list[list[str]]  # Per rank, what goes before its command.
    first_address: str
    interface: str | None


def loopback(world: int) -> Network:
    return Network([[]] * world, "127.0.0.1", "lo" if sys.platform == "linux" else None)


def obstacle() -> str | None:
    """Why no limited network can be made here; None if one can."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "a rate-limited link needs root on Linux"
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        return f"a rate-limited link needs {', '.join(missing)} (iproute2 and util-linux)"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True, timeout=30).returncode:
        return "a rate-limited link needs the right to make network namespaces"
    return None


@contextlib.contextmanager
def limited(world: int, bits_per_second: float) -> Iterator[Network]:
    """Each rank sends at that rate. Two are wired to each other, and more to a bridge."""
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(_namespace()) for _ in range(world)]
        if world == 2:
            _run(hosts[0], f"ip link add {_DEVICE} type veth peer name {_DEVICE} netns {hosts[1]}")
        else:
            hub = stack.enter_context(_namespace())
            _run(hub, "ip link add switch up type bridge")
            for rank, host in enumerate(hosts):
                _run(hub, f"ip link add port{rank} type veth peer name {_DEVICE} netns {host}")
                _run(hub, f"ip link set port{rank} master switch up")
        for rank, host in enumerate(hosts):
            _run(host, f"ip address add {_address(rank)}/16 dev {_DEVICE}")
            _run(host, f"ip link set {_DEVICE} up")
            _run(host, "ip link set lo up")
            _run(host, _shaping("add", bits_per_second))
        yield Network([_enter(host) for host in hosts], _address(0), _DEVICE)


def sent_bytes() -> int:
    """By this rank's namespace from `limited`, with the frames' headers."""
    with open("/proc/self/net/dev") as file:
        rows = dict(line.strip().split(":") for line in file if ":" in line)
    return int(rows[_DEVICE].split()[8])


def set_own_rate(bits_per_second: float) -> None:
    """On a rank that was started in a namespace from `limited`."""
    _run(os.getpid(), _shaping("change", bits_per_second))


def _shaping(verb: str, bits_per_second: float) -> str:
    shape = f"tbf rate {round(bits_per_second)}bit burst 256kb latency 100ms"
    return f"tc qdisc {verb} dev {_DEVICE} root {shape}"


def _address(rank: int) -> str:
    return f"10.77.{rank // 250}.{rank % 250 + 1}"


def _enter(pid: int) -> list[str]:
    return ["nsenter", f"--net=/proc/{pid}/ns/net"]


def _run(pid: int, command: str) -> None:
    done = subprocess.run(_enter(pid) + command.split(), capture_output=True, text=True, timeout=30)
    if done.returncode:
        raise FusedCommError(f"`{command}` failed: {done.stderr.strip()}")


@contextlib.contextmanager
def _namespace() -> Iterator[int]:
    """The id of a process in a new network namespace."""
    pipe = subprocess.PIPE
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as holder:
        assert holder.stdout is not None
        if not holder.stdout.readline():  # Until this line, it is still in our own namespace.
            raise FusedCommError("could not make a network namespace")
        yield holder.pid
