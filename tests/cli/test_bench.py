import csv
import json
import shlex
from dataclasses import replace
from unittest import mock

import pytest
import torch

from fusedcomm.cli import charts, main, ranks, screen
from fusedcomm.cli.bench import fusion as bench_fusion
from fusedcomm.cli.bench import fusion_view
from fusedcomm.cli.main import _parser
from fusedcomm.measure import network
from fusedcomm.measure.results import Report
from fusedcomm.planning.builtin import builtin_profile
from fusedcomm.planning.profile import Link, Profile
from tests.cli.running import run

OWN = "tests.cli.own_models:"
SMALL = ["-b", "64K", "-e", "64K", "-n", "5"]
LINK = Link(300e-6, 2e7)


def _known_link(rank):
    """The collectives run, but the fit is given their times on LINK, whatever the machine does."""
    from fusedcomm.measure import advice

    fit = advice.fit_link
    advice.fit_link = lambda seconds: fit({size: LINK.seconds(size) for size in seconds})


def _planned_link(command, folder):
    assert main([*shlex.split(command)[1:], "--save-profile", str(folder / "planned")]) == 0
    return vars(Profile.load(folder / "planned").link("all_reduce"))


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("-b 8 -e 100 -f 3", [8, 24, 72]),
        ("-b 32M", [32 << 20, 64 << 20]),
        ("-b 1G", [1 << 30]),
        ("-e 1K", [1024]),
    ],
)
def test_sizes_are_those_of_nccl_tests(flags, sizes):
    assert bench_fusion.sizes_of(_parser().parse_args(["bench", "fusion", *flags.split()])) == sizes


@pytest.mark.parametrize("world", [2, 3, 64])
def test_the_printed_flags_give_plan_the_fitted_link(world, tmp_path):
    link = Link(1e-4, 3e9)
    flags = " ".join(bench_fusion.link_flags(link, world))
    command = f"fusedcomm plan --model vgg16 --compute-ms 9 --ranks {world} {flags}"
    assert _planned_link(command, tmp_path) == pytest.approx(vars(link), rel=0.01)


def test_fusion_of_a_profile_with_an_awkward_name(tmp_path):
    source, saved = tmp_path / "[bold]$x$ a'b\x1b.json", tmp_path / "it's; $saved.json"
    profile = builtin_profile("resnet50", world=8, bytes_per_second=1e9, compute_seconds=0.1)
    replace(profile, parameters=profile.parameters[:6]).save(source)
    files = {name: tmp_path / f"out.{name}" for name in ("json", "csv", "svg")}
    done = run(
        *("bench", "fusion", *SMALL, "--profile", source, "--save-profile", saved),
        *("--json", files["json"], "--csv", files["csv"], "--plot", files["svg"]),
        spoil=_known_link,
    )
    assert (done.status, done.err) == (0, "")
    assert "[bold]$x$ a'b\\x1b.json" in done.out and "\x1b" not in done.out
    assert done.out.count("Recommendation") == done.out.count("DistributedDataParallel(") == 1
    result = json.loads(files["json"].read_text())
    step, advice = result["summary"]["ddp_step"], result["summary"]["advice"]["DDP buckets"]
    assert step["line"] in done.out and step["compute"] == "rehearsed"
    assert (step["bucket_cap_mb"] or 0) * 2**20 == (advice["size"] or 0)
    assert all(mark in files["svg"].read_text() for mark in ("DDP's default", "recommended: "))
    assert (result["format"], result["version"]) == ("fusedcomm result", 1)
    assert result["environment"]["torch"] == torch.__version__
    for row in result["rows"]:
        assert row["wrong"] == 0 and row["size_bytes"] == 4 * row["count"]
        assert row["busbw_bytes_per_second"] == pytest.approx(row["size_bytes"] / row["seconds"])
    lines = list(csv.DictReader(files["csv"].read_text().splitlines()))
    assert [line["method"] for line in lines] == [row["method"] for row in result["rows"]]
    assert {line["model"] for line in lines} == {str(source)}
    assert "$x$" in files["svg"].read_text()
    command = result["summary"]["plan_command"]
    assert command in done.out
    assert _planned_link(command, tmp_path) == pytest.approx(vars(LINK))


@pytest.mark.parametrize(
    ("function", "flags", "tensors"), [("bare", ["--compute-ms", 30], 3), ("with_loss", [], 4)]
)
def test_fusion_of_the_users_model(function, flags, tensors, tmp_path):
    saved = tmp_path / "profile.json"
    flags = [*flags, "--model", OWN + function, "--save-profile", saved, "--json"]
    done = run("bench", "fusion", *SMALL, *flags, spoil=_known_link)
    assert done.status == 0, done.err
    assert done.json["settings"]["tensors"] == tensors
    assert done.json["summary"]["ddp_step"]["compute"] == ("model" if tensors == 4 else "rehearsed")
    profile = Profile.load(saved)
    assert (profile.world, len(profile.parameters)) == (2, 4)
    assert profile.backward_seconds > 0
    assert vars(profile.link("all_reduce")) == pytest.approx(vars(LINK))


def test_fusion_and_train_know_the_int8_wire_and_the_levels():
    model = "--model", OWN + "with_loss", "--node-ranks", 2, "--json"
    summary = run("bench", "fusion", *SMALL, "-n", 1, *model, world=4).json["summary"]
    assert 0 < summary["int8"]["error"] < 0.013 and min(summary["levels"].values()) > 0
    flags = "--quick", "--shard", "none", "--wire-dtype", "int8"
    methods = [row["method"] for row in run("bench", "train", *flags, *model, world=4).json["rows"]]
    assert any("int8" in each for each in methods) and any("flat" in each for each in methods)


def _skip_all_reduce(rank):
    from fusedcomm.measure import fusion

    fusion.all_reduce = lambda tensors, bucket_bytes: None


def test_wrong_results_fail_the_command_and_give_no_advice():
    done = run("bench", "fusion", *SMALL, "--model", OWN + "bare", spoil=_skip_all_reduce)
    assert done.status == 1
    assert "bucket_bytes at 64 KiB: 37376 elements are wrong" in done.err
    assert "Recommendation" not in done.out


def test_a_recommendation_is_in_each_settings_own_unit(capsys):
    row = dict.fromkeys(["size_bytes", "count", "seconds", "spread", "wrong"], 1)
    row |= {f"{key}_bytes_per_second": 1 for key in ("algbw", "busbw")}
    change = {"verdict": "change", "size": 1 << 19, "gain": 1.5}
    advice = {"bucket_bytes": change, "fusion_bytes": {"verdict": "noise"}, "DDP buckets": change}
    step = {"bucket_cap_mb": 0.5, "line": "DDP(model, bucket_cap_mb=0.5)", "gain": 1.2, "sweep": []}
    step |= {"gain_quartiles": [1.1, 1.3], "compute": "assumed", "compute_seconds": 0.2}
    summary = {"fit": None, "plan_command": None, "ddp_step": step, "advice": advice}
    summary |= {"int8": None, "levels": None}
    settings = {"model": "m", "tensors": 1, "rounds": 3}
    rows = [{"method": "link", "type": "", **row}]
    fusion_view.show(Report("bench fusion", settings, rows, summary), screen.Screen(False))
    out = capsys.readouterr().out
    assert "bucket_bytes=524288 (512 KiB), 1.50x" in out
    assert out.count("bucket_cap_mb=") == 1 and "1.20x (1.10x to 1.30x in half" in out
    assert "taken to be 200 ms" in out
    assert "fusion_bytes: the differences are within noise" in out


def test_pack(tmp_path):
    flags = ["--model", OWN + "bare", "-n", 2, "--plot", tmp_path / "pack.png", "--json"]
    done = run("bench", "pack", *flags, world=1)
    assert done.status == 0, done.err
    rows = done.json["rows"]
    assert len({row["job"] for row in rows}) == 6 and all(row["correct"] for row in rows)
    assert [row["of_copy"] for row in rows if row["method"] == "copy"] == [1] * 6
    assert (tmp_path / "pack.png").read_bytes().startswith(b"\x89PNG")


def test_train_gives_every_method_the_same_loss(tmp_path):
    flags = ["--model", OWN + "with_loss", "--quick", "--clip", "--plot", tmp_path / "train.pdf"]
    done = run("bench", "train", *flags, "--json")
    assert done.status == 0, done.err
    rows = {row["method"]: row for row in done.json["rows"]}
    assert {"DDP", "ZeroRedundancyOptimizer", "FSDP2", "fusedcomm, shard=parameters"} < set(rows)
    assert [row["loss"] for row in rows.values()] == pytest.approx([rows["DDP"]["loss"]] * 7, 1e-4)
    # Weights, gradients and AdamW's two moments; of those, sharding halves at least the moments.
    size = done.json["settings"]["size_bytes"]
    assert rows["DDP"]["peak_bytes"] >= 4 * size
    assert all(row["peak_bytes"] >= 2 * size for row in rows.values())
    assert (tmp_path / "train.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("compiled", ["blocks", "whole"])
def test_train_accumulates_and_compiles(compiled):
    flags = ["--accumulate", 2, "--compile", compiled, "--backend", "aot_eager", "--clip"]
    shard = {"blocks": "parameters", "whole": "none"}[compiled]
    done = run("bench", "train", "--quick", "--shard", shard, *flags, "--json")
    assert done.status == 0, done.err
    losses = [row["loss"] for row in done.json["rows"]]
    assert losses == pytest.approx(losses[:1] * 3, 1e-4)
    assert done.json["settings"]["compile"] == compiled


@pytest.mark.skipif(network.obstacle() is not None, reason="it needs network namespaces")
def test_train_sets_the_link_from_its_compute(capfd):
    assert main(["bench", "train", "--quick", "--shard", "none", "--wire", "20", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    settings, (_, ddp, _) = result["settings"], result["rows"]
    assert settings["wire"] == 20 and "20x compute" in result["environment"]["link"]
    # No load on the machine can make a step faster than the link allows, less its burst.
    assert ddp["seconds"] > 0.4 * settings["size_bytes"] / settings["link_bytes_per_second"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fusion -b 1M -e 1000T", "free for 2 ranks"),
        ("fusion --model no.such:model", "No module named 'no'"),
        (f"fusion --model {OWN}not_a_model", "got int"),
        (f"fusion --model {OWN}fails_on_rank_1", "OSError: no such data on rank 1"),
        (f"fusion --model {OWN}differs_by_rank", "different models"),
        (f"train --model {OWN}bare", "return (model, loss)"),
        (f"train --model {OWN}bad_loss", "raised RuntimeError"),
        ("train --ranks 3", "the launcher started 2"),
        ("train --link 1gbit", "starts itself"),
        ("train --wire 1.3", "starts itself"),
    ],
)
def test_what_the_ranks_refuse_is_said_once(line, cause):
    done = run("bench", *line.split())
    (error,) = done.err.replace("building the model\n", "").splitlines()
    assert done.status == 1 and cause in error


@pytest.fixture
def start():
    with mock.patch.object(ranks, "start", return_value=0) as start:
        yield start


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fusion -b lots", "a size such as"),
        ("fusion -b 0", "at least 8 bytes"),
        ("fusion -b 2M -e 1M", "larger than -e"),
        ("fusion -f 1", "at least 2"),
        ("fusion -e 1K", "needs sizes above"),
        ("fusion --model resnet5", "package.module:function"),
        ("fusion --profile missing.json", "cannot read"),
        ("fusion --save-profile p.json", "needs --compute-ms"),
        ("fusion --profile p.json --json p.json", "the same file"),
        ("fusion --json --csv", "cannot both print"),
        ("fusion --link 1bit", "at least 1mbit"),
        ("pack --csv missing/out.csv", "cannot write"),
        ("pack --plot out.txt", ".png"),
        ("pack --job cast_scale_norm -d float16", "needs --dtype float32"),
        ("train --ranks 99999999", "do not fit"),
        ("train --model a:b --scale 2", "built-in"),
        ("train --wire 0", "from 0.01 to 100"),
        ("train --wire nan", "from 0.01 to 100"),
        ("train --wire 1 --link 1gbit", "give one of them"),
        ("train --accumulate 0", "positive"),
        ("train --backend aot_eager", "needs --compile"),
    ],
)
def test_a_bad_flag_gets_one_line_before_any_rank_starts(
    line, cause, start, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as exit:
        raise SystemExit(main(["bench", *line.split()]))
    (error,) = capsys.readouterr().err.splitlines()
    assert exit.value.code in (1, 2) and cause in error and not start.called


def test_a_missing_matplotlib_is_found_before_measuring(start, capsys, tmp_path):
    with mock.patch.object(charts, "find_spec", return_value=None):
        assert main(["bench", "pack", "--plot", str(tmp_path / "x.png")]) == 1
    assert "extra 'plot'" in capsys.readouterr().err and not start.called


def test_without_root_a_link_falls_back_to_loopback(start, capsys):
    with mock.patch.object(network.os, "geteuid", return_value=1000):
        assert main(["bench", "fusion", "--link", "1gbit"]) == 0
    assert "needs root on Linux: using loopback" in capsys.readouterr().err
    _, line = start.call_args.args
    assert line[-1] == "--started-on=loopback"
