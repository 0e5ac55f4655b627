"""Runs a measuring command on the test harness's ranks, which have torch imported already."""

import contextlib
import io
import json
import os
from typing import NamedTuple

import torch

from fusedcomm.cli import measuring
from fusedcomm.cli.main import _parser
from tests.support import ranks
from tests.training.harness import short_searches


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def on_rank(rank, world, device, argv):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world))
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), short_searches():
        status = measuring.run_on_rank(_parser().parse_args(map(str, argv)), device)
    return Outcome(status, out.getvalue(), err.getvalue())


def joined(outcomes):
    statuses, outs, errs = zip(*outcomes)
    return Outcome(max(statuses), "".join(outs), "".join(errs))


def _rank(rank, world, argv, spoil):
    if spoil:
        spoil(rank)
    return on_rank(rank, world, torch.device("cpu"), argv)


def run(*argv, world=2, spoil=None):
    """What all ranks printed. `spoil(rank)` may break something first."""
    return joined(ranks.run(world, _rank, argv, spoil, deadline=60))
