"""JSON messages between ranks over plain TCP. One thread serves them all, and no send blocks.

A rank that listens publishes its `address` through the store. That holds a random key, without
which a caller is hung up on. It stops listening once it has a connection to everyone that it
expects.
"""

import contextlib
import hmac
import json
import os
import secrets
import selectors
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from . import network

Message: TypeAlias = dict[str, Any]

_LOOPBACK = "127.0.0.1"
_WELCOME = b"+"
_HELLO_BYTES = 256
_MOST_STRANGERS = 16  # Callers that have yet to give the key, beyond the number expected.
_CONNECT_SECONDS = 3.0  # For each of a machine's addresses.
# The kernel holds such a message for up to 0.2 s, and sends it even if we are stopped or killed,
# unless we die with something unread on that connection.
_UNHURRIED = getattr(socket, "MSG_MORE", 0)
# A connection may be silent for hours, and cloud firewalls forget one after 350 s. So it is probed
# every minute. Whether an outage ends the job is for `timeout` to say, so probes may fail for two
# hours.
_KEEPALIVE = {
    getattr(socket, "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"): 60,
    socket.TCP_KEEPINTVL: 60,
    socket.TCP_KEEPCNT: 120,
}
_encode = json.JSONEncoder(separators=(",", ":")).encode
_boards: "weakref.WeakSet[MessageBus]" = weakref.WeakSet()


@dataclass(eq=False)
class _Connection:
    socket: socket.socket
    peer: int | None = None  # Until it has said who it is.
    incoming: bytearray = field(default_factory=bytearray)
    outgoing: bytearray = field(default_factory=bytearray)


class MessageBus:
    """At most one connection to each peer.

    Its thread calls `deliver` with {} when a peer has called, with each message in order, and with
    None once the connection is gone. Only the peers in `callers` may call, and each of them once.
    If all of them are `local` to this machine, it listens only on loopback.
    """

    def __init__(
        self,
        name: str,
        deliver: Callable[[int, Message | None], None],
        callers: Collection[int],
        local: bool = False,
    ) -> None:
        self.address: Message = {}
        self._deliver = deliver
        self._expected = set(callers)
        self._strangers: list[_Connection] = []
        self._lock = threading.RLock()  # A finalizer may send.
        self._connections: dict[int, _Connection] = {}
        self._dialling: tuple[int, int] | None = None
        self._closes_at: float | None = None
        self._listener = self._listen(local) if callers else None
        self._selector = selectors.DefaultSelector()
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        for each in filter(None, (self._bell, self._listener)):
            self._selector.register(each, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        _boards.add(self)
        self._thread.start()

    def peers(self) -> list[int]:
        return list(self._connections)

    def dial(self, peer: int, own: int, address: Message, seconds: float) -> None:
        """From one thread at a time. `own` is the number by which the peer knows us.

        If both ends dial at once, the one with the higher number gets an OSError.
        """
        with self._lock:
            if peer in self._connections:
                return
            self._dialling = peer, own
        try:
            sock = _call(address, own, seconds)
            with self._lock:
                if self._closes_at is not None:
                    return sock.close()
                self._connections[peer] = self._register(sock, peer)
                self._expected.discard(peer)
            self._ring()
        finally:
            self._dialling = None

    def send(self, peers: Iterable[int], message: Message, hurry: bool = True) -> None:
        """From any thread. A peer without a connection is passed over: `deliver` hears of that."""
        data = _encode(message).encode() + b"\n"
        with self._lock:
            for peer in peers:
                if (connection := self._connections.get(peer)) is not None:
                    backed_up = bool(connection.outgoing)
                    connection.outgoing += data
                    if not backed_up and not _write(connection, 0 if hurry else _UNHURRIED):
                        events = selectors.EVENT_READ | selectors.EVENT_WRITE
                        self._selector.modify(connection.socket, events, connection)
                        self._ring()

    def close(self, patience: float = 0.0) -> None:
        """With `patience`, give the last messages that long to leave, and wait for the thread."""
        self._closes_at = time.monotonic() + patience
        self._ring()
        if patience:
            self._thread.join(patience + 5.0)

    def _listen(self, local: bool) -> socket.socket:
        chosen = network.named()
        interfaces = [chosen] if chosen else [] if local else network.outward()
        hosts = [each.address for each in interfaces]
        everywhere = bool(hosts) and not chosen
        six = any(":" in host for host in hosts)
        listener = socket.create_server(
            ("" if everywhere else next(iter(hosts), _LOOPBACK), 0),
            family=socket.AF_INET6 if six else socket.AF_INET,
            backlog=4096,
            dualstack_ipv6=six and everywhere,
        )
        listener.setblocking(False)
        self.address = {
            "hosts": hosts or [_LOOPBACK],
            "everywhere": everywhere,
            "port": listener.getsockname()[1],
            "key": secrets.token_hex(16),
        }
        return listener

    def _register(self, sock: socket.socket, peer: int | None) -> _Connection:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
        connection = _Connection(sock, peer)
        self._selector.register(sock, selectors.EVENT_READ, connection)
        return connection

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            self._clapper.send(b"!")

    def _run(self) -> None:
        try:
            while (pause := self._time_left()) != 0:
                for key, events in self._selector.select(pause):
                    if key.fileobj is self._bell:
                        self._bell.recv(4096)
                    elif key.fileobj is self._listener:
                        self._accept()
                    else:
                        self._serve(key.data, events)
                if self._listener is not None:
                    self._turn_away()
        finally:
            with self._lock:
                self._drop_everything()

    def _time_left(self) -> float | None:
        if self._closes_at is None:
            return None
        unsent = any(connection.outgoing for connection in list(self._connections.values()))
        return max(self._closes_at - time.monotonic(), 0) if unsent else 0

    def _accept(self) -> None:
        assert self._listener is not None
        try:
            with self._lock:
                self._strangers.append(self._register(self._listener.accept()[0], None))
        except OSError:  # The caller has gone, or we are out of descriptors and must not spin.
            time.sleep(0.01)

    def _turn_away(self) -> None:
        """Callers that say nothing must not use up our descriptors."""
        assert self._listener is not None
        room = len(self._expected) + _MOST_STRANGERS if self._expected else 0
        while len(self._strangers) > room:
            self._drop(self._strangers[0])
        if not room:
            with self._lock:
                self._selector.unregister(self._listener)
                self._listener.close()
                self._listener = None

    def _serve(self, connection: _Connection, events: int) -> None:
        if events & selectors.EVENT_WRITE:
            with self._lock:
                if _write(connection, 0):
                    self._selector.modify(connection.socket, selectors.EVENT_READ, connection)
        try:
            data = connection.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        connection.incoming += data
        if not data or (connection.peer is None and not self._admit(connection)):
            return self._drop(connection)
        if connection.peer is not None and b"\n" in data:
            *whole, connection.incoming = connection.incoming.split(b"\n")
            for message in json.loads(b"[%b]" % b",".join(whole)):
                self._deliver(connection.peer, message)

    def _admit(self, connection: _Connection) -> bool:
        """False if the caller is to be hung up on."""
        hello, ended, rest = connection.incoming.partition(b"\n")
        if not ended:
            return len(hello) < _HELLO_BYTES
        key, _, number = hello.partition(b" ")
        if not hmac.compare_digest(key, self.address["key"].encode()) or not number.isdigit():
            return False
        with self._lock:
            peer = int(number)
            called, own = self._dialling or (None, 0)
            if peer not in self._expected or (peer == called and own < peer):
                return False
            self._expected.remove(peer)
            self._strangers.remove(connection)
            connection.peer, connection.incoming = peer, rest
            connection.outgoing += _WELCOME
            _write(connection, 0)
            self._connections[peer] = connection
        self._deliver(peer, {})
        return True

    def _drop(self, connection: _Connection) -> None:
        with self._lock:
            self._selector.unregister(connection.socket)
            connection.socket.close()
            if connection.peer is None:
                return self._strangers.remove(connection)
            self._connections.pop(connection.peer, None)
        self._deliver(connection.peer, None)

    def _drop_everything(self) -> None:
        self._connections, self._closes_at = {}, 0.0
        for key in list((self._selector.get_map() or {}).values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()
        self._clapper.close()


def _write(connection: _Connection, flags: int) -> bool:
    """Whether nothing is left to write."""
    try:
        del connection.outgoing[: connection.socket.send(connection.outgoing, flags)]
    except BlockingIOError:
        pass
    except OSError:  # Reading will find the connection dead.
        connection.outgoing.clear()
    return not connection.outgoing


def _call(address: Message, number: int, seconds: float) -> socket.socket:
    hosts = address["hosts"]
    if address["everywhere"]:
        own = {each.address for each in network.outward()}
        # An address that we have too means this machine, or a bridge that every machine has.
        hosts = [_LOOPBACK] * (hosts[0] in own) + [host for host in hosts if host not in own]
    causes = []
    for host in hosts:
        with contextlib.ExitStack() as stack:
            try:
                place = host, address["port"]
                patience = seconds if len(hosts) == 1 else min(seconds, _CONNECT_SECONDS)
                sock = stack.enter_context(socket.create_connection(place, patience))
                sock.settimeout(seconds)
                sock.sendall(f"{address['key']} {number}\n".encode())
                if sock.recv(1) != _WELCOME:
                    raise ConnectionError("it hung up")
            except OSError as error:
                causes.append(f"{host} port {address['port']}: {error}")
            else:
                stack.pop_all()
                return sock
    raise ConnectionError("; ".join(causes))


def _after_fork() -> None:
    """A child, such as a DataLoader's worker, would keep the connections of a dead rank open."""
    for board in list(_boards):
        board._lock = threading.RLock()
        board._drop_everything()


os.register_at_fork(after_in_child=_after_fork)
