"""Jobs that torchrun restarts end with the weights of an undisturbed run."""

import json
import os
import re
import runpy
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import fusedcomm as fc
from tests.checkpoint import chaos, reference
from tests.support import ranks
from tests.training.harness import quick_plans

EXAMPLE = ranks.ROOT / "examples" / "restarts.py"


def _python(*arguments):
    environment = ranks.environment(CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_one_seeded_fault_of_each_kind():
    cases = list(map(json.loads, _python("-m", chaos.__name__, 2, 0, 5).splitlines()))
    assert all(case["passed"] for case in cases)
    assert {case["kind"] for case in cases} == set(chaos.KINDS)
    assert {case["phase"] for case in cases} == set(chaos.PHASES)


def test_the_fault_strikes_though_an_earlier_life_has_ended_by_itself(tmp_path):
    """As by a timeout on an overloaded machine. The next life used to resume, past the fault."""
    case, real = chaos.Case("raise", "save", 0, 4, 0.0, "parameters", False, True), reference.loss

    def loss(model, step, rank):
        if step == 4:
            raise TimeoutError
        return real(model, step, rank)

    with quick_plans(), mock.patch.object(signal, "signal"):
        with mock.patch.object(reference, "loss", loss), pytest.raises(TimeoutError):
            chaos.train(case, 0, tmp_path)
        with pytest.raises(chaos.Fault):
            chaos.train(case, 0, tmp_path)
    assert (tmp_path / "struck").exists() and (tmp_path / "lives").read_text() == "."


def _undisturbed(rank, world, port, *arguments):
    os.environ.update(ranks.launch_variables(rank, world, port), CUDA_VISIBLE_DEVICES="")
    sys.argv[1:] = map(str, arguments)
    with quick_plans():
        return fc.state_dict(runpy.run_path(str(EXAMPLE))["model"])


def test_the_example_survives_the_loss_of_a_worker(tmp_path):
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    flags += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    said = _python("-m", "torch.distributed.run", *flags, EXAMPLE, tmp_path / "hit", "--die-at=17")
    assert re.search("resuming after 1[67] steps", said), said  # The last routine save had 10.
    expected = ranks.run(2, _undisturbed, ranks.free_port(), tmp_path / "calm", backend=None)[0]
    model = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 1))
    assert fc.load_checkpoint(tmp_path / "hit", fc.parallelize(model, None)[0]) == {"step": 40}
    torch.testing.assert_close(fc.state_dict(model), expected)
