"""Which addresses the ranks use, also where the host's name resolves to loopback or to nothing."""

import ctypes
import os
import shutil
import socket
import subprocess
import time
from unittest import mock

import pytest
import torch.distributed as dist

import fusedcomm as fc
from fusedcomm.runtime.connections import Connections
from fusedcomm.transport.control import network
from tests.support import ranks
from tests.training.test_blame import check, error_of, prepare

NAMES = ["localhost", "nowhere.invalid"]
_NEW_NETWORK, _NEW_HOST_NAME = 0x40000000, 0x04000000


def skip_without_namespaces():
    cable = "ip link add name one type veth peer name other"
    trial = ["unshare", "--net", "--uts", *cable.split()]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("it needs ip, and the right to make namespaces")


def _ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def _meet(folder, name, rank):
    """Returns the other rank's process."""
    (folder / f"{name}.{rank}.{os.getpid()}").touch()
    while not (found := list(folder.glob(f"{name}.{1 - rank}.*"))):
        time.sleep(0.01)
    return found[0].suffix[1:]


def become_a_machine(rank, folder, name, apart=True):
    """One of two, joined by a cable and to nothing else. Unless `apart`, they share one end."""
    libc = ctypes.CDLL(None)
    assert libc.unshare(_NEW_NETWORK | _NEW_HOST_NAME) == 0
    socket.sethostname(name)
    other = _meet(folder, "alone", rank)
    if rank == 0:
        _ip("link add name eth0 type veth peer name eth1" + f" netns {other}" * apart)
    _meet(folder, "joined", rank)
    if rank and not apart:
        with open(f"/proc/{other}/ns/net") as theirs:
            assert libc.setns(theirs.fileno(), _NEW_NETWORK) == 0
    _ip("link set lo up", f"address add 192.0.2.{rank + 1}/24 dev eth{rank}")
    _ip(f"link set eth{rank} up")
    _meet(folder, "up", rank)
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ.update(ranks.launch_variables(rank, 2, 29500), MASTER_ADDR="192.0.2.1")


def _train(rank, world, folder, name):
    become_a_machine(rank, folder, name)
    fc.init(backend="gloo", timeout=60)
    step = prepare(rank, world, "optimizer", timeout=60)
    if rank == 0:
        ranks.die()
    check([None, error_of(step)], "optimizer", 0, "has died")


@pytest.mark.parametrize("name", NAMES)
def test_two_machines_train_and_name_a_fault(name, tmp_path):
    skip_without_namespaces()
    ranks.run(2, _train, tmp_path, name, lost=[0], backend=None)


def _with_a_dead_cable(rank, world):
    assert ctypes.CDLL(None).unshare(_NEW_NETWORK) == 0
    for name, number in ("ib0", 1), ("eth0", 2):
        _ip(f"link add name {name} type veth peer name far{number}")
        _ip(f"address add 192.0.2.{number}/32 dev {name}", f"link set {name} up")
    _ip("link set far2 up", "address add 192.0.2.3/32 dev eth0 label eth0:1")
    del os.environ["GLOO_SOCKET_IFNAME"]
    while not network.outward()[0].running:  # The kernel notes a carrier a moment later.
        time.sleep(0.01)
    return network.outward(), network.for_gloo()


def test_an_interface_without_a_carrier_is_passed_over():
    skip_without_namespaces()
    [(found, for_gloo)] = ranks.run(1, _with_a_dead_cable, backend=None, deadline=20)
    assert [each[:2] for each in found] == [("eth0", "192.0.2.2"), ("eth0:1", "192.0.2.3")]
    assert for_gloo == found[0]


def _listens(rank, world, port, launched):
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ.update(launched)
    hosts, create = [], socket.create_server
    store = dist.TCPStore("127.0.0.1", port, world, rank == 0)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world)

    def on_loopback(address, **options):
        hosts.append(address[0])
        return create(("127.0.0.1", 0))

    elsewhere = [network.Interface("eth0", "127.0.0.1")]
    with (
        mock.patch.object(socket, "create_server", on_loopback),
        mock.patch.object(network, "outward", lambda: elsewhere),
        mock.patch.object(Connections, "gloo"),  # Its own choice of address is not at issue.
        fc.Scheduler(timeout=60) as s,
    ):
        connections = s._session._connections.control._board._connections.values()
        for each in connections:
            assert each.socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert each.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) < 350
        assert connections
        fc.barrier()
    return set(hosts)


@pytest.mark.parametrize(
    ("local_world", "host"), [("", "127.0.0.1"), ("2", "127.0.0.1"), ("1", "")], ids=repr
)
def test_connections_are_kept_alive_and_a_job_on_one_machine_listens_on_loopback(local_world, host):
    launched = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": local_world}
    assert ranks.run(2, _listens, ranks.free_port(), launched, backend=None) == [{host}] * 2
