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
