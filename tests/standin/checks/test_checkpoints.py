"""A checkpoint of one mode loads into another, from and to device memory."""

import fusedcomm as fc
from tests.support.gpus import on_gpus
from tests.training.harness import MODES, Run, assert_same, quick_plans


def _save_and_load(rank, world, device, folder):
    for mode, other in zip(MODES, reversed(MODES)):
        first = Run(rank, world, MODES[mode], device)
        second = Run(rank, world, MODES[other], device)
        with quick_plans(0):
            first.train(*first.build())
            fc.save_checkpoint(folder, first.model, first.optimizer)
            expected = first.result()
            first.close()
            fc.load_checkpoint(folder, *second.build())
            assert_same(second.result(), expected, 0)
            second.close()


def test_every_mode_saves_and_loads(tmp_path):
    on_gpus("nccl", _save_and_load, tmp_path)
