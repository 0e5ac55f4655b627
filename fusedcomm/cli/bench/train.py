"""fusedcomm bench train: step time and peak memory beside DDP, ZeRO and FSDP2."""

import functools
import gc
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...errors import InputError
from ...measure.results import Report, Row
from ...units import format_bytes
from .. import arguments, charts, measuring
from ..measuring import Options
from ..screen import Progress, Screen, count

if TYPE_CHECKING:
    import torch
    from matplotlib.figure import Figure

    from ...measure.train import Contender, Workload

_MODELS = ("transformer", "small-transformer", "mlp", "resnet50", "distilgpt2")
# Per mode, torch's way and then ours.
_MODES = {
    "none": ("DDP", "DDP 25 MB", "fc none", "fc none overlap"),
    "optimizer": ("ZeRO", "fc optimizer", "fc optimizer overlap"),
    "parameters": ("FSDP2", "fc parameters"),
}
_WIRES = {"bfloat16": "bf16", "int8": "int8", "int4": "int4"}
_LABELS = {
    "compute": "no communication",
    "DDP 25 MB": "DDP, gradient_as_bucket_view",
    "ZeRO": "ZeroRedundancyOptimizer",
}
# These would load on first use, and count as the memory of whoever came first.
_IMPORTS = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.optim")
_STEPS_FOR_MEMORY = 5  # The last of them follows a plan.


def register(commands: arguments.Commands) -> None:
    text = "Trains a model with fc.parallelize, DDP, ZeroRedundancyOptimizer and FSDP2, in turns."
    parser = commands.add_parser("train", help="step time and peak memory", description=text)
    add = parser.add_argument
    text = f"{', '.join(_MODELS)} or package.module:function; default: transformer"
    add("--model", type=arguments.model(_MODELS, own=True), help=text)
    add("--shard", choices=_MODES, action="append", help="may be repeated; default: all")
    add("--scale", type=arguments.positive, metavar="N", help="multiplies a built-in model's batch")
    add("--clip", action="store_true", help="clip the gradients by their norm in each step")
    text = "passes in a step, all but the last without communication; default: 1"
    add("--accumulate", type=arguments.positive, default=1, metavar="N", help=text)
    add("--compile", choices=("blocks", "whole"), help="torch.compile each block, or the model")
    add("--backend", choices=("inductor", "aot_eager"), help="of --compile; default: inductor")
    text = "bucket_cap_mb of DDP with gradient_as_bucket_view; default: 25"
    add("--bucket-mb", type=arguments.positive, default=25, metavar="N", help=text)
    text = "add a row for each mode on this wire; may be repeated"
    add("--wire-dtype", choices=_WIRES, action="append", default=[], help=text)
    add("-n", "--rounds", type=arguments.positive, metavar="N", help="default: 5")
    command = measuring.Command(
        measure, show, draw, _validate, imports=_IMPORTS, fits_link=True, has_levels=True
    )
    measuring.add_options(parser, command)


def _validate(options: Options) -> None:
    if options.scale and ":" in (options.model or ""):
        raise InputError("--scale applies to a built-in model: yours makes its own batch")
    if options.backend and not options.compile:
        raise InputError("--backend needs --compile")


def measure(options: Options, device: "torch.device", progress: Progress) -> Report:
    import torch.distributed as dist

    from ...measure import models, together, train, wire
    from ...measure.turns import speedup

    model = options.model or ("small mlp" if options.quick else "transformer")
    rounds = options.rounds or (3 if options.quick else 5)
    names = ["compute", *(name for mode in _MODES for name in _names(options, mode))]
    with together.all_or_none():
        if ":" in model:
            workload = models.workload(model, *models.load(model, device), device)
        elif options.model is None and options.quick:
            workload = models.small(options.scale or 1, device)
        else:
            workload = train.make_workload(model, options.scale or 1, device)
    total = sum(p.nbytes for p in workload.model.parameters())
    what = f"keeping {len(names)} copies of a model of {format_bytes(total)} in training"
    together.require_memory(4 * total * len(names), device, what)
    notes = [
        f"Peak memory is the most that a method allocated in its first {_STEPS_FOR_MEMORY} steps."
    ]
    if "FSDP2" in names and device.type == "cuda" and "nccl" not in dist.get_backend_config():
        names.remove("FSDP2")
        notes.append("FSDP2 is left out: on a GPU it needs NCCL, and so a GPU for each rank.")

    backend = options.backend or "inductor"

    def make(name: str, own: "Workload") -> "Contender":
        return train.Contender(
            name,
            own,
            options.clip,
            options.accumulate,
            options.compile,
            backend,
            options.node_ranks,
        )

    make("compute", workload).step()  # Libraries make their workspaces once.
    rate = None
    if options.wire and measuring.is_limited(options):
        progress.stage("setting the link")(0)
        rate, fitted = wire.fit_link(make("compute", workload), options.wire, device)
    tick, contenders, peaks = progress.stage("measuring memory"), [], []
    losses: dict[str, list[torch.Tensor]] = {name: [] for name in names}
    for number, name in enumerate(names):
        tick(number / len(names))
        own = functools.partial(make, name.replace("25", str(options.bucket_mb)))
        contender, peak = _start(own, workload, device, losses[name])
        contenders.append(contender)
        peaks.append(peak)
    steps = 1 if options.quick else 3
    progress.stage(f"timing {count(rounds, 'round')}")(0)
    measured = together.slowest(train.step_times(contenders, device, rounds, steps))
    timings = dict(zip(names, measured.values()))
    rows, common = [], min(map(len, losses.values()))  # Some took more steps to warm up.
    for name, on_ranks in zip(names, zip(*together.gather(peaks))):
        shard = next((mode for mode in _MODES if name in _names(options, mode)), None)
        peer = _MODES[shard][0] if shard and _MODES[shard][0] in names else None
        loss = float(losses[name][common - 1])
        rows.append(
            {
                "method": _LABELS.get(name) or _label(name),
                "shard": shard,
                "seconds": timings[name].median,
                "spread": timings[name].spread,
                "speedup": speedup(timings[name], timings[peer]) if peer else None,
                "peak_bytes": max(on_ranks),
                "loss": loss if math.isfinite(loss) else None,
            }
        )
    step = common // options.accumulate
    notes.append(f"Speedup is against the first row of its group. The loss is step {step}'s.")
    if "DDP 25 MB" in names:
        notes.append(f"The row with gradient_as_bucket_view has bucket_cap_mb={options.bucket_mb}.")
    if rate is not None:
        found = options.wire * fitted / timings["compute"].median
        notes.append(
            f"The link was set to {rate * 1e-9:.3g} Gbit/s: an all-reduce takes {found:.2f} times "
            f"the first row's step. If that is far from {options.wire:g}, run again."
        )
    if options.quick:
        notes.append("--quick times single steps: compare the methods by a full run.")
    settings = {"model": model, "size_bytes": total, "scale": options.scale or 1}
    settings |= {"clip": options.clip, "rounds": rounds, "quick": options.quick}
    settings |= {"accumulate": options.accumulate, "compile": options.compile}
    settings |= {"compile_backend": options.compile and backend, "bucket_mb": options.bucket_mb}
    settings |= {"wire": rate and options.wire, "link_bytes_per_second": rate and rate / 8}
    settings |= {"node_ranks": options.node_ranks}
    return Report("bench train", settings, rows, notes=notes)


def _names(options: Options, mode: str) -> list[str]:
    if mode not in (options.shard or _MODES):
        return []
    names = [_MODES[mode][0], f"fc {mode}"] if options.quick else list(_MODES[mode])
    others = [
        *map(_WIRES.get, dict.fromkeys(options.wire_dtype)),
        *["flat"] * bool(options.node_ranks),
    ]
    return names + [f"{names[-1]} {other}" for other in others]


def _label(name: str) -> str:
    if not name.startswith("fc "):
        return name
    return "fusedcomm, shard=" + ", ".join(name.split()[1:])


def _start(
    make: Callable[["Workload"], "Contender"],
    workload: "Workload",
    device: "torch.device",
    losses: list["torch.Tensor"],
) -> tuple["Contender", int]:
    """A contender that appends each loss to `losses`, and its peak memory."""
    from ...measure.memory import PeakMemory

    def noted(model: "torch.nn.Module") -> "torch.Tensor":
        loss = workload.loss(model)
        losses.append(loss.detach())
        return loss

    gc.collect()  # What an earlier contender frees would be credited to this one.
    with PeakMemory(device) as memory:
        contender = make(workload._replace(loss=noted))
        memory.restart()  # Making it took a whole copy of the model, which training need not.
        for _ in range(_STEPS_FOR_MEMORY):
            contender.step()
        contender.finish()
    return contender, memory.peak_bytes


def show(report: Report, screen: Screen) -> None:
    settings = report.settings
    size = format_bytes(settings["size_bytes"])
    screen.heading(f"Training {settings['model']} ({size} of parameters) with AdamW")
    groups = [[_cells(r) for r in report.rows if r["shard"] == mode] for mode in (None, *_MODES)]
    headings = ["method\n", "step\nms", "spread\n", "speedup\n", "peak\nMiB", "loss\n"]
    screen.table(headings, filter(None, groups))
    screen.line()
    rounds = count(settings["rounds"], "round")
    screen.notes([f"Times are the slowest rank's: the median of {rounds}.", *report.notes])


def _cells(row: Row) -> list[str]:
    return [
        row["method"],
        f"{row['seconds'] * 1e3:.1f}",
        f"{row['spread']:.0%}",
        "" if row["speedup"] is None else f"{row['speedup']:.2f}x",
        f"{row['peak_bytes'] / 2**20:.1f}",
        "not finite" if row["loss"] is None else f"{row['loss']:.4g}",
    ]


def draw(report: Report, figure: "Figure") -> None:
    rows = report.rows
    methods = [row["method"] for row in rows]
    colours = [
        charts.OURS[0] if method.startswith("fusedcomm") else charts.THEIRS[0] for method in methods
    ]
    colours[0] = charts.NEUTRAL
    left, right = figure.subplots(1, 2, sharey=True)
    times, spreads = [row["seconds"] * 1e3 for row in rows], [row["spread"] for row in rows]
    charts.bars(left, methods, times, colours, spreads)
    charts.bars(right, methods, [row["peak_bytes"] / 2**20 for row in rows], colours)
    left.set_xlabel("step time, milliseconds")
    right.set_xlabel("peak memory of a rank, MiB")
