"""Each counter that a test expects to stay at zero does move when it should."""

import pytest
import standin
import torch

from tests.support.gpus import on_gpus


def _ones():
    return torch.ones(3, device="cuda")


def _more_memory():
    torch.cuda.empty_cache()
    torch.empty(64 << 20, dtype=torch.uint8, device="cuda")


CAUSES = {
    "item": ("sync", lambda: _ones().sum().item()),
    "nonzero": ("sync", lambda: _ones().nonzero()),
    "upload": ("sync", lambda: torch.ones(3).cuda()),
    "event": ("sync", lambda: torch.cuda.current_stream().record_event().synchronize()),
    "download": ("blocking copy", lambda: torch.empty(3).copy_(_ones(), non_blocking=True)),
    "device memory": ("malloc", _more_memory),
    "pinned memory": (
        "host alloc",
        lambda: torch.empty(33 << 20, dtype=torch.uint8, pin_memory=True),
    ),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_it_is_counted(cause):
    counter, function = CAUSES[cause]
    before = standin.counters()[counter]
    function()
    assert standin.counters()[counter] > before


def _stray(rank, world, device):
    before = standin.contexts()
    torch.ones(1, device="cuda:0")
    return before, standin.contexts()


def test_a_context_on_another_device_is_seen():
    assert on_gpus("nccl", _stray) == [([0], [0]), ([1], [0, 1])]
