"""The probe on a simulated link, whose clocks are virtual."""

import math
import time
import types
from unittest import mock

import pytest
import torch

from fusedcomm.runtime import probe
from fusedcomm.transport import streams

CPU = torch.device("cpu")
LAUNCH, POLL, STALL = 80e-6, 150e-6, 0.05


class Link:
    """A session, a device and a link. Each algorithm and range of sizes stalls at its first use."""

    timeout = 60

    def __init__(self, bytes_per_second, latency, has_streams, ranges):
        self.peers = types.SimpleNamespace(rank=0, world=4)
        self.host = self.free = self.stream = 0.0
        self.cost = lambda nbytes: latency + nbytes / bytes_per_second
        self.has_streams, self.ranges, self.connected = has_streams, ranges, set()

    def ticket(self, session, collective, label):
        ticket = types.SimpleNamespace(collective=collective)
        ticket.wait_complete = lambda: self._hold_host(ticket.end + POLL * self.has_streams)
        hold = self._hold_stream if self.has_streams else self._hold_host
        ticket.wait = lambda: hold(ticket.end)
        return ticket

    def launch(self, ticket):
        kind, local, rows, *_ = ticket.collective
        nbytes = (local if rows is None else rows).nbytes
        algorithm = kind, int(math.log(nbytes, self.ranges))
        self.host += LAUNCH + STALL * (algorithm not in self.connected)
        self.connected.add(algorithm)
        ticket.end = self.free = max(self.free, self.stream, self.host) + self.cost(nbytes)

    def Event(self, enable_timing):
        event = types.SimpleNamespace(at=max(self.stream, self.host), record=lambda stream: None)
        event.query = lambda: self.host >= event.at
        event.elapsed_time = lambda later: 1e3 * (later.at - event.at)
        return event

    def current_stream(self, device):
        return None

    def _hold_host(self, until):
        self.host = max(self.host, until)

    def _hold_stream(self, until):
        self.stream = max(self.stream, until)


@pytest.mark.parametrize("ranges", [2, 16], ids=["every size stalls", "some do"])
@pytest.mark.parametrize(
    ("kind", "bytes_per_second", "latency", "has_streams"),
    [
        ("all_reduce", 210e9, 20e-6, True),
        ("all_gather", 400e9, 10e-6, True),
        ("reduce_scatter", 3e9, 100e-6, True),
        ("all_reduce", 2e9, 300e-6, False),
        ("all_gather", 30e6, 1e-3, False),
    ],
)
def test_it_finds_the_bandwidth_despite_stalls(
    kind, bytes_per_second, latency, has_streams, ranges
):
    link = Link(bytes_per_second, latency, has_streams, ranges)
    most = probe.MOST_BYTES if has_streams else probe._MOST_CPU_BYTES
    with (
        mock.patch.multiple(probe, FlatWork=link.ticket, _MOST_CPU_BYTES=most),
        mock.patch.object(streams, "runtime", lambda device: link if has_streams else None),
        mock.patch.object(time, "perf_counter", lambda: link.host),
        mock.patch.object(torch, "zeros", torch.empty),  # Its pages are never touched.
    ):
        speed = probe.measure(link, CPU, kind)
    assert speed.bytes_per_second == pytest.approx(bytes_per_second, rel=0.1)
    assert latency <= speed.latency <= 1.1 * (latency + LAUNCH)
