"""The commands on real GPUs."""

import subprocess
import sys

import pytest

from tests.cli.running import joined, on_rank
from tests.support import ranks
from tests.support.gpus import ARRANGEMENTS, on_gpus

pytestmark = pytest.mark.gpu


def run(arrangement, *argv):
    done = joined(on_gpus(arrangement, on_rank, [*argv, "--json"]))
    assert done.status == 0, done.err
    assert done.json["environment"]["device"] == "cuda"
    assert done.json["environment"]["backend"] == ("gloo" if "gloo" in arrangement else "NCCL")
    return done.json["rows"]


@pytest.mark.full
def test_check():
    command = [sys.executable, "-m", "fusedcomm", "check"]
    done = subprocess.run(
        command, env=ranks.environment(), capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Path:      Triton\n" in done.stdout


@pytest.mark.parametrize("arrangement", ["nccl", "nccl on one GPU"])
def test_check_over_nccl(arrangement):
    assert {row["status"] for row in run(arrangement, "check", "--quick")} == {"ok"}


@pytest.mark.full
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_fusion(arrangement):
    rows = run(arrangement, "bench", "fusion", "--quick", "--rounds", "1")
    assert {row["wrong"] for row in rows} == {0}
    assert any(row["method"] == "coalesced" for row in rows) == ("nccl" in arrangement)


def test_pack_tells_host_time_from_device_time():
    rows = run("nccl", "bench", "pack", "--quick", "--model", "resnet50")
    assert all(row["correct"] and 0 < row["device_seconds"] != row["host_seconds"] for row in rows)


@pytest.mark.full
@pytest.mark.parametrize("arrangement", ["nccl", "gloo on one GPU"])
def test_train(arrangement):
    rows = run(arrangement, "bench", "train", "--quick")
    assert [row["loss"] for row in rows] == pytest.approx([rows[0]["loss"]] * len(rows), rel=1e-3)
    assert all(row["peak_bytes"] > 0 for row in rows)
