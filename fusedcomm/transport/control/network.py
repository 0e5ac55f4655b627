"""This machine's addresses, chosen by NCCL's rules. The host's name plays no part in them."""

import contextlib
import ipaddress
import itertools
import os
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil

from ..launchers import find_launch, on_one_machine

_BRIDGES = ("docker", "virbr")  # The same addresses on every machine, which lead nowhere.


class Interface(NamedTuple):
    name: str
    address: str
    running: bool = True  # Whether it has a carrier.


def named() -> Interface | None:
    """The one that GLOO_SOCKET_IFNAME asks for, or else NCCL_SOCKET_IFNAME."""
    gloo, nccl = (os.environ.get(f"{each}_SOCKET_IFNAME", "") for each in ("GLOO", "NCCL"))
    rule = f"={gloo}" if gloo else nccl
    if not rule:
        return None
    excludes, names = rule.startswith("^"), tuple(rule.lstrip("^=").split(","))
    for each in sorted(_interfaces(), key=lambda each: is_loopback(each.address)):
        matches = each.name in names if "=" in rule else each.name.startswith(names)
        if matches != excludes:
            return each
    return None


def outward() -> list[Interface]:
    """Those that another machine may reach, the likeliest first."""
    found = [each for each in _interfaces() if not is_loopback(each.address)]
    found = [each for each in found if each.running] or found
    return sorted(found, key=lambda e: (e.name.startswith(_BRIDGES), not e.name.startswith("ib")))


def stays_here(store: Any) -> bool:
    """Whether the job whose ranks meet at that store has all of them on this machine."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return on_one_machine(find_launch(os.environ), getattr(store, "host", None))


def for_gloo() -> Interface | None:
    """Where gloo must listen to be reached from other machines; None if it finds that itself.

    It takes what the host's name resolves to, if that is an address of ours, or else loopback.
    """
    if chosen := named():
        return chosen
    own = outward()
    with contextlib.suppress(OSError, UnicodeError):
        resolved = socket.getaddrinfo(socket.gethostname(), None)[0][4][0]
        if resolved in [each.address for each in own]:
            return None
    return next(iter(own), None)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interfaces() -> Iterator[Interface]:
    """Those that are up: first those with a carrier, and of each kind first IPv4.

    The kernel may report a carrier a second after it has come, so the others are a last resort.
    """
    states, addresses = psutil.net_if_stats(), psutil.net_if_addrs().items()
    for running, family in itertools.product((True, False), (socket.AF_INET, socket.AF_INET6)):
        for name, own in addresses:
            state = states.get(name.partition(":")[0])  # "eth0:1" is a second address of eth0.
            if state and "up" in state.flags.split(",") and state.isup == running:
                # A link-local address, which has a "%", means nothing without its link.
                usable = (e.address for e in own if e.family == family and "%" not in e.address)
                yield from (Interface(name, address, running) for address in usable)
