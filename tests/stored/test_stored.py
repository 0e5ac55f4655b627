"""Files that a release wrote must open in every later one. Never write those here anew.

v1/ is from two ranks that trained the harness's Net for six steps with shard="parameters".
v2/ has a plan for the same profile with all four placements, and the same state saved with EXTRA by
two ranks that placed "first" as "optimizer", "out" as "none" and the rest as "parameters".
v3/ has that checkpoint in version 3, and the plan of v2/ with int8 codecs and a route. Its
profile is on int4, with a tied table and a parameter on int8.
"""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch

import fusedcomm as fc
from tests.training.harness import MODES, Run, assert_same, quick_plans

V1 = Path(__file__).parent / "v1"
EXTRA = {"step": 6, 7: (b"\xff", {2}, [float("inf"), None], Counter(a=1), torch.tensor(3))}


def test_a_plan_and_a_profile_open_whole():
    plan, profile = fc.Plan.load(V1 / "plan.json"), fc.Profile.load(V1 / "profile.json")
    assert plan.fingerprint == "52a6b6f727348ae7"
    for loaded, name in ((plan, "plan.json"), (profile, "profile.json")):
        assert json.loads(json.dumps(loaded.to_json())) == json.loads((V1 / name).read_text())


def test_a_plan_and_a_profile_of_a_loop_that_clips_open_whole():
    paths = V1.with_name("v2") / "unhalved.json", V1.with_name("v2") / "profile.json"
    plan, profile = fc.Plan.load(paths[0]), fc.Profile.load(paths[1])
    assert (plan.fingerprint, plan.unhalved) == ("52464cd57c962d3b", 2)
    assert (profile.clips, profile.passes, profile.master_itemsize) == (True, 4, 8)
    for loaded, path in zip((plan, profile), paths):
        assert json.loads(json.dumps(loaded.to_json())) == json.loads(path.read_text())


def test_a_profile_with_rows_and_wires_opens_whole():
    profile = fc.Profile.load(path := V1.with_name("v3") / "profile.json")
    table, wider, _ = profile.parameters
    assert (profile.codec.name, table.rows, table.tied, wider.wire) == ("int4", 0.25, True, "int8")
    assert json.loads(json.dumps(profile.to_json())) == json.loads(path.read_text())


def test_a_mixed_plan_opens_whole():
    path = V1.with_name("v2") / "plan.json"
    plan = fc.Plan.load(path)
    assert plan.fingerprint == "2e48d8be64020e94"
    assert set(plan.placements) == {"none", "optimizer", "parameters", "local"}
    assert json.loads(json.dumps(plan.to_json())) == json.loads(path.read_text())


def test_a_plan_with_codecs_and_a_route_opens_whole():
    path = V1.with_name("v3") / "plan.json"
    plan = fc.Plan.load(path)
    assert (plan.fingerprint, plan.route) == ("9dcd0febb82a100b", (2, None))
    assert set(plan.codecs) == {("int8", "int8"), ("int8", "exact"), ("exact", "exact")}
    assert json.loads(json.dumps(plan.to_json())) == json.loads(path.read_text())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: plan["operations"][0].pop("codec"), "operation 0: codec: expected 'exact'"),
        (lambda plan: plan["operations"][-1].update(codec="int7"), "got 'int7'"),
        (lambda plan: plan["route"].update(shard_ranks=2), "expected 'exact' for this gather"),
        (lambda plan: plan["route"].update(ranks_per_node=0), "route: ranks_per_node"),
        (lambda plan: plan["route"].update(nodes=2), "unknown key 'nodes'"),
    ],
)
def test_an_edit_that_breaks_its_codecs_or_route_is_named(change, message):
    document = json.loads((V1.with_name("v3") / "plan.json").read_text())
    change(document)
    with pytest.raises(fc.InputError, match=message):
        fc.Plan.from_json(document)


@pytest.mark.parametrize("mode", ["replicated", "optimizer", "parameters"])
@pytest.mark.parametrize(("version", "extra"), [("v1", {"step": 6}), ("v2", EXTRA), ("v3", EXTRA)])
def test_a_checkpoint_opens_whole(version, extra, mode):
    state, run = torch.load(V1 / "state.pt"), Run(0, 1, MODES[mode])
    with quick_plans():
        model, optimizer = run.build()
    assert fc.load_checkpoint(V1.with_name(version) / "checkpoint", model, optimizer) == extra
    expected = {"weights": dict(state["model"]), "state": [state["optimizer"]["state"]], "seen": []}
    assert_same(run.result(), expected, tolerance=0)
    run.close()
