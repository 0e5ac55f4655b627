import json
from collections import Counter

import pytest
import torch

import fusedcomm as fc
from tests.support import ranks
from tests.support.streams import maybe_simulated

NAME = 'a"},\n{"\\ <b>\u00e9\ud800'


def _trace(rank, world, path, simulate=False):
    with maybe_simulated(simulate), fc.Scheduler(timeline=path, partition_bytes=400) as s:
        s.all_reduce(torch.ones(192), name=NAME)


@pytest.mark.parametrize("simulate", [False, True])
def test_each_rank_writes_every_phase_and_names_stay_text(tmp_path, simulate):
    ranks.run(2, _trace, tmp_path / "new" / "trace.json", simulate)
    for rank in range(2):
        events = json.loads((tmp_path / "new" / f"trace.rank{rank}.json").read_text())
        begins = {event["id"]: event for event in events if event["ph"] == "b"}
        phases = Counter(event["name"] for event in begins.values())
        assert phases == {"waiting": 1, "queued": 1, "pack": 2, "collective": 2, "unpack": 2}
        assert {event["args"]["name"] for event in begins.values()} == {NAME, repr(NAME)}
        ends = [event for event in events if event["ph"] == "e"]
        assert sorted(event["id"] for event in ends) == sorted(begins)
        assert all(event["ts"] >= begins[event["id"]]["ts"] for event in ends)
        assert [event["args"]["value"] for event in events if event["ph"] == "C"][-1] == 0
        assert {event["pid"] for event in events} == {rank}


def _own_paths(rank, world, folder):
    _trace(rank, world, folder / "{rank}.json")
    _trace(rank, world, folder / "only.json" if rank else None)
    (folder / "file").touch()
    with pytest.raises(fc.FusedCommError, match="timeline: cannot write"):
        fc.Scheduler(timeline=folder / "file" / "t.json" if rank else None, timeout=60)


def test_paths_per_rank(tmp_path):
    ranks.run(2, _own_paths, tmp_path)
    assert sorted(file.name for file in tmp_path.glob("*.json")) == [
        "0.json",
        "1.json",
        "only.json",
    ]


def _profile(rank, world, path):
    everywhere = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=everywhere) as profiler:
        _trace(rank, world, None)
    profiler.export_chrome_trace(str(path))


def test_ranges_reach_torch_profiler(tmp_path):
    ranks.run(1, _profile, tmp_path / "profile.json")
    events = json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    phases = {event["name"].split()[0] for event in events if "fusedcomm." in event.get("name", "")}
    assert phases >= {f"fusedcomm.{each}" for each in ("submit", "pack", "collective", "unpack")}


def _steps(path, count, **options):
    with fc.Scheduler(timeline=path, **options) as s:
        for step in range(count):
            s.all_reduce(torch.ones(1), name="first").wait()
            s.all_reduce(torch.ones(1), name=f"step {step}").wait()
    return json.loads(path.read_text())


def test_only_the_window_of_steps_is_recorded(tmp_path, monkeypatch):
    def recorded(**options):
        events = _steps(tmp_path / "t.json", 6, **options)
        return {e["args"]["name"] for e in events if e["name"] == "queued" and e["ph"] == "b"}

    assert recorded(timeline_steps=range(2, 4)) == {"first", "step 2", "step 3"}
    monkeypatch.setenv("FUSEDCOMM_TIMELINE_STEPS", "5:90")
    assert recorded() == {"first", "step 5"}


def test_a_full_timeline_stops_whole_and_says_so(tmp_path, caplog):
    events = _steps(tmp_path / "t.json", 20, timeline_bytes="4KiB")
    assert 3500 < (tmp_path / "t.json").stat().st_size <= 4096
    phases = Counter(event["ph"] for event in events)
    assert phases["b"] == phases["e"] > 0
    assert caplog.text.count("stops here: timeline_bytes is 4 KiB") == 1


@pytest.mark.parametrize(
    "options",
    [
        *({"timeline_steps": each} for each in (5, "5", "9:3", range(0), range(-1, 3), [1, 2])),
        *({"timeline_bytes": each} for each in (0, 100, "lots")),
    ],
)
def test_a_bad_window_is_refused_before_the_file_is_touched(tmp_path, options):
    with pytest.raises(fc.InputError, match=f"{next(iter(options))}: expected"):
        fc.Scheduler(timeline=tmp_path / "t.json", **options)
    assert not list(tmp_path.iterdir())
