"""The loops that CI runs on simulated streams, on real GPUs."""

import pytest
import torch
from torch import nn

from tests.support.gpus import ARRANGEMENTS, full_except, on_gpus
from tests.training.clipping_loops import CLIPPING
from tests.training.harness import MODES, Net, compare
from tests.training.loops import LOOPS, Loop

pytestmark = pytest.mark.gpu
CHOSEN = [
    "fused_adamw",
    "our_clipping",
    "accumulation",
    "unused_on_one_rank",
    "tied_frozen_and_attention",
    "buffers_channels_last_and_evaluation",
    "collectives_of_the_program",
    "reentrant_checkpoints",
    "reads_from_other_contexts",
    "autocast_and_scaler",
]


def sync_batch_norm(run):
    def make():
        return nn.Sequential(Net(), nn.SyncBatchNorm(3), nn.Linear(3, 3))

    run.train(*run.build(make, lambda ps: torch.optim.SGD(ps, 0.1)))


CASES = {name: LOOPS[name] for name in CHOSEN}
CASES["sync_batch_norm"] = Loop(sync_batch_norm, list(MODES), 1e-5, {})


def _compare(rank, world, device, name):
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False
    compare(rank, world, CASES[name], seed=list(CASES).index(name), device=device)


@pytest.mark.parametrize("name", CASES)
def test_same_result_as_ddp(name):
    on_gpus("nccl", _compare, name)


def _compare_clipping(rank, world, device, name):
    compare(rank, world, CLIPPING[name], seed=list(CLIPPING).index(name), device=device)


@pytest.mark.parametrize("name", full_except(["by_norm", "by_hand", "scaled_and_fused"], CLIPPING))
def test_clipping_keeps_the_overlap(name):
    on_gpus("nccl", _compare_clipping, name)


@pytest.mark.parametrize("name", full_except(["fused_adamw"], CASES))
@pytest.mark.parametrize("arrangement", [each for each in ARRANGEMENTS if each != "nccl"])
def test_on_a_shared_gpu(arrangement, name):
    on_gpus(arrangement, _compare, name)
