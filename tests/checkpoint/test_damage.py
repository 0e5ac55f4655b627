"""A damaged checkpoint is refused on every rank, by the name of the file, and changes nothing."""

import itertools
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import fusedcomm as fc
from fusedcomm.checkpoint.storage import parts
from tests.checkpoint.jobs import Job, on_first, refusal
from tests.support import ranks

VERSION_1 = Path(__file__).parents[1] / "stored" / "v1" / "checkpoint"


def _flipped(data, at, bit=0):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def _zeroed(data):
    return data[: len(data) // 2] + bytes(64) + data[len(data) // 2 + 64 :]


DAMAGE = {
    "a bit near the start": lambda data: _flipped(data, 3),
    "a bit in the middle": lambda data: _flipped(data, len(data) // 2),
    "the last bit": lambda data: _flipped(data, len(data) - 1),
    "a zeroed block": _zeroed,
    "a cut": lambda data: data[:-1],
    "emptied": lambda data: b"",
    "grown": lambda data: data + b"\0",
    "missing": lambda data: None,
}


def _put(contents):
    for file, data in contents.items():
        file.unlink() if data is None else file.write_bytes(data)


def _files(folder):
    return {file: file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}


def _every_damage(rank, world, mode, folder):
    job = Job(rank, mode)
    job.save(folder)
    saved, whole = job.state(), _files(folder)
    job.train(1)
    before = job.state()
    cases = [{file: harm(data)} for file, data in whole.items() for harm in DAMAGE.values()]
    cases += [{a: whole[b], b: whole[a]} for a, b in itertools.combinations(whole, 2)]
    for case in cases:
        on_first(_put, case)
        said = refusal(job.load, folder)
        assert any(file.name in said for file in case) and str(folder) in said, said
        job.assert_has(before)
        on_first(_put, whole)
    job.done = job.load(folder)
    job.assert_has(saved)
    job.train(1)
    job.assert_has(before)
    return len(cases)


@pytest.mark.parametrize(
    ("world", "mode"), [(2, "replicated"), (2, "optimizer, overlap"), (3, "parameters")]
)
def test_each_kind_of_damage_to_each_file(world, mode, tmp_path):
    assert min(ranks.run(world, _every_damage, mode, tmp_path)) > len(DAMAGE) * (world + 2)


def test_a_bit_of_every_byte(tmp_path):
    model = fc.parallelize(nn.Linear(2, 1), None)[0]
    fc.save_checkpoint(tmp_path, model, extra=torch.ones(1))
    for file, data in _files(tmp_path).items():
        for at in range(len(data)):
            file.write_bytes(_flipped(data, at, at % 8))
            assert str(file) in refusal(fc.load_checkpoint, tmp_path, model)
        file.write_bytes(data)
    assert fc.load_checkpoint(tmp_path, model) == 1


def test_a_file_of_an_earlier_save(tmp_path):
    job = Job(0)
    job.save(tmp_path)
    earlier = next(tmp_path.glob("*/*.safetensors")).read_bytes()
    job.train(1)
    job.save(tmp_path)
    file = next(tmp_path.glob("*/*.safetensors"))
    assert file.stat().st_size == len(earlier)
    file.write_bytes(earlier)
    assert f"{file} is damaged" in refusal(job.load, tmp_path)


@mock.patch.object(parts, "_BLOCK_BYTES", 16)
def test_a_read_verifies_every_block_that_it_touches(tmp_path):
    """As when a shard of another world size begins and ends inside blocks."""
    values, file = torch.arange(14.0), tmp_path / "part"
    expected = parts.write(file, {"x": values}, 0o644)
    data = file.read_bytes()
    file.write_bytes(_flipped(data, len(data) - values.nbytes + 5 * 4))
    part = parts.Part(file, expected)
    for start, stop in itertools.combinations(range(15), 2):
        out = torch.empty(stop - start)
        if start < 8 and stop > 4:
            assert "bytes 16 to 32 of 'x' have changed" in refusal(part.read, "x", start, out)
        else:
            part.read("x", start, out)
            assert out.equal(values[start:stop])


def test_a_damaged_pointer_does_not_stop_the_next_save(tmp_path):
    job = Job(0)
    job.save(tmp_path)
    (tmp_path / "checkpoint.json").write_bytes(bytes(100))
    job.save(tmp_path, extra="again")
    assert job.load(tmp_path) == "again" and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("name", ["__1_0.distcp", "rest.pt", ".metadata"])
@pytest.mark.parametrize("kind", ["a zeroed block", "emptied", "missing"])
def test_version_1_is_checked_as_far_as_it_allows(name, kind, tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    job, file = Job(0), next(tmp_path.glob(f"*/{name}"))
    before = job.state()
    _put({file: DAMAGE[kind](file.read_bytes())})
    assert str(file) in refusal(job.load, tmp_path)
    job.assert_has(before)
