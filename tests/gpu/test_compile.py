"""Compiled blocks and models on real GPUs, where weights arrive on other streams."""

import pytest

from tests.support.gpus import full_except, on_gpus
from tests.training import compiling
from tests.training.compiling import Way, same_as_ddp

pytestmark = pytest.mark.gpu
MODES = ["parameters", "replicated, overlap", "optimizer, overlap", "mixed"]
WAYS = {
    "blocks": Way(compiling.block_method, False, evaluates=False),
    "checkpointed blocks": Way(compiling.block_wrapper, True, reentrant=False),
    "model": Way(compiling.model_wrapper, False, evaluates=False),
    "split model": Way(compiling.model_method, False, width=512, evaluates=False),
}


def _compare(rank, world, device, name):
    first, *rest = same_as_ddp(rank, world, WAYS[name], MODES, device)
    assert first == 1 + WAYS[name].evaluates and not any(rest)


@pytest.mark.parametrize("name", full_except(["blocks", "model"], WAYS))
def test_same_result_as_ddp(name):
    on_gpus("nccl", _compare, name)
