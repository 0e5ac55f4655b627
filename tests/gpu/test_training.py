"""The loops that CI runs on simulated streams, on real GPUs."""

import pytest
import torch
from torch import nn

from tests.support.gpus import ARRANGEMENTS, on_gpus
from tests.training.harness import MODES, Net, compare
from tests.training.loops import LOOPS, Loop

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("arrangement", ARRANGEMENTS)]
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


def _loops(rank, world, device):
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False
    loops = [LOOPS[name] for name in CHOSEN] + [Loop(sync_batch_norm, list(MODES), 1e-5, {})]
    for seed, loop in enumerate(loops):
        compare(rank, world, loop, seed=seed, device=device)


def test_same_result_as_ddp(arrangement):
    on_gpus(arrangement, _loops)
