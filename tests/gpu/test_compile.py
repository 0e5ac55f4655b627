"""Compiled blocks and models on real GPUs, where weights arrive on other streams."""

import functools
import sys
from unittest import mock

import pytest
import torch

import fusedcomm as fc
from fusedcomm import _torch
from fusedcomm.planning.cost import baselines
from fusedcomm.training.autotune import profiling
from tests.support.gpus import full_except, on_gpus
from tests.training import compiling
from tests.training.compiling import Way, same_as_ddp
from tests.training.harness import assert_same, outcome
from tests.training.hooks import test_pieces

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


def _pieces(rank, world, device):
    test_pieces.check(rank, world, "aot_eager", device)


def test_each_piece_waits_for_its_own_weights():
    on_gpus("nccl", _pieces)


def _with_graphs(run, how, zero_first):
    """A batch of a new size, in step 6, makes torch free what the last step's graphs returned."""
    torch.manual_seed(0)
    plain = compiling.Stack().to(run.device)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.5)
    model = run.wrap(plain, optimizer)
    if run.options is not None:
        compiling.block_method(plain, dynamic=False, **how)
    for step in range(8):
        torch.compiler.cudagraph_mark_step_begin()
        if zero_first:
            optimizer.zero_grad()
        loss = model(run.batch(step, 4 + (step == 6), 6)).square().mean()
        if not zero_first:
            optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert run.options is None or _torch.replays_graphs(run.device)


def _by_layer(profile, **_):
    """In the order of use, so that a block's average is unpacked after earlier graphs have run."""
    layers = baselines.per_layer(profile.parameters, "all_reduce")
    return fc.Plan("none", profile.parameters, tuple(reversed(layers)))


def _compare_graphs(rank, world, device, how):
    expected, _ = outcome(
        lambda run: _with_graphs(run, how, True), rank, world, None, device=device
    )
    for zero_first in True, False:
        loop = functools.partial(_with_graphs, how=how, zero_first=zero_first)
        with mock.patch.object(profiling, "search", _by_layer):
            actual, said = outcome(loop, rank, world, {"overlap_forward": True}, device=device)
        assert_same(actual, expected)
        assert not said


@pytest.mark.parametrize(
    "how",
    [{"backend": "cudagraphs"}, {"mode": "reduce-overhead"}],
    ids=["graphs", "inductor"],
)
def test_blocks_that_run_as_cuda_graphs_keep_the_overlap(how):
    if "mode" in how and "standin" in sys.modules:
        pytest.skip("the stand-in does not know the PTX of Inductor's kernels")
    on_gpus("nccl", _compare_graphs, how)
