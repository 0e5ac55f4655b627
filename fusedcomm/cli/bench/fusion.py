"""fusedcomm bench fusion: which bucket size to use, with us and with DDP."""

import argparse
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...errors import InputError
from ...measure.results import Report, Row
from ...planning.builtin import ITEMSIZES, MODELS, builtin_profile, network
from ...planning.profile import Link, Parameter, Profile
from ...units import format_bytes
from .. import arguments, measuring
from ..measuring import Options
from ..screen import Progress
from . import fusion_view

if TYPE_CHECKING:
    import torch

    from ...measure.fusion import Measured
    from ...measure.train import Workload

_QUICK_BYTES, _QUICK_TENSORS = 2 << 20, 32
# The model is not swept at a size that would cut it into more, as `-b 8` would.
_MOST_PARTS = 2048
_STAND_IN_COMPUTE = 0.2
_GRADIENT_DTYPES = {**ITEMSIZES, "float64": 8}


def register(commands: arguments.Commands) -> None:
    parser = commands.add_parser(
        "fusion",
        help="find the best bucket size, for fusedcomm and for DDP",
        description="Measures the link, and all-reduces a model's gradients at each size.",
        epilog="example: fusedcomm bench fusion --model gpt2 -b 1M -e 128M -f 2",
    )
    source = parser.add_mutually_exclusive_group()
    text = f"{', '.join(MODELS)} or package.module:function; default: resnet50"
    source.add_argument("--model", type=arguments.model(MODELS, own=True), help=text)
    source.add_argument("--profile", metavar="FILE", help="a profile saved from a training run")
    add = parser.add_argument
    add("-b", "--minbytes", type=arguments.size, metavar="SIZE", help="first size; default: 512K")
    add("-e", "--maxbytes", type=arguments.size, metavar="SIZE", help="last size; default: 64M")
    add("-f", "--stepfactor", type=arguments.positive, metavar="N", help="default: 2")
    add("-n", "--rounds", type=arguments.positive, metavar="N", help="default: 7")
    add("-d", "--dtype", choices=ITEMSIZES, help="of a built-in model; default: float32")
    text = "forward and backward; default: as long as an all-reduce of the gradients"
    add("--compute-ms", type=arguments.milliseconds, metavar="MS", help=text)
    add("--save-profile", metavar="FILE", help="write the model and the link, for `fusedcomm plan`")
    command = measuring.Command(
        measure, fusion_view.show, fusion_view.draw, _validate, has_levels=True
    )
    measuring.add_options(parser, command)


def sizes_of(options: argparse.Namespace) -> list[int]:
    first, last, factor = (256 << 10, 4 << 20, 4) if options.quick else (512 << 10, 64 << 20, 2)
    if options.minbytes is not None:
        first, last = options.minbytes, max(last, options.minbytes)
    if options.maxbytes is not None:
        last = options.maxbytes
        first = first if options.minbytes is not None else min(first, last)
    if first < 8:
        raise InputError(f"-b and -e: expected at least 8 bytes, got {first}")
    if first > last:
        raise InputError(f"-b {format_bytes(first)} is larger than -e {format_bytes(last)}")
    if (factor := options.stepfactor or factor) < 2:
        raise InputError("-f: expected a factor of at least 2")
    sizes = [first]
    while sizes[-1] * factor <= last:
        sizes.append(sizes[-1] * factor)
    return sizes


def _validate(options: Options) -> None:
    sizes = sizes_of(options)
    own = ":" in (options.model or "")
    if options.dtype and (own or options.profile is not None):
        raise InputError("--dtype applies to a built-in model: others have their own dtypes")
    if options.profile is None and not own:
        _require_compute(options)
    if not own:
        _model_sizes(sizes, _gradients(_described(options), options.quick))


def _require_compute(options: Options) -> None:
    if options.save_profile is not None and options.compute_ms is None:
        raise InputError("--save-profile needs --compute-ms, since this model is not run here")


def _described(options: Options) -> Profile:
    if options.profile is not None:
        profile = Profile.load(options.profile)
        return profile if options.compute_ms is None else profile.at_speed(options.compute_ms)
    return builtin_profile(
        options.model or "resnet50",
        world=1,
        bytes_per_second=1.0,
        compute_seconds=_compute(options),
        dtype=options.dtype or "float32",
    )


def _compute(options: Options) -> float:
    return _STAND_IN_COMPUTE if options.compute_ms is None else float(options.compute_ms)


def _profile(options: Options, device: "torch.device") -> tuple[Profile, bool, "Workload | None"]:
    """The model, whether its compute time is known, and the user's own if it can be run."""
    from ...measure import together

    timed = options.compute_ms is not None
    if ":" not in (options.model or ""):
        return _described(options), timed or options.profile is not None, None
    from ...measure import models

    with together.all_or_none():
        model, loss = models.load(options.model, device)
        if loss is None:
            _require_compute(options)
        else:
            workload = models.workload(options.model, model, loss, device)
    if loss is None:
        return models.estimate_profile(model, _compute(options)), timed, None
    profile = models.record_profile(workload)
    return (
        (profile.at_speed(options.compute_ms), True, None) if timed else (profile, True, workload)
    )


def _gradients(profile: Profile, quick: bool) -> list[Parameter]:
    trained = [p for p in profile.parameters if p.trainable and p.numel]
    if not trained:
        raise InputError("the model has no parameter to train")
    for p in trained:
        if _GRADIENT_DTYPES.get(p.dtype) != p.itemsize:
            expected = ", ".join(_GRADIENT_DTYPES)
            raise InputError(f"parameter {p.name!r}: expected one of {expected}, got {p.dtype}")
    if not quick:
        return trained
    room = _QUICK_BYTES
    kept: list[Parameter] = []
    for p in trained:
        if p.nbytes <= room and len(kept) < _QUICK_TENSORS:
            kept.append(p)
            room -= p.nbytes
    return kept or [replace(trained[0], numel=_QUICK_BYTES // trained[0].itemsize)]


def _model_sizes(sizes: list[int], gradients: Sequence[Parameter]) -> list[int]:
    """Past the first size that holds the whole model, nothing changes."""
    total = sum(p.nbytes for p in gradients)
    usable = [size for size in sizes if size * _MOST_PARTS >= total]
    if not usable:
        least = format_bytes(total / _MOST_PARTS)
        raise InputError(f"-e: a model of {format_bytes(total)} needs sizes above {least}")
    return usable[: 1 + sum(size < total for size in usable)]


def measure(options: Options, device: "torch.device", progress: Progress) -> Report:
    import torch
    import torch.distributed as dist

    from ...measure import advice, ddp_advice, fusion, together, wires

    world, rounds = dist.get_world_size(), options.rounds or (5 if options.quick else 7)
    progress.stage("preparing the model")(0)
    profile, timed, workload = _profile(options, device)
    with together.all_or_none():
        gradients, sizes = _gradients(profile, options.quick), sizes_of(options)
        swept = _model_sizes(sizes, gradients)
    if len(set(map(str, together.gather([(p.numel, p.dtype) for p in gradients])))) > 1:
        raise together.SharedError("the ranks have different models")
    total, dtypes = sum(p.nbytes for p in gradients), Counter(p.dtype for p in gradients)
    together.require_memory(5 * total, device, f"a model of {format_bytes(total)}")
    together.require_memory(3 * sizes[-1], device, f"-e {format_bytes(sizes[-1])}")

    name = dtypes.most_common(1)[0][0]
    messages = sorted({8, *sizes})
    tick = progress.stage("measuring the link")
    link = fusion.measure_link(messages, getattr(torch, name), device, rounds, tick)
    model = fusion.sweep(gradients, swept, device, rounds, progress.stage("sweeping sizes"))

    rows = [_row(each, name, world) for each in link]
    rows += [_row(each, name if len(dtypes) == 1 else "mixed", world) for each in model]
    label = options.profile or options.model or "resnet50"
    report = Report("bench fusion", {"model": label, "tensors": len(gradients)}, rows)
    report.settings |= {"rounds": rounds, "quick": options.quick}
    report.summary = {"fit": None, "advice": {}, "ddp_step": None, "plan_command": None}
    report.summary |= dict.fromkeys([*fusion_view.WIRES, "levels"])
    report.faults = [_fault(each) for each in link + model if each.wrong]
    if total < (whole := sum(p.nbytes for p in profile.parameters if p.trainable)):
        part = f"{format_bytes(total)} of the model's {format_bytes(whole)}"
        report.notes.append(f"--quick took {part}: choose a size from a full run.")
    if swept[0] != sizes[0]:
        least = format_bytes(swept[0])
        report.notes.append(f"Sizes below {least} would cut the model into too many parts.")
    if world == 1 or report.faults:
        cause = "Results were wrong" if report.faults else "One rank sends nothing"
        report.notes.append(f"{cause}, so there is no fit and no recommendation.")
    else:
        progress.stage("trying wires and levels")(0)
        for wire in fusion_view.WIRES:
            report.summary[wire] = wires.gain_of(wire, gradients, device, rounds)
        report.summary["levels"] = wires.levels(device, options.node_ranks, report.notes)
        enough = rounds >= advice.LEAST_ROUNDS
        report.notes += [] if enough else [f"A recommendation needs {advice.LEAST_ROUNDS} rounds."]
        for method in fusion.OURS if enough else ():
            timings = {each.setting or 0: each.timing for each in model if each.method == method}
            found = advice.advise(timings.pop(0), timings, fusion.default_size(method, device))
            report.summary["advice"][method] = found._asdict()
        if enough:
            alone = next(each for each in model if each.method == fusion.DDP).timing.median
            paced = profile if timed else profile.at_speed(alone)
            sources = paced, gradients, None if options.quick else workload
            tick = progress.stage("timing stock DDP")
            ddp_advice.add(report, *sources, swept, device, rounds, tick, timed)
        if fit := advice.fit_link({each.nbytes: each.timing.median for each in link}):
            report.summary["fit"] = vars(fit.link) | {"worst_error": fit.worst_error}
            profile = replace(profile, world=world, links={"all_reduce": fit.link})
            _feed_plan(report, options, profile, saves=dist.get_rank() == 0)
        else:
            report.notes.append("These sizes are too small to show the bandwidth: raise -e.")
    if options.save_profile is not None and report.summary["fit"] is None:
        report.faults.append("--save-profile: nothing was written, since no link was fitted")
    return report


def _row(measured: "Measured", dtype: str, world: int) -> Row:
    algbw = measured.nbytes / measured.timing.median
    return {
        "method": measured.method,
        "setting_bytes": measured.setting,
        "size_bytes": measured.nbytes,
        "count": measured.numel,
        "type": dtype,
        "seconds": measured.timing.median,
        "spread": measured.timing.spread,
        "algbw_bytes_per_second": algbw,
        "busbw_bytes_per_second": algbw * 2 * (world - 1) / world,
        "wrong": measured.wrong,
    }


def _fault(measured: "Measured") -> str:
    size = format_bytes(measured.setting or measured.nbytes)
    return f"{measured.method} at {size}: {measured.wrong} elements are wrong"


def _feed_plan(report: Report, options: Options, profile: Profile, saves: bool) -> None:
    words: list[Any] = [
        "--ranks",
        profile.world,
        *link_flags(profile.link("all_reduce"), profile.world),
    ]
    if options.save_profile is not None:
        words = [f"--profile={options.save_profile}"]
        try:
            if saves:
                profile.save(options.save_profile)
        except InputError as error:  # The measurements are still worth showing.
            report.faults.append(str(error))
    elif options.profile is not None:
        words.insert(0, f"--profile={options.profile}")
        if options.compute_ms is not None:
            words += ["--compute-ms", f"{options.compute_ms * 1e3:g}"]
    elif ":" in (options.model or ""):
        report.notes.append("Add --save-profile FILE to take this model to `fusedcomm plan`.")
        return
    else:
        words = ["--model", report.settings["model"], *words]
        words += ["--dtype", options.dtype] if options.dtype else []
        words += ["--compute-ms", f"{_compute(options) * 1e3:g}"]
    report.summary["plan_command"] = shlex.join(["fusedcomm", "plan", *map(str, words)])


def link_flags(link: Link, world: int) -> list[str]:
    """`fusedcomm plan` takes the wire's rate and a message's latency, not an all-reduce's."""
    unit = network(world, 1.0, 1.0)["all_reduce"]
    megabits = link.bytes_per_second / unit.bytes_per_second * 8e-6
    rate = f"{megabits / 1e3:.2f}gbit" if megabits >= 1e3 else f"{megabits:.2f}mbit"
    return ["--link", rate, "--latency", f"{link.latency / unit.latency * 1e6:.1f}us"]
