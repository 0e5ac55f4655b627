"""Exports replace only weights, and never leave a folder without any. JSON has limits."""

import contextlib
import itertools
import json
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fusedcomm as fc
from fusedcomm import jsonfile
from fusedcomm.checkpoint.storage import parts, pointer
from fusedcomm.names import INDEX, SINGLE
from fusedcomm.training.init.pretrained import Pretrained
from tests.checkpoint.jobs import refusal
from tests.training.harness import quick_plans

SIZES = {"one file": None, "two files": 80, "four files": 1}


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def parallel(model, **options):
    with quick_plans():
        return fc.parallelize(model, None, **options)[0]


@pytest.fixture
def model():
    return parallel(layers())


def _export(model, folder, value, size):
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    fc.save_safetensors(model, folder, file_bytes=SIZES[size])


def _value_in(folder):
    sources = Pretrained(folder, layers()).sources.values()
    [value] = {each for source in sources for each in source.read(0, 16).tolist()}
    return value


@contextlib.contextmanager
def _disk_fails_at(number):
    """From that change on, as if the process had been killed. Yields whether it came to that."""
    calls, failed = itertools.count(), []

    def failing(real):
        def call(*args, **kwargs):
            if next(calls) >= number:
                failed.append(args)
                raise OSError(5, "Input/output error")
            return real(*args, **kwargs)

        return call

    with mock.patch.multiple(os, replace=failing(os.replace), unlink=failing(os.unlink)):
        yield failed


@pytest.mark.parametrize(("old", "new"), list(itertools.product(SIZES, repeat=2))[:-1])
def test_an_export_that_fails_at_any_point_leaves_whole_weights(old, new, model, tmp_path):
    _export(model, tmp_path / "fresh", 2, new)
    values = []
    for number in itertools.count():
        _export(model, folder := tmp_path / str(number), 1, old)
        with _disk_fails_at(number) as failed, contextlib.suppress(fc.InputError):
            _export(model, folder, 2, new)
        values.append(_value_in(folder))
        if failed:
            _export(model, folder, 2, new)
        assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "fresh"))
        if not failed:
            break
    assert values == sorted(values) and (values[0], values[-1]) == (1, 2)


def test_an_export_over_the_same_names_without_hard_links(model, tmp_path):
    for value in (1, 2, 3):
        with mock.patch.object(os, "link", side_effect=PermissionError):
            _export(model, tmp_path, value, "two files")
        assert _value_in(tmp_path) == value and len(os.listdir(tmp_path)) == 3


def configured():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 4, "vocab_size": 4}
    return transformers.GPT2Model(transformers.GPT2Config(**sizes))


@pytest.mark.parametrize("name", [SINGLE, INDEX, "model-00001-of-00002.safetensors", "config.json"])
def test_an_unrelated_file_in_the_way_of_an_export_is_an_error(name, tmp_path):
    model = parallel(configured() if name == "config.json" else nn.Linear(4, 4))
    (tmp_path / name).write_text(mine := '{"epochs": 3, "notes": "mine"}')
    assert f"{name} is in the way" in refusal(fc.save_safetensors, model, tmp_path, file_bytes=1)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_text() == mine
    (tmp_path / name).rename(unused := tmp_path / "model-00001-of-00009.safetensors")
    for _ in range(2):
        fc.save_safetensors(model, tmp_path, file_bytes=1)
    assert unused.read_text() == mine


def test_an_unrelated_checkpoint_json_is_an_error_beside_any_folder(model, tmp_path):
    (tmp_path / "save-mine").mkdir()
    (tmp_path / pointer.NAME).write_text("epoch 3")
    assert pointer.NAME in refusal(fc.save_checkpoint, tmp_path, model)
    assert (tmp_path / pointer.NAME).read_text() == "epoch 3"


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_every_writer_honours_the_umask(umask, model, tmp_path):
    before = os.umask(umask)
    try:
        for size in SIZES:
            _export(model, tmp_path / size, 1, size)
        fc.save_checkpoint(tmp_path / "checkpoint", model)
    finally:
        os.umask(before)
    for each in tmp_path.rglob("*"):
        assert each.stat().st_mode & 0o777 == (0o777 if each.is_dir() else 0o666) & ~umask, each


def test_exports_have_no_names_of_wrappers(tmp_path):
    def compiled():
        return nn.Sequential(*map(torch.compile, layers()))

    fc.save_safetensors(model := parallel(compiled()), tmp_path)
    assert load_file(tmp_path / SINGLE).keys() == layers().state_dict().keys()
    torch.testing.assert_close(parallel(compiled(), init=tmp_path).state_dict(), model.state_dict())


def test_an_index_names_only_files_in_its_folder(model, tmp_path):
    _export(model, tmp_path, 1, "one file")
    (folder := tmp_path / "indexed" / "inner").mkdir(parents=True)
    (folder / "link").symlink_to(tmp_path / SINGLE)  # As in the Hugging Face cache.

    def through(name):
        index = {"weight_map": dict.fromkeys(model.state_dict(), name)}
        (folder.parent / INDEX).write_text(json.dumps(index))
        return _value_in(folder.parent)

    for name in (f"../{SINGLE}", f"inner/../../{SINGLE}", str(tmp_path / SINGLE), "a\0"):
        assert "no file in its folder" in refusal(through, name)
    assert through("inner/link") == 1


def test_every_json_file_has_the_limits(model, tmp_path):
    fc.save_checkpoint(saved := tmp_path / "saved", model)
    (tmp_path / INDEX).touch()
    save, deep = next(saved.glob("save-*")), b"[" * 201 + b"]" * 201
    readers = {
        tmp_path / INDEX: lambda: Pretrained(tmp_path, model),
        tmp_path / "plan": lambda: fc.Plan.load(tmp_path / "plan"),
        tmp_path / "profile": lambda: fc.Profile.load(tmp_path / "profile"),
        save / pointer.INDEX: lambda: fc.load_checkpoint(saved, model),
        saved / pointer.NAME: lambda: fc.load_checkpoint(saved, model),
    }
    (save / pointer.NAME).touch()
    pointer.commit(save, parts.digest(deep), alone=False)
    for file, read in readers.items():
        file.write_bytes(deep)
        assert str(file) in (said := refusal(read)) and "limit is 200 levels" in said, said
        os.truncate(file, 1 << 30)
        assert str(file) in (said := refusal(read)) and "larger than the limit" in said, said


def test_depth_counts_no_brackets_in_text():
    value = ["\\", '"[' * 300, {"{" * 300: ""}, "", '\\"', "]" * 300]
    for _ in range(jsonfile.MAX_DEPTH - 2):
        value = ["]", value]
    for encoding in ("utf-8-sig", "utf-16"):
        assert jsonfile.parse(json.dumps(value).encode(encoding)) == value
        assert "too deeply" in refusal(jsonfile.parse, json.dumps([value]).encode(encoding))


def test_a_save_that_would_not_load_replaces_none(model, tmp_path):
    fc.save_checkpoint(tmp_path, model, extra=(extra := 1))
    for _ in range(70):
        extra = {"inner": extra}
    assert "would not load" in refusal(fc.save_checkpoint, tmp_path, model, extra=extra)
    assert fc.load_checkpoint(tmp_path, model) == 1
