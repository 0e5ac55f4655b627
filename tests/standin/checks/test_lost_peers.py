"""A peer that dies or freezes in the middle of training gives an error, not a hang."""

import os
import re
import signal
import sys
import threading
import time
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from fusedcomm.training.api import training_state
from tests.support import ranks
from tests.training import wires
from tests.training.harness import MODES, Run, quick_plans


def _lose_a_peer(rank, world, mode, how):
    torch.cuda.set_device(rank)
    run = Run(rank, world, {**MODES[mode], "timeout": 10}, torch.device("cuda", rank))
    with quick_plans(0):
        model, optimizer = run.build()
        batch = run.batch(0)
        run.batch = lambda *_: batch  # An upload would block the host behind the lost collective.
        run.train(model, optimizer)
    torch.cuda.synchronize()
    fc.barrier()
    if rank:
        how()
    with pytest.raises(fc.FusedCommError) as caught:
        run.train(model, optimizer, steps=range(10**4))
    return str(caught.value)


@pytest.mark.parametrize("how", [ranks.die, pytest.param(ranks.freeze, marks=pytest.mark.full)])
@pytest.mark.parametrize("mode", ["replicated, overlap", "parameters"])
def test_the_error_names_the_peer(mode, how):
    said, _ = ranks.run(
        2, _lose_a_peer, mode, how, lost=[1], backend="cpu:gloo,cuda:nccl", deadline=120
    )
    assert re.search(r"ranks? \[?1\b", said), said


def _as_a_program(rank, world, program, folder):
    """Run it in a child that ends as a script does. Returns its status, and what it has printed."""
    log = folder / f"log{rank}"
    if (child := os.fork()) == 0:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
        signal.alarm(90)  # Far sooner than torch's watchdog.
        try:
            program(rank, world, folder)
        except BaseException as error:
            traceback.print_exc()
            refusal = RuntimeError("as in Python 3.12, no thread starts at exit")
            threading.Thread.start = mock.Mock(side_effect=refusal)
            ranks.exit_over(error)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), log.read_text()


def _join(rank, world, folder):
    os.environ.update(ranks.launch_variables(rank, world, (folder / "port").read_text()))
    return fc.init()


def _started(rank, world, folder, **options):
    """A model in training, whose last rank has just died."""
    run = Run(rank, world, {"timeout": None, **options}, _join(rank, world, folder))
    with quick_plans(0), wires.in_two_levels():
        model, optimizer = run.build()
        run.train(model, optimizer, steps=range(5))
    batch = run.batch(0)
    torch.cuda.synchronize()
    if rank < world - 1:
        model(batch).sum().backward()
        optimizer.step()
    dist.all_reduce(torch.ones(1))
    if rank == world - 1:
        ranks.die()
    return model


def _reads_a_weight(rank, world, folder):
    model = _started(rank, world, folder, overlap_forward=False)
    torch.save(model.gain.item(), folder / "saved")


def _without_a_session(rank, world, folder):
    fc.all_reduce(loss := torch.ones(1, device=_join(rank, world, folder)))
    torch.cuda.synchronize()
    if rank:
        ranks.die()
    dist.all_reduce(loss)
    torch.save(loss.item(), folder / "saved")


def _handles_it_at_length(rank, world, folder):
    os.environ["STANDIN_GPUS"] = "4"
    model = _started(rank, world, folder, ranks_per_node=2)
    try:
        training_state(model).session.wait_until(bool)
    finally:
        with pytest.raises(fc.FusedCommError):
            fc.state_dict(model)
        began = time.monotonic()
        while time.monotonic() < began + 6:
            time.sleep(0.4)
            time.sleep(0.4)
        print("handled", file=sys.stderr, flush=True)


def _outcomes(world, program, folder):
    (folder / "port").write_text(str(ranks.free_port()))
    return ranks.run(world, _as_a_program, program, folder, backend=None)[:-1]


@pytest.mark.parametrize("program", [_reads_a_weight, _without_a_session], ids=lambda f: f.__name__)
def test_a_program_that_blocks_on_its_gpu_is_ended_before_it_can_save(program, tmp_path):
    [(status, said)] = _outcomes(2, program, tmp_path)
    assert status == 1 and re.search(r"rank 0: rank 1 has died.*its process ends here", said), said
    assert not (tmp_path / "saved").exists()


def test_a_program_that_handles_the_error_goes_on_and_all_communicators_end_together(tmp_path):
    for status, said in _outcomes(4, _handles_it_at_length, tmp_path):
        assert status == 1 and "handled" in said and "rank 3 has died" in said, said
        assert "ends here" not in said
