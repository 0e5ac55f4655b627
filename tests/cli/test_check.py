import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from fusedcomm.buffers import path
from fusedcomm.buffers.copier import Copier
from fusedcomm.collectives import blocking
from fusedcomm.measure import checks, environment, network
from fusedcomm.training.comm.reduce import Reduce
from tests.cli.running import run
from tests.support import ranks

COMMAND = [sys.executable, "-m", "fusedcomm"]


def test_every_check_passes_on_three_ranks():
    done = run("check", "--json", world=3)
    assert (done.status, done.err) == (0, "")
    assert [row["status"] for row in done.json["rows"]] == ["ok"] * 27
    assert done.json["environment"]["ranks"] == 3


def _spoil_rank_1(rank):
    unpack = Copier.unpack

    def spoiled(self, tensors, flat, *arguments):
        unpack(self, tensors, flat, *arguments)
        if flat.dtype == torch.bfloat16:
            tensors[1][0] += 1

    if rank == 1:
        Copier.unpack, environment.__version__ = spoiled, "0.0"


def test_a_fault_of_one_rank_is_named():
    done = run("check", "--quick", spoil=_spoil_rank_1)
    versions, kernel = done.err.splitlines()
    assert done.status == 1 and "Found 2 faults." in done.out
    assert "0.0 on rank 1" in versions
    assert "float32 as bfloat16: unpack: 1 of" in kernel and kernel.endswith("on rank 1")


def _spoil_sharded_steps(rank):
    """With shard="parameters", the averages of vectors are too large by half."""
    send = Reduce.send

    def spoiled(self, gradients, *rest):
        wrong = self.params[0].placement == "parameters"
        send(self, [1.5 * g if wrong and g.dim() == 1 else g for g in gradients], *rest)

    Reduce.send = spoiled


def test_a_mode_that_does_not_give_the_weights_of_ddp_is_named():
    done = run("check", "--quick", spoil=_spoil_sharded_steps)
    assert done.status == 1 and "Found 1 fault." in done.out
    assert re.search(r"""training, shard="parameters": '0\.weight' is off DDP's by""", done.err)


def _break_broadcast(rank):
    blocking.broadcast = mock.Mock(side_effect=RuntimeError("connection closed"))


def test_a_collective_that_raises_still_leaves_a_report():
    done = run("check", "--quick", "--json", spoil=_break_broadcast)
    assert done.status == 1 and "rank 1: fc.broadcast: RuntimeError: connection closed" in done.err
    assert [row["status"] for row in done.json["rows"][-9:]] == ["ok", "fault", *["not run"] * 7]


def test_a_gpu_that_falls_back_is_a_fault_unless_that_was_chosen(monkeypatch):
    monkeypatch.setattr(path, "uses_triton", lambda device: False)
    check = checks.kernel_checks(torch.device("cuda", 0), quick=True)["path"]
    monkeypatch.delenv("FUSEDCOMM_KERNELS", raising=False)
    assert "Triton does not work" in check()
    monkeypatch.setenv("FUSEDCOMM_KERNELS", "aten")
    assert check() is None


def test_the_command_starts_its_own_ranks_and_is_quiet_when_piped():
    variables = ranks.environment(CUDA_VISIBLE_DEVICES="", NCCL_TOKEN="secret")
    command = [*COMMAND, "check", "--quick"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("All checks passed.") == 1 and "2 ranks on 1 machine" in done.stdout
    assert "\x1b" not in done.stdout and "secret" not in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ctrl_c_leaves_no_process_and_so_no_namespace():
    process = subprocess.Popen(
        [*COMMAND, "bench", "fusion", "--link", "1gbit", "--ranks", "2"],
        env=ranks.environment(CUDA_VISIBLE_DEVICES=""),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        limited = network.obstacle() is None
        assert ("1 Gbit/s" if limited else "loopback") in process.stdout.readline()
        time.sleep(0.2)
        children = []
        for entry in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                if int(entry.read_text().rpartition(")")[2].split()[1]) == process.pid:
                    children.append(entry.parent)
        assert len(children) == (4 if limited else 2)  # Ranks, and what holds their namespaces.
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=30)
    finally:
        process.terminate()
    assert process.returncode == 130 and "Traceback" not in err
    assert not any(map(os.path.exists, children))


def test_a_rank_that_has_loaded_triton_exits_quietly():
    """On a GPU every command loads it. Here only this one does, along with torch's compiler."""
    command = [*COMMAND, "bench", "train", "--quick", "--ranks=1", "--shard=none"]
    done = subprocess.run(
        command, env=ranks.environment(), capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert "leaked" not in done.stderr
