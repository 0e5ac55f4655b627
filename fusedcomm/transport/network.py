"""This machine's addresses, chosen by NCCL's rules. The host's name plays no part in them."""

import contextlib
import ctypes
import ipaddress
import os
import socket
from collections.abc import Iterator
from typing import NamedTuple

_UP = 1  # IFF_UP
_BRIDGES = ("docker", "virbr")  # The same addresses on every machine, which lead nowhere.


class Interface(NamedTuple):
    name: str
    address: str


class _Entry(ctypes.Structure):
    """The start of a `struct ifaddrs`."""


_Entry._fields_ = (
    ("next", ctypes.POINTER(_Entry)),
    ("name", ctypes.c_char_p),
    ("flags", ctypes.c_uint),
    ("address", ctypes.c_void_p),
)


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
    return sorted(found, key=lambda e: (e.name.startswith(_BRIDGES), not e.name.startswith("ib")))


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
    """As the system lists them, which is IPv4 first. Python has no call for this."""
    libc, first = ctypes.CDLL(None), ctypes.POINTER(_Entry)()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError("this machine's network interfaces cannot be listed")
    try:
        entry, text = first, ctypes.create_string_buffer(128)
        while entry:
            own, entry = entry.contents, entry.contents.next
            where = ctypes.c_void_p(own.address), 28  # The size of the longer kind, IPv6's.
            if not own.address or not own.flags & _UP:
                continue
            if libc.getnameinfo(*where, text, len(text), None, 0, socket.NI_NUMERICHOST):
                continue  # It is no internet address.
            if b"%" not in text.value:  # A link-local one means nothing without its link.
                yield Interface(os.fsdecode(own.name), text.value.decode())
    finally:
        libc.freeifaddrs(first)
