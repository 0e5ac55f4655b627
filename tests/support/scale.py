"""Counts what set-up costs each rank: on real processes, and on threads of one process.

Usage: python -m tests.support.scale processes|threads RANKS...
"""

import contextlib
import os
import socket
import statistics
import struct
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch import nn

import fusedcomm as fc
from fusedcomm.runtime.program_order import ProgramOrderQueue
from fusedcomm.runtime.session import Session
from fusedcomm.transport.backends.gloo_groups import _polite_threads
from fusedcomm.transport.control import detector, rendezvous, star
from fusedcomm.transport.peers import Peers
from tests.support import ranks

LAYERS = 150  # Their description, which the ranks compare, is about 20 kB.


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def bytes_to_and_from(port):
    """By the kernel's count, over this process's connections to that port."""
    total = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(name))) as each:
                if each.family != socket.AF_UNIX and each.getpeername()[1] == port:
                    info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                    total += sum(struct.unpack_from("QQ", info, 120))  # Acknowledged, received.
    return total


def _set_up(rank, world, port):
    os.environ.update(ranks.launch_variables(rank, world, port))
    before = descriptors()
    with _polite_threads():
        fc.init(backend="gloo")
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(LAYERS)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    fc.parallelize(model, optimizer, "optimizer")
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    fc.barrier()
    return bytes_to_and_from(port), descriptors() - before


def on_processes(world):
    """Each rank's bytes through the store, and new descriptors, after fc.init, fc.parallelize, a
    sharded step and fc.barrier over gloo."""
    return list(zip(*ranks.run(world, _set_up, ranks.free_port(), backend=None, deadline=300)))


class Shared(dict):
    """What torch's stores do. Unlike theirs, its calls do not hand Python's lock around."""

    lock = threading.Lock()

    def set(self, key, value):
        self[key] = value.encode()

    def add(self, key, amount):
        with self.lock:
            self[key] = self.get(key, 0) + amount
            return self[key]

    def check(self, keys):
        return all(key in self for key in keys)

    def compare_set(self, key, absent, value):
        return self.setdefault(key, value.encode())


class Store:
    """A rank's view of a shared store, which counts the bytes of keys and values."""

    def __init__(self, shared, counts, prefix=""):
        self.shared, self.counts, self.prefix = shared, counts, prefix

    def __getattr__(self, method):
        def call(keys, *values):
            many = isinstance(keys, list)
            keys = [self.prefix + key for key in keys] if many else self.prefix + keys
            result = getattr(self.shared, method)(keys, *values)
            self.counts["bytes"] += len(repr((keys, values, result)))
            return result

        return call


class Group:
    def __init__(self, shared):
        self.counts = {"bytes": 0}
        self.store = Store(shared, self.counts)

    def get_group_store(self):
        return self.store


class NcclPeers(Peers):
    def global_ranks(self):
        return range(self.world)

    def backends(self):
        return {"cpu": "gloo", "cuda": "nccl"}


class Board:
    """A Switchboard without sockets. Each line stands for a descriptor."""

    everyone, lock, here = [], threading.Lock(), threading.local()

    def __init__(self, name, deliver, callers, local):
        self.rank, self.deliver, self.lines = self.here.rank, deliver, {}
        with self.lock:
            self.address = {"board": len(self.everyone), "as long as a real one": "x" * 70}
            self.everyone.append(self)

    def peers(self):
        return list(self.lines)

    def dial(self, peer, own, address, seconds):
        other = self.everyone[address["board"]]
        self.lines[peer], other.lines[own] = (other, own), (self, peer)
        self.post(other.deliver, own, {})

    def send(self, peers, message, hurry=True):
        for other, own in filter(None, map(self.lines.get, peers)):
            self.post(other.deliver, own, message)

    def close(self, patience=0):
        self.send = lambda *_, **__: None


def on_threads(world):
    """The same two counts, of a Session beside NCCL that is made, holds a meeting and closes.

    Call it in a process of its own.
    """
    shared, terms = Shared(), [(f"layer {n}", "x" * 120) for n in range(LAYERS)]
    sys.setswitchinterval(1)  # Or thousands of threads do little but ask for Python's lock.
    groups = [Group(shared) for _ in range(world)]

    def live(rank):
        Board.here.rank = rank
        session = Session(NcclPeers(groups[rank], rank, world), 600.0, terms)
        session.start(replay := ProgramOrderQueue(session))
        assert replay.barrier("the start", rank).value == world - 1
        return session

    def prefixed(prefix, store):
        return Store(shared, store.counts, f"{prefix}/")

    with (
        ThreadPoolExecutor(1) as post,
        mock.patch.multiple(Board, everyone=[], post=post.submit, create=True),
        mock.patch.object(star, "MessageBus", Board),
        mock.patch.object(detector, "MessageBus", Board),
        # This store cannot freeze, so a call to it needs no thread of its own.
        mock.patch.object(rendezvous, "within", lambda seconds, call: call()),
        mock.patch.object(detector, "within", lambda seconds, call: call()),
        mock.patch.object(rendezvous, "dist", types.SimpleNamespace(PrefixStore=prefixed)),
        ThreadPoolExecutor(world) as pool,
    ):
        list(pool.map(Session.close, list(pool.map(live, range(world)))))
        lines = [0] * world
        for board in Board.everyone:
            lines[board.rank] += len(board.lines)
            board.close()
    return [group.counts["bytes"] for group in groups], lines


def _on_threads(rank, world, threads):
    return on_threads(threads)


def main():
    print("Ranks; then bytes, and descriptors: the median rank, the most of ranks 1 and up, rank 0")
    for world in map(int, sys.argv[2:]):
        if sys.argv[1] == "processes":
            counts = on_processes(world)
        else:
            [counts] = ranks.run(1, _on_threads, world, backend=None, deadline=300)
        print(world, *((statistics.median_low(c), max(c[1:]), c[0]) for c in counts), flush=True)


if __name__ == "__main__":
    main()
