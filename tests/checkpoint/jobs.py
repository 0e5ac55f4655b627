"""A small job on each rank, for tests of what happens to its checkpoints."""

import time

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from tests.checkpoint import reference
from tests.training.harness import MODES, quick_plans


class Job:
    def __init__(self, rank, mode="parameters", steps=1, device="cpu", timeout=60):
        self.rank, self.done, self.device = rank, 0, device
        self.model, self.optimizer = reference.build(device=device)
        with quick_plans(1):
            fc.parallelize(self.model, self.optimizer, **MODES[mode], timeout=timeout)
        self.train(steps)

    def train(self, steps):
        with quick_plans(1):
            for _ in range(steps):
                self.optimizer.zero_grad()
                reference.loss(self.model, self.done, self.rank, self.device).backward()
                reference.update(self.model, self.optimizer, clips=False)
                self.done += 1

    def state(self):
        return fc.state_dict(self.model, self.optimizer)

    def save(self, folder, **options):
        options = {"extra": self.done, **options}
        return fc.save_checkpoint(folder, self.model, self.optimizer, **options)

    def load(self, folder):
        return fc.load_checkpoint(folder, self.model, self.optimizer)

    def assert_has(self, state):
        torch.testing.assert_close(self.state(), state, rtol=0, atol=0)


def refusal(call, *args, **kwargs):
    with pytest.raises(fc.InputError) as caught:
        call(*args, **kwargs)
    return str(caught.value)


def on_first(action, *args):
    """Between the other ranks' uses of the folder."""
    dist.barrier()
    if dist.get_rank() == 0:
        action(*args)
    dist.barrier()


def await_file(file, seconds=60):
    deadline = time.monotonic() + seconds
    while not file.exists():
        assert time.monotonic() < deadline, f"{file} has not appeared"
        time.sleep(0.005)


def assert_holds(folder, world, steps):
    """The checkpoint is that of one of these steps, whole. Returns which."""
    step, state = reference.loaded(folder)
    assert step in steps
    reference.assert_state(state, reference.states(world, max(steps), False)[step])
    return step


def assert_tidy(folder, world):
    pointer, save = sorted(folder.iterdir())
    assert pointer.name == "checkpoint.json"
    names = {"index.json", *(f"rank-{rank}.safetensors" for rank in range(world))}
    assert {file.name for file in save.iterdir()} == names
