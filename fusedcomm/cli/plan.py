"""fusedcomm plan: predicts a training step with DDP and with us, on any cluster."""

import argparse
import json
import os
from dataclasses import replace
from itertools import combinations

from ..errors import InputError
from ..planning.builtin import (
    DEFAULT_LATENCY,
    DEFAULT_LAUNCH,
    ITEMSIZES,
    MODELS,
    builtin_profile,
    network,
)
from ..planning.operation import KINDS
from ..planning.plan import Plan
from ..planning.profile import Profile
from . import arguments, forecast, lanes

_EXAMPLE = "fusedcomm plan --model resnet50 --ranks 64 --link 10gbit --compute-ms 200"


def register(commands: arguments.Commands) -> None:
    parser = commands.add_parser(
        "plan",
        help="predict the step time with DDP and with fusedcomm",
        description="Predicts a training step with DDP and with fusedcomm. Needs no GPU.",
        epilog=f"example: {_EXAMPLE}",
    )
    parser.set_defaults(run=run)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--model", type=arguments.model(MODELS), metavar="NAME", help=", ".join(MODELS)
    )
    source.add_argument("--profile", metavar="FILE", help="a profile saved from a training run")

    add = parser.add_argument_group("workload and cluster (these override a profile)").add_argument
    add("--ranks", type=arguments.positive, metavar="N", help="the world size")
    add("--link", type=arguments.rate, metavar="RATE", help="per rank, such as 10gbit or 3GB/s")
    add("--compute-ms", type=arguments.milliseconds, metavar="MS", help="forward and backward")
    add("--optimizer-ms", type=arguments.milliseconds, metavar="MS", help="default: 0")
    for flag, what, default in (
        ("--latency", "per message on --link", DEFAULT_LATENCY),
        ("--launch", "host time per operation", DEFAULT_LAUNCH),
    ):
        text = f"{what}; default: {default * 1e6:g}us"
        add(flag, type=arguments.duration, metavar="TIME", help=text)
    add("--dtype", choices=ITEMSIZES, help="of --model's parameters; default: float32")

    add = parser.add_argument_group("mode, as in fc.parallelize").add_argument
    add("--shard", choices=KINDS, help="default: none")
    add("--overlap-forward", action="store_true", help="save and show the overlapped plan")
    add("--wire-dtype", choices=ITEMSIZES, help="the dtype in which gradients travel")
    add("--memory-limit", type=arguments.size, metavar="SIZE", help="for --shard parameters")
    add("--plan", metavar="FILE", help="predict a saved plan instead of searching")

    add = parser.add_argument_group("output").add_argument
    add("--show", action="store_true", help="list the plan's operations")
    add("--save", metavar="FILE", help="write the plan")
    add("--save-profile", metavar="FILE", help="write the profile")
    add("--picture", metavar="FILE", help="draw the compute and link lanes: .png, .svg or .pdf")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(options: argparse.Namespace) -> int:
    _check_outputs(options)
    profile, assumptions = _builtin(options) if options.model else _recorded(options)
    if options.wire_dtype:
        profile = replace(profile, wire_itemsize=ITEMSIZES[options.wire_dtype])
    given = None if options.plan is None else Plan.load(options.plan)
    shard, limit = options.shard or "none", options.memory_limit
    if given is not None:
        if options.shard not in (None, given.shard):
            raise InputError(f'--shard {shard} differs from the plan\'s shard="{given.shard}"')
        if limit is not None:
            given = replace(given, memory_limit_bytes=limit)
        shard = given.shard
    elif limit is not None and shard != "parameters":
        raise InputError("--memory-limit needs --shard parameters")
    name = options.model or os.path.basename(options.profile)
    result = forecast.make(name, profile, assumptions, shard, limit, given)
    row = result.ours[-1 if options.overlap_forward else 0]
    assert row.plan is not None
    written = []
    if options.save is not None:
        row.plan.save(options.save)
        written.append(f"Wrote the plan of the row '{row.label}' to {options.save}")
    if options.save_profile is not None:
        profile.save(options.save_profile)
        written.append(f"Wrote the profile to {options.save_profile}")
    if options.picture is not None:
        lanes.draw(result, options.picture)
        written.append(f"Wrote the picture to {options.picture}")
    if options.json:
        print(json.dumps(forecast.to_json(result), indent=2))
    else:
        forecast.show(result, row.plan if options.show else None, written)
    return 0


def _check_outputs(options: argparse.Namespace) -> None:
    flags = ("profile", "plan", "save", "save_profile", "picture")
    paths = [(flag, path) for flag in flags if (path := getattr(options, flag))]
    for (one, first), (other, second) in combinations(paths, 2):
        if os.path.realpath(first) == os.path.realpath(second):
            both = f"--{one} and --{other}".replace("_", "-")
            raise InputError(f"{both} name the same file, {second}")
    if options.picture is not None:
        lanes.check(options.picture)


def _builtin(options: argparse.Namespace) -> tuple[Profile, list[str]]:
    needed = {"--ranks": options.ranks, "--link": options.link, "--compute-ms": options.compute_ms}
    if missing := [flag for flag, value in needed.items() if value is None]:
        raise InputError(f"--model needs {', '.join(missing)}, as in: {_EXAMPLE}")
    profile = builtin_profile(
        options.model,
        world=options.ranks,
        bytes_per_second=options.link,
        compute_seconds=options.compute_ms,
        optimizer_seconds=options.optimizer_ms or 0.0,
        latency=_latency(options),
        launch_seconds=DEFAULT_LAUNCH if options.launch is None else options.launch,
        dtype=options.dtype or "float32",
    )
    shared = "Compute is shared among layers by multiply-adds; backward takes twice forward's time."
    return profile, [_describe_link(options), shared]


def _recorded(options: argparse.Namespace) -> tuple[Profile, list[str]]:
    if options.dtype:
        raise InputError("--dtype applies to --model: a profile has its parameters' dtypes")
    profile = Profile.load(options.profile)
    world = options.ranks or profile.world
    assumptions = [f"The link is the profile's, at {profile.world} ranks."]
    if options.link is not None:
        links = network(world, options.link, _latency(options))
        profile = replace(profile, world=world, links=links)
        assumptions = [_describe_link(options)]
    elif options.latency is not None:
        raise InputError("--latency needs --link")
    elif world != profile.world:
        if profile.world == 1:
            raise InputError("this profile is of one rank and has measured no link: give --link")
        profile = profile.at_world(world)
        assumptions[0] += " Bytes sent grow as (n-1)/n, and latency as log2(n)."
    if options.compute_ms is not None:
        profile = profile.at_speed(options.compute_ms)
        assumptions.append("Every layer's time is scaled alike to reach --compute-ms.")
    if options.optimizer_ms is not None:
        profile = replace(profile, optimizer_seconds=options.optimizer_ms)
    if options.launch is not None:
        profile = replace(profile, launch_seconds=options.launch)
    return profile, assumptions


def _latency(options: argparse.Namespace) -> float:
    return DEFAULT_LATENCY if options.latency is None else float(options.latency)


def _describe_link(options: argparse.Namespace) -> str:
    return (
        f"Each rank has a link of its own: {options.link * 8e-9:g} Gbit/s "
        f"({options.link * 1e-9:g} GB/s) each way, {_latency(options) * 1e6:g} us per message, "
        "with bandwidth-optimal collectives."
    )
