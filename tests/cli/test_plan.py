import argparse
import json
import random
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from fusedcomm.cli import arguments, charts, main
from fusedcomm.planning.plan import Plan
from fusedcomm.planning.profile import Profile
from fusedcomm.planning.simulate import simulate
from tests.planning.profiles import chain, changed, written

OWN = "tests.cli.own_models:"
VGG = "--model vgg16 --ranks 16 --link 25gbit --compute-ms 200"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    chain().save("chain.json")

    def run(line, *more, status=0):
        try:
            found = main(["plan", *line.split(), *more])
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status, err
        assert not (out if status else err.replace("building the model\n", ""))
        return err if status else out

    return run


def steps(printed):
    return {row["label"]: row["step_seconds"] for row in json.loads(printed)["predictions"]}


def test_the_example_says_what_it_predicts_and_assumes_without_importing_torch():
    script = "import sys, fusedcomm.cli as c; c.main(); assert 'torch' not in sys.modules"
    line = "plan --model ResNet-50 --ranks 64 --link 10gbit --compute-ms 200"
    command = [sys.executable, "-c", script, *line.split()]
    printed = " ".join(subprocess.check_output(command, text=True, timeout=120).split())
    for words in ("DDP, default", "fusedcomm, overlap", "bound", "Best bucket_cap_mb"):
        assert words in printed
    assert "predictions, not measurements" in printed
    assert "10 Gbit/s (1.25 GB/s)" in printed


def test_rows_and_int4_are_predicted_saved_and_scaled_with_the_ranks(run, tmp_path):
    bert, path = (
        "--model bert-base --ranks 8 --link 1gbit --compute-ms 100 --shard none",
        tmp_path / "p",
    )
    dense = steps(run(f"{bert} --json"))
    found = run(f"{bert} --tokens 512 --json --save-profile {path}")
    assert steps(found)["DDP, default"] == dense["DDP, default"]
    assert steps(found)["fusedcomm"] / dense["fusedcomm"] == pytest.approx(0.8, abs=0.02)
    wires = {each["wire"]: each for each in json.loads(found)["wires"]}
    assert wires["int4"]["step_seconds"] / wires["int8"]["step_seconds"] < 0.62
    assert wires["int4"]["error"] == 0.12
    profile = Profile.load(path)
    drawn = random.Random(0).choices(range(30522), [1 / (1 + n) for n in range(30522)], k=8 * 512)
    assert profile.parameters[0].rows == pytest.approx(len(set(drawn)) / 30522, rel=0.05)
    assert 3 < profile.at_world(64).parameters[0].rows / profile.parameters[0].rows < 8
    assert "wire_dtype=torch.int4" in run(f"--profile {path} --shard none --wire-dtype int4")
    assert "has no embedding table" in run(f"{VGG} --tokens 512", status=1)


def test_it_says_when_we_would_not_help(run):
    assert "should be 1." in run(VGG)
    printed = run(f"{VGG} --link 800gbit")
    assert "would not be notably faster" in printed and "Stock DDP is as good" in printed
    assert "would be slower" in run(f"{VGG} --shard parameters --memory-limit 420MB")


def test_one_table_has_every_mode_and_ends_with_the_call_for_the_best_that_fits(run):
    line = "--model encoder --ranks 8 --link 5gbit --compute-ms 150 --clip"
    found = json.loads(run(f"{line} --json"))
    rows = {row["label"]: row for row in found["comparison"]}
    assert {"DDP, default", "FSDP2", 'fusedcomm, "optimizer", overlap'} < rows.keys()
    lean, ddp = rows['fusedcomm, "parameters"'], rows["DDP, default"]
    assert max(lean["peak_bytes"], rows["FSDP2"]["peak_bytes"]) < ddp["peak_bytes"] / 3
    assert rows["FSDP2"]["link_seconds"] == pytest.approx(1.5 * ddp["link_seconds"], rel=0.05)
    assert found["call"].endswith("fc.parallelize(model, optimizer, overlap_forward=True)")
    assert run(line).splitlines()[-1].strip() == found["call"]

    tight = json.loads(run(f"{line} --budget 60MiB --json"))
    best = next(row for row in tight["comparison"] if row["label"] == tight["best"])
    assert best["peak_bytes"] <= 60 << 20 and "shard=" in tight["call"]
    assert not tight["comparison"][0]["fits"] and not tight["ddp_is_as_good"]


def test_the_loop_changes_the_prediction(run):
    line = "--model encoder --ranks 8 --link 5gbit --compute-ms 150 --shard none --json"
    plain, clipped, twice = (steps(run(f"{line} {f}")) for f in ("", "--clip", "--accumulate 2"))
    assert clipped["fusedcomm, overlap"] > plain["fusedcomm, overlap"]
    assert twice["DDP, default"] == pytest.approx(plain["DDP, default"] + 0.15)


def test_wires_and_levels_get_a_row_each(run):
    flags = "--shard none --wire-dtype int8 --node-ranks 8 --node-link 100GB/s --json"
    found = json.loads(run(f"{VGG} {flags}"))
    seconds = {(each["wire"], each["two_levels"]): each["step_seconds"] for each in found["wires"]}
    assert len(seconds) == 8
    assert min((way for way in seconds if way[0] != "int4"), key=seconds.get) == ("int8", True)
    assert found["call"].endswith("wire_dtype=torch.int8, ranks_per_node=8)")


@pytest.mark.parametrize("flags", ["with_loss", "bare --compute-ms 30 --shard auto --budget 1MB"])
def test_the_users_own_model_and_the_call_that_it_gets(run, flags):
    import torch

    import fusedcomm as fc
    from tests.cli.own_models import bare

    found = json.loads(run(f"--model {OWN}{flags} --ranks 4 --link 1gbit --json"))
    assert list(found["placements"]) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    model = bare()
    exec(
        found["call"], {"fc": fc, "model": model, "optimizer": torch.optim.SGD(model.parameters())}
    )
    fc.release(model)


def test_saved_files_give_the_same_prediction(run):
    first = steps(run(f"{VGG} --overlap-forward --save plan --save-profile profile --json"))
    again = simulate(Plan.load("plan"), Profile.load("profile"), overlap_forward=True)
    assert again.step_seconds == first["fusedcomm, overlap"] < first["DDP, default"]
    assert steps(run("--profile profile --json")) == first
    replayed = steps(run("--profile profile --plan plan --json"))
    assert replayed["fusedcomm, overlap"] == first["fusedcomm, overlap"]
    assert Plan.load("plan").fingerprint in run("--profile profile --plan plan --show")


def test_modes_by_name_are_shown_saved_and_read_again(run):
    printed = run("--profile chain.json --save plan --shard", "optimizer, c = parameters")
    assert "optimizer 1.953 KiB a, b parameters 1000 B c" in " ".join(printed.split())
    again = json.loads(run("--profile chain.json --plan plan --json"))
    assert again["placements"] == {"a": "optimizer", "b": "optimizer", "c": "parameters"}
    assert "places 'c' as optimizer" in run(
        "--profile chain.json --plan plan --shard optimizer", status=1
    )
    assert "cannot go with --plan" in run("--profile chain.json --plan plan --shard auto", status=1)


def test_auto_shows_its_choice_and_keeps_the_budget(run):
    printed = run("--profile chain.json --shard auto --budget 12kB --overlap-forward --save plan")
    plan = Plan.load("plan")
    assert simulate(plan, chain(), overlap_forward=True).peak_bytes <= 12_000
    choice = printed.partition("Chosen placements")[2].partition("These are")[0]
    assert all(f"  {how} " in choice for how in plan.placements)


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        ("", 12),
        ("--ranks 4", 13.5),
        ("--link 4kbit --latency 0", 15),
        ("--link 4kbit --latency 500ms", 16),
        ("--compute-ms 1000", 4),
        ("--optimizer-ms 2s --launch 1s", 15),
        ("--wire-dtype bfloat16", 10.5),
    ],
)
def test_flags_override_a_profile(run, flags, seconds):
    written("x:abc").save("plan")
    printed = run(f"--profile chain.json --plan plan --json {flags}")
    assert steps(printed)["fusedcomm"] == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "--model --profile"),
        ("--model alexnet", 2, "resnet50, resnet152"),
        ("--model gpt2 --ranks 2", 1, "needs --link, --compute-ms"),
        (f"{VGG} --ranks 0", 2, "--ranks"),
        (f"{VGG} --link 10", 2, "with its unit"),
        (f"{VGG} --latency 25", 2, "with its unit"),
        (f"{VGG} --compute-ms nan", 2, "--compute-ms"),
        (f"{VGG} --memory-limit 1GB", 1, "needs --shard parameters"),
        (f"{VGG} --shard parameters --memory-limit 1MB", 1, "classifier.0.weight"),
        (f"{VGG} --shard params", 2, "did you mean 'parameters'"),
        (f"{VGG} --shard features=auto", 2, '"auto" is not a placement'),
        (f"{VGG} --shard none,optimizer", 2, "the default is given twice"),
        (f"{VGG} --shard clasifier=local", 1, "did you mean 'classifier'"),
        (f"{VGG} --shard none --budget 1GiB", 1, "needs --shard auto"),
        (f"{VGG} --accumulate 0", 2, "--accumulate"),
        (f"--model {OWN}with_loss --ranks 2", 1, "needs --link,"),
        ("--model no.such:model --ranks 2 --link 1gbit", 1, "No module named 'no'"),
        (f"{VGG} --node-ranks 8", 1, "go together"),
        (f"{VGG} --node-ranks 3 --node-link 100GB/s", 1, "a divisor of the 16 ranks"),
        (f"{VGG} --shard auto --budget lots", 2, "a size such as"),
        ("--profile chain.json --shard auto --budget 1kB", 1, "The least budget"),
        (f"{VGG} --picture lanes.doc", 1, ".png, .svg, .pdf"),
        ("--profile absent.json", 1, "cannot read absent.json"),
        ("--profile chain.json --latency 1ms", 1, "needs --link"),
        ("--profile chain.json --plan chain.json", 1, "same file"),
        ("--profile chain.json --save ./chain.json", 1, "same file"),
        ("--profile chain.json --save absent/plan", 1, "cannot write absent/plan"),
    ],
)
def test_a_mistake_gets_one_line(run, line, status, message):
    (printed,) = run(line, status=status).splitlines()
    assert message in printed
    assert Profile.load("chain.json") == chain()


@pytest.mark.parametrize(
    "text",
    ["10gbit", "10 Gbit/s", "10Gbps", "10gbps", "10Gb/s", "10G", "10GbE", "10000mbit", "1.25GB/s"],
)
def test_rates_as_people_type_them(text):
    assert arguments.rate(text) == 1.25e9


@pytest.mark.parametrize("text", ["10", "10gb", "10gb/s", "0gbit", "-1gbit", "1,5gbit", "fast"])
def test_unclear_rates_are_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        arguments.rate(text)


def test_names_stay_text(run):
    changed(chain(), "a", name="[red]:smile:\x1b[2J").save("[bold]p")
    printed = run("--profile [bold]p --show")
    assert "for [bold]p (3 tensors" in printed
    assert r"[red]:smile:\x1b[2J" in printed


@pytest.mark.parametrize("shard", ["none", "optimizer", "parameters", "a=local,b=optimizer"])
def test_the_picture_has_a_panel_per_row(run, shard):
    matplotlib = pytest.importorskip("matplotlib")
    chain().save("$\\x<&$")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        rows = steps(run(f"--profile $\\x<&$ --shard {shard} --picture lanes.svg --json"))
    text = "".join(ElementTree.parse("lanes.svg").getroot().itertext())
    assert "$\\x<&$" in text
    for label, seconds in rows.items():
        assert f"{label}: {seconds * 1e3:.1f} ms" in text


def test_a_picture_without_matplotlib_names_the_extra(run, monkeypatch):
    monkeypatch.setattr(charts, "find_spec", lambda name: None)
    assert "'plot'" in run(f"{VGG} --picture lanes.png", status=1)
