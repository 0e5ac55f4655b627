"""Residuals, local gradients and an optimizer's own moves, on real GPUs."""

import pytest

from tests.codecs.test_residuals import spikes
from tests.support.gpus import on_gpus
from tests.training.grads.test_local import ALIKE, BY_ID, as_one_process
from tests.training.harness import MODES, assert_same, outcome
from tests.training.optim import test_kept_state
from tests.training.optim.test_foreign_optimizers import schedule_free

pytestmark = pytest.mark.gpu


def _gradients(rank, world, device):
    spikes(rank, world, device, ["replicated, overlap"])
    as_one_process(rank, world, BY_ID, ["all"], ["replicated, overlap", "parameters"], device)
    as_one_process(rank, world, ALIKE, ["two calls"], ["optimizer, overlap"], device)


def test_residuals_and_local_gradients():
    on_gpus("nccl", _gradients)


def _kept_state(rank, world, device):
    test_kept_state.check(rank, world, device=device)


def test_kept_state_dicts():
    on_gpus("nccl", _kept_state)


def _schedule_free(rank, world, device):
    expected, actual = (
        outcome(schedule_free, rank, world, options, device=device)[0]
        for options in (None, MODES["optimizer, overlap"])
    )
    assert_same(actual, expected, 1e-4)


def test_a_schedule_free_optimizer():
    pytest.importorskip("pytorch_optimizer")
    on_gpus("nccl", _schedule_free)
