import re
import subprocess
import sys

import pytest

from tests.support import ranks

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["alone", "torchrun"])
def test_the_demo_trains_and_the_ranks_agree(launcher):
    command = [sys.executable, *launcher, "-m", "fusedcomm", "demo", "--steps", "18"]
    environment = ranks.environment(CUDA_VISIBLE_DEVICES="")
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Path: ATen and gloo") == 1
    assert "with 2 ranks" in done.stdout
    assert "Ranks agree" in done.stdout
    first, last = map(float, re.search(r"Loss: (\S+) -> (\S+)", done.stdout).groups())
    assert last < first - 1
    assert last == pytest.approx(float(re.search(r"ends at (\S+)", done.stdout)[1]), abs=0.002)
