"""The narrow wires and the levels, on real GPUs."""

import pytest
import torch

from tests.codecs.test_mixed_wires import each_on_its_wire
from tests.codecs.test_quantized_collectives import INT4, INT8, every_call, hook_beside_plain_ddp
from tests.codecs.test_quantized_training import FEEDBACK, INT4_FEEDBACK
from tests.support.gpus import full_except, on_gpus, run_placed
from tests.training import wires
from tests.training.autotune.test_levels import CLIPPED, GROUPS, NODES

pytestmark = pytest.mark.gpu
MODES = ["replicated, overlap", "optimizer, overlap", "parameters"]


def _calls(rank, world, device):
    for wire in (INT8, INT4):
        every_call(rank, world, wire, device=device)
    hook_beside_plain_ddp(rank, world, device)


@pytest.mark.parametrize("arrangement", full_except(["nccl"], ["nccl", "gloo on one GPU"]))
def test_the_calls_and_the_hook(arrangement):
    on_gpus(arrangement, _calls)


def _training(rank, world, device, loop, options, modes):
    torch.backends.cudnn.allow_tf32 = False
    wires.compare(rank, world, loop, options, modes, seed=2, device=device)


@pytest.mark.parametrize("loop", full_except([CLIPPED], wires.LOOPS))
def test_training(loop):
    on_gpus("nccl", _training, loop, FEEDBACK, MODES)


def _narrower(rank, world, device):
    _training(rank, world, device, CLIPPED, INT4_FEEDBACK, MODES[1:2])
    each_on_its_wire(rank, world, MODES[:1], device)


def test_int4_and_a_wire_for_each_parameter():
    on_gpus("nccl", _narrower)


@pytest.mark.full
def test_training_over_gloo():
    on_gpus("gloo on one GPU", _training, CLIPPED, FEEDBACK, MODES)


def _on_four(rank, world, device, cases):
    for options, modes in cases:
        _training(rank, world, device, CLIPPED, options, modes)


LEVELS = {
    "some": [({**NODES, **FEEDBACK}, MODES[:1]), (GROUPS, MODES[1:2])],
    "nodes": [(NODES, MODES), ({**NODES, **FEEDBACK}, MODES[1:])],
    "int4": [({**NODES, **INT4_FEEDBACK}, MODES[:2]), ({**GROUPS, **INT4}, MODES[2:])],
    "groups": [(GROUPS, MODES[2:]), ({**GROUPS, **FEEDBACK}, MODES[1:])],
}


@pytest.mark.parametrize("name", full_except(["some"], LEVELS))
def test_levels(name):
    if torch.cuda.device_count() < 4 and torch.cuda.nccl.version() < (2, 30):
        pytest.skip("two ranks on one GPU need NCCL 2.30")
    gpus = [rank % torch.cuda.device_count() for rank in range(4)]
    run_placed(gpus, "cpu:gloo,cuda:nccl", _on_four, LEVELS[name], deadline=300)
