"""QLoRA's shards on two devices, with bitsandbytes' plain operators in place of its kernels."""

import importlib.util
import sys
import types

import pytest
import torch

from tests.support.gpus import on_gpus


def _like_ddp(rank, world, device):
    kernels = "bitsandbytes.backends.cuda.ops"
    sys.modules[kernels] = types.ModuleType(kernels)
    from tests.training.facades.test_four_bit import like_ddp

    torch.compiler.set_stance("force_eager")  # They would call Inductor, whose PTX cannot run here.
    like_ddp(rank, world, recomputes=True, compiled=False, device=device)


@pytest.mark.full
@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs bitsandbytes")
def test_adapters_come_out_as_under_ddp():
    on_gpus("nccl", _like_ddp)
