"""fusedcomm bench pack: our kernels beside torch's best, and beside a plain copy."""

from itertools import groupby
from math import prod
from typing import TYPE_CHECKING

from ...errors import FusedCommError, InputError
from ...measure.results import Report, Row
from ...planning.architectures import ARCHITECTURES
from ...planning.builtin import ITEMSIZES
from ...units import format_bytes
from .. import arguments, charts, measuring
from ..measuring import Options
from ..screen import Progress, Screen, count

if TYPE_CHECKING:
    import torch
    from matplotlib.figure import Figure

_MODELS = [*ARCHITECTURES, "2000x256"]
_JOBS = {
    "pack": "pack",
    "unpack": "unpack",
    "round_trip": "pack with a scale, then unpack",
    "pack_shards": "pack for a reduce-scatter over 8 ranks",
    "cast_scale_norm": "cast to bfloat16, scale and take the norm",
    "drop_in": "flatten, which allocates",
}


def register(commands: arguments.Commands) -> None:
    text = "Times packing and unpacking beside torch's ways, and beside a plain copy."
    parser = commands.add_parser("pack", help="time the kernels beside torch's", description=text)
    add = parser.add_argument
    text = f"{', '.join(_MODELS)} or package.module:function; default: resnet50"
    add("--model", type=arguments.model(_MODELS, own=True), help=text)
    add("--job", choices=_JOBS, action="append", help="may be repeated; default: all")
    add("-d", "--dtype", choices=ITEMSIZES, default="float32", help="default: %(default)s")
    add("-n", "--rounds", type=arguments.positive, metavar="N", help="default: 15")
    measuring.add_options(parser, measuring.Command(measure, show, draw, _jobs, ranks=1))


def _jobs(options: Options) -> list[str]:
    if options.dtype == "float32":
        return list(dict.fromkeys(options.job or _JOBS))
    if "cast_scale_norm" in (options.job or ()):
        raise InputError("--job cast_scale_norm needs --dtype float32")
    return [job for job in dict.fromkeys(options.job or _JOBS) if job != "cast_scale_norm"]


def measure(options: Options, device: "torch.device", progress: Progress) -> Report:
    import torch
    import torch.distributed as dist

    from ...measure import pack, together, workloads
    from ...measure.turns import in_turns, speedup

    name = options.model or ("2000x256" if options.quick else "resnet50")
    rounds, dtype = options.rounds or (5 if options.quick else 15), getattr(torch, options.dtype)
    with together.all_or_none():
        shapes = _own_shapes(name) if ":" in name else list(workloads.WORKLOADS[name]().values())
    total = sum(map(prod, shapes)) * dtype.itemsize
    together.require_memory(9 * total, device, f"packing {format_bytes(total)}")
    torch.manual_seed(0)
    tensors = [torch.empty(shape, dtype=dtype, device=device).uniform_(-1, 1) for shape in shapes]
    settings = {"model": name, "tensors": len(tensors), "size_bytes": total, "type": options.dtype}
    report = Report("bench pack", settings | {"rounds": rounds, "quick": options.quick}, [])
    jobs, tick = _jobs(options), progress.stage("packing")
    for number, title in enumerate(jobs):
        tick(number / len(jobs))
        job: pack.Job = getattr(pack, title)(tensors)
        problem = None
        try:
            job.verify()
        except FusedCommError as error:
            problem = f"{title}: {error}"
        problems = sorted(set(filter(None, together.gather(problem))))
        report.faults += problems
        calls = 5 if device.type == "cuda" else 1
        results = in_turns(
            job.contenders, device, rounds=rounds, calls=calls, warmup=1, before=dist.barrier
        )
        wall, host, on_device = (
            together.slowest({method: getattr(each, clock) for method, each in results.items()})
            for clock in ("wall", "host", "device")
        )
        report.rows += [
            {
                "job": title,
                "method": method,
                "seconds": wall[method].median,
                "spread": wall[method].spread,
                "host_seconds": host[method].median,
                "device_seconds": on_device[method].median,
                "bytes_per_second": job.moved_bytes / on_device[method].median,
                "of_copy": speedup(on_device[method], on_device[pack.COPY]),
                "our_speedup": speedup(wall[pack.OURS], wall[method]),
                "correct": not problems,
            }
            for method in results
        ]
        del job  # Its buffers would stay while the next job makes its own.
    report.notes = [
        "copy is the ceiling: plain copies that read and write as many bytes.",
        "host is until the call returns, and device is the GPU's time when it never waits for the "
        "host."
        if device.type == "cuda"
        else "On the CPU the caller does the work, so host and device time are the same.",
    ]
    return report


def _own_shapes(name: str) -> list[tuple[int, ...]]:
    import torch

    from ...measure import models

    model, _ = models.load(name, torch.device("cpu"))
    return [tuple(p.shape) for p in model.parameters() if p.requires_grad and p.numel()]


def _by_job(report: Report) -> dict[str, list[Row]]:
    return {job: list(rows) for job, rows in groupby(report.rows, lambda row: row["job"])}


def show(report: Report, screen: Screen) -> None:
    settings = report.settings
    screen.heading(
        f"{settings['model']}: {count(settings['tensors'], 'tensor')}, "
        f"{format_bytes(settings['size_bytes'])} of {settings['type']}"
    )
    headings = ["job\n", "method\n", "time\nus", "spread\n", "host\nus", "device\nus"]
    headings += ["device\nGB/s", "of\ncopy", "our\nspeedup"]
    screen.table(headings, (map(_cells, rows) for rows in _by_job(report).values()), left=2)
    screen.line()
    screen.notes(report.notes)


def _cells(row: Row) -> list[str]:
    return [
        row["job"],
        row["method"],
        f"{row['seconds'] * 1e6:.1f}",
        f"{row['spread']:.0%}",
        *(f"{row[key] * 1e6:.1f}" for key in ("host_seconds", "device_seconds")),
        f"{row['bytes_per_second'] / 1e9:.1f}",
        f"{row['of_copy']:.0%}",
        "" if row["method"] in ("fusedcomm", "copy") else f"{row['our_speedup']:.2f}x",
    ]


def draw(report: Report, figure: "Figure") -> None:
    jobs = _by_job(report)
    columns = min(len(jobs), 2)
    lines = -(-len(jobs) // columns)
    figure.set_size_inches(11, 1 + 2.1 * lines)
    special = {"fusedcomm": charts.OURS[0], "copy": charts.NEUTRAL}
    for place, (job, rows) in enumerate(jobs.items(), start=1):
        axes = figure.add_subplot(lines, columns, place)
        methods = [row["method"] for row in rows]
        colours = [special.get(method, charts.THEIRS[0]) for method in methods]
        times, spreads = [row["seconds"] * 1e3 for row in rows], [row["spread"] for row in rows]
        charts.bars(axes, methods, times, colours, spreads)
        axes.set_title(_JOBS[job], loc="left", fontsize=10)
        axes.set_xlabel("milliseconds")
