"""Embedding tables by rows, and sparse gradients, on real GPUs."""

import pytest

from tests.support.gpus import full_except, on_gpus
from tests.training.schedule.test_tables import VARIANTS, check, check_sparse

pytestmark = pytest.mark.gpu


def _rows(rank, world, device, tied, variants):
    check(rank, world, tied, ["replicated, overlap"], device=device, variants=variants)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("count", full_except([1], [1, len(VARIANTS)]))
def test_rows(tied, count):
    on_gpus("nccl", _rows, tied, VARIANTS[3:][:count])


def _sparse(rank, world, device):
    check_sparse(rank, world, ["replicated, overlap"], device=device)


def test_sparse_gradients():
    on_gpus("nccl", _sparse)
