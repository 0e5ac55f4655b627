"""The manual's examples run when there is a device."""

import os
import re

import pytest
import torch

from tests.support.gpus import full_except, on_gpus
from tests.test_docs import RUNNABLE

CHOSEN = [page for page in RUNNABLE if page.name != "start.md"]  # Its model is large.


def _page(rank, world, device, page, folder):
    os.chdir(folder)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, str(page), "exec"), names)
    torch.cuda.synchronize()


@pytest.mark.parametrize("page", full_except(CHOSEN, RUNNABLE), ids=lambda page: page.name)
def test_the_manual_with_a_gpu_in_sight(page, tmp_path):
    on_gpus("nccl", _page, page, tmp_path)
