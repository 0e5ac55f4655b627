"""fc.report, and the window of a training's timeline."""

import json
import math
import socket
import time

import pytest
import torch

import fusedcomm as fc
from fusedcomm.training.report import _summarize
from tests.support import ranks
from tests.training.harness import MODES, Run, quick_plans


def with_a_slow_rank(rank, world, mode, device=None, steps=4, delay=lambda: time.sleep(0.2)):
    run = Run(rank, world, {**MODES[mode], "timeout": math.inf}, device or torch.device("cpu"))
    with quick_plans():
        model, optimizer = run.build()
        assert fc.report(model).steps == 0 and "No step" in str(fc.report(model))
        run.train(model, optimizer, steps=range(5))
    if rank == 1:
        model.out.register_forward_hook(lambda *_: delay())
    run.train(model, optimizer, steps=range(steps))
    return fc.report(model)


def _every_mode(rank, world):
    return [with_a_slow_rank(rank, world, mode) for mode in MODES]


def test_the_slow_rank_is_found_in_every_mode():
    first, *others = ranks.run(3, _every_mode)
    assert others == [first] * 2
    for report in first:
        fast, slow, _ = report.ranks
        assert report.slow_rank == slow.rank == 1 and slow.host == socket.gethostname()
        assert fast.peer_seconds > slow.peer_seconds and fast.link_seconds == slow.link_seconds
        assert [line.endswith("slow") for line in str(report).splitlines()[2:]] == [0, 1, 0]


def test_the_least_wait_of_each_step_is_the_link():
    table = torch.tensor(  # Per rank and step: whether it was timed, its seconds, its waiting.
        [
            [[1, 10, 1], [1, 10, 5], [1, 99, 9]],
            [[1, 10, 3], [1, 10, 2], [0, 0, 0]],
        ],
        dtype=torch.float64,
    )
    report = _summarize(table, [4, 7], ["a", "b"])
    assert (report.steps, report.slow_rank) == (2, None)
    fields = [tuple(vars(each).values()) for each in report.ranks]
    assert fields == [(4, "a", 7.0, 1.5, 1.5), (7, "b", 7.5, 1.5, 1.0)]


def test_it_takes_only_a_parallelized_model():
    with pytest.raises(fc.InputError, match=r"expected a model from fc\.parallelize"):
        fc.report(torch.nn.Linear(1, 1))


def test_a_timeline_is_whole_once_its_window_has_passed(tmp_path):
    run = Run(0, 1, {"timeline": tmp_path / "t.json", "timeline_steps": range(6, 8)})
    with quick_plans():
        model, optimizer = run.build()
        run.train(model, optimizer, steps=range(10))
    events = json.loads((tmp_path / "t.json").read_text())
    packs = [each for each in events if each["name"] == "pack" and each["ph"] == "b"]
    assert len(packs) == 2 * len(fc.plan_of(model).operations)
