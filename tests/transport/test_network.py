"""Ranks find each other though the host's name resolves to loopback, or to nothing."""

import ctypes
import os
import shutil
import socket
import subprocess
import time

import pytest

import fusedcomm as fc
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
        with open(f"/proc/{other}/ns/net") as network:
            assert libc.setns(network.fileno(), _NEW_NETWORK) == 0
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
