"""What a save holds: JSON and safetensors, and nothing that loading would run."""

import collections
import json
import os
import pickle
import shutil
import sys

import pytest
import safetensors.torch
import torch

from tests.checkpoint.jobs import Job, refusal
from tests.checkpoint.test_damage import VERSION_1
from tests.support import ranks


class Runs:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Progress:
    def __init__(self, epoch):
        self.epoch = epoch


def _without_pickle(rank, world, folder):
    job, unpickled = Job(rank, "replicated"), []
    sys.addaudithook(lambda event, what: event == "pickle.find_class" and unpickled.append(what))
    torch.load = None
    job.save(folder, extra=collections.Counter(a=2))
    assert job.load(folder) == collections.Counter(a=2) and not unpickled
    return job.state()["model"]


def test_any_program_can_read_a_save(tmp_path):
    weights, tensors = ranks.run(2, _without_pickle, tmp_path)[0], {}
    for file in filter(os.path.isfile, tmp_path.rglob("*")):
        if file.suffix == ".safetensors":
            tensors |= safetensors.torch.load_file(file)
        else:
            assert json.loads(file.read_text())
    assert all(tensors[f"model/{name}"].equal(value) for name, value in weights.items())


def test_values_come_back_as_they_were(tmp_path):
    job = Job(0)
    schedule = torch.optim.lr_scheduler.MultiStepLR(job.optimizer, [3]).state_dict()
    plain = [None, True, 2**80, -0.1, float("inf"), "é\ud800", b"\xff", (1, [2]), {3}, {(4,): 5}]
    plain += [1j, torch.Size([2]), torch.bfloat16, torch.device("cpu"), schedule]
    grid = torch.arange(6.0).view(2, 3)
    tensors = [grid.t(), grid[:0], grid[0, 1], grid.bfloat16(), grid > 2, (grid * 1j).conj()]
    tensors += [grid.to_sparse(), torch.get_rng_state()]
    job.save(tmp_path, extra=(plain, tensors, tensors))
    found, first, second = job.load(tmp_path)
    assert found == plain and list(map(type, found)) == list(map(type, plain))
    torch.testing.assert_close(first, tensors, rtol=0, atol=0)
    assert first is second and first[0].stride() == (1, 3)


def test_only_classes_that_the_program_allows_are_saved_or_loaded(tmp_path):
    job, folder = Job(0), tmp_path / "saved"
    for value in (Runs(tmp_path / "ran"), Progress(3), print):
        assert "plain Python values" in refusal(job.save, folder, extra=value)
    with torch.serialization.safe_globals([Progress]):
        job.save(folder, extra=Progress(3))
        assert job.load(folder).epoch == 3
    assert "Progress. If you trust that" in refusal(job.load, folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", [".metadata", "rest.pt"])
def test_the_pickles_of_version_1_do_not_run(name, tmp_path):
    folder, runs = shutil.copytree(VERSION_1, tmp_path / "saved"), Runs(tmp_path / "ran")
    file = next(folder.glob(f"*/{name}"))
    torch.save(runs, file) if name == "rest.pt" else file.write_bytes(pickle.dumps(runs))
    assert str(file) in refusal(Job(0).load, folder)
    assert not (tmp_path / "ran").exists()


def test_a_save_replaces_one_of_version_1(tmp_path):
    job, folder = Job(0), shutil.copytree(VERSION_1, tmp_path / "saved")
    job.save(folder, extra=job.load(folder))
    assert job.load(folder) == {"step": 6} and not list(folder.glob("*/rest.pt"))
