"""The commands and the examples, started as a user starts them, with nothing mocked."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import ranks
from tests.support.examples import TORCHRUN
from tests.support.gpus import full_except

STEPS = 6  # The first few observe the model, and the rest follow a plan.


@pytest.fixture
def python(tmp_path):
    """Runs Python, and checks that each of two ranks used Triton and NCCL, on its own device."""

    def run(*arguments, steps=1):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=ranks.ROOT,
            env=ranks.environment(STANDIN_REPORTS=str(tmp_path)),
            capture_output=True,
            text=True,
            timeout=ranks.DEADLINE,
        )
        print(f"\n{done.stdout}")
        assert done.returncode == 0, done.stderr
        reports = [json.loads(file.read_text()) for file in tmp_path.iterdir()]
        assert sorted(report["contexts"] for report in reports) == [[0], [1]]
        for report in reports:
            assert report["triton"] >= steps and report["nccl"] >= steps and not report["fault"]
        return done.stdout

    return run


def test_check(python):
    said = python("-m", "fusedcomm", "check", "--ranks=2")
    assert "All checks passed." in said and "not checked" not in said


def test_the_demo_ends_with_the_weights_of_ddp(python):
    said = python("-m", "fusedcomm", "demo", "--ranks=2", "--steps=12", steps=12)
    assert "Path: Triton and NCCL, on cuda" in said and "Ranks agree" in said
    assert "Largest difference from DDP's weights: 0\n" in said
    first, last = map(float, re.search(r"Loss: (\S+) -> (\S+)", said).groups())
    assert last < first - 1


SMALL = {
    "resnet50.py": ["--model=shufflenet_v2_x0_5", "--classes=10", "--size=32", "--batch=4"],
    "distilgpt2.py": ["--width=32", "--batch=2"],
}
EXAMPLES = [(script, shard) for script in SMALL for shard in ("none", "optimizer", "parameters")]
CHOSEN = [("resnet50.py", "none"), ("distilgpt2.py", "parameters")]


@pytest.mark.parametrize("case", full_except(CHOSEN, EXAMPLES), ids=" ".join)
def test_an_example(python, case):
    script, shard = case
    flags = [*SMALL[script], f"--shard={shard}", f"--steps={STEPS}"]
    said = python(*TORCHRUN, f"examples/{script}", *flags, steps=STEPS)
    assert len(re.findall(r"loss \d+\.\d+", said)) == STEPS
