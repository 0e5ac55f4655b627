import json
import os
import pickle

import pytest

from fusedcomm import jsonfile
from fusedcomm.planning.plan import Plan, PlanError
from fusedcomm.planning.profile import Profile
from tests.planning.profiles import changed, drawn, limit_for

PROFILE = changed(drawn(3, 12), "p1", name='größe."w"')
LIMIT = limit_for(PROFILE, "parameters", 0.5)
PLAN = Plan.random(PROFILE, shard="parameters", memory_limit_bytes=LIMIT)


@pytest.fixture(params=[PROFILE, PLAN], ids=["profile", "plan"])
def thing(request):
    return request.param


@pytest.fixture
def path(thing, tmp_path):
    thing.save(tmp_path / "saved.json")
    return tmp_path / "saved.json"


def rewritten(text, **options):
    return json.dumps(json.loads(text), **options)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: rewritten(text, sort_keys=True, indent="\t").encode(),
        lambda text: rewritten(text, ensure_ascii=False).encode("utf-16"),
        lambda text: json.dumps(json.loads(text, parse_int=float), ensure_ascii=False).encode(),
    ],
    ids=["as-saved", "bom-crlf", "sorted", "utf-16", "floats"],
)
def test_a_file_saved_again_by_an_editor_loads_the_same(thing, path, resave):
    path.write_bytes(resave(path.read_text()))
    loaded = type(thing).load(path)
    assert loaded == thing
    assert str(loaded) == str(thing)


def test_truncation_anywhere_is_named(thing, path):
    data = path.read_bytes()
    for size in [*range(1, len(data) - 1, 37), len(data) - 2]:
        path.write_bytes(data[:size])
        with pytest.raises(PlanError, match=r"saved\.json: the file is truncated"):
            type(thing).load(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"[1]", '"format"'),
        (lambda data: b"[" * 100_000, "nested too deeply"),
        (lambda data: pickle.dumps(PROFILE), "not JSON text"),
        (lambda data: data.replace(b'"version": 1', b'"version": 4'), "version 4.*upgrade"),
        (lambda data: data.replace(b'"version": 1', b'"version": 1, "version": 1'), "twice"),
        (lambda data: data.replace(b'"trainable"', b'"trainabel"'), "unknown key 'trainabel'"),
        (lambda data: data.replace(b'"itemsize": 4,', b""), "'itemsize' is missing"),
        (lambda data: data.replace(b'"needed": 0.0,', b'"needed": NaN,'), "'p0': needed"),
        (lambda data: data.replace(b'"needed": 0.0,', b'"needed": 0,0,'), r"JSON \(line \d+"),
    ],
)
def test_a_spoilt_file_is_refused_with_the_cause(thing, path, spoil, message):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(PlanError, match=message):
        type(thing).load(path)


def test_any_value_of_the_wrong_type_gets_our_error(thing):
    document = thing.to_json()

    def places(node):
        for key in list(node) if isinstance(node, dict) else range(min(len(node), 3)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    for node, key in places(document):
        original = node[key]
        for node[key] in ([[]], {"": {}}, -2, 10**400):
            with pytest.raises(PlanError):
                type(thing).from_json(document)
        node[key] = original
    assert type(thing).from_json(document) == thing


def test_a_plan_is_not_taken_for_a_profile(tmp_path):
    PLAN.save(tmp_path / "plan")
    with pytest.raises(PlanError, match="is a fusedcomm plan, but a profile is needed"):
        Profile.load(tmp_path / "plan")


def test_a_plan_is_checked_when_it_is_loaded():
    document = PLAN.to_json()
    del document["operations"][0]
    with pytest.raises(PlanError, match="coverage rule"):
        Plan.from_json(document)


def test_a_huge_file_is_refused(thing, path):
    os.truncate(path, jsonfile.MAX_BYTES + 1)
    with pytest.raises(PlanError, match="larger than the limit of 64 MiB"):
        type(thing).load(path)


def test_too_many_parameters_are_refused_before_any_is_read(thing):
    with pytest.raises(PlanError, match="100,001 entries are more than the limit of 100,000"):
        type(thing).from_json(thing.to_json() | {"parameters": [None] * 100_001})


def test_a_failed_save_keeps_the_old_file_and_leaves_nothing(thing, path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_text(old := path.read_text() + " ")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(PlanError, match=r"cannot write .*No space left"):
        thing.save(path)
    assert path.read_text() == old
    assert os.listdir(path.parent) == [path.name]


def test_saving_keeps_a_link_and_the_permissions(thing, path):
    path.write_text("")
    path.chmod(0o640)
    link = path.with_name("link")
    link.symlink_to(path)
    thing.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert type(thing).load(path) == thing


def test_a_save_replaces_only_a_file_of_its_own_format(thing, path):
    path.write_bytes(path.read_text()[:-9].encode("utf-16"))
    thing.save(path)
    assert type(thing).load(path) == thing
    other = "fusedcomm profile" if isinstance(thing, Plan) else "fusedcomm plan"
    for text in ("notes", '{"epochs": 3}', f'{{"format": "{other}"}}'):
        path.write_text(text)
        with pytest.raises(PlanError, match="is left as it is"):
            thing.save(path)
        assert path.read_text() == text


def test_bad_paths_are_named(thing, tmp_path):
    with pytest.raises(PlanError, match=r"cannot read .*absent: No such file"):
        type(thing).load(tmp_path / "absent")
    with pytest.raises(PlanError, match=r"cannot write .*: Is a directory"):
        thing.save(tmp_path)
    with pytest.raises(PlanError, match="expected the path"):
        thing.save(1)
