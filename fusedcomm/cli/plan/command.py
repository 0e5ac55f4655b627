"""fusedcomm plan: predicts a training step with DDP, with FSDP2 and with us, on any cluster."""

import argparse
import contextlib
import json
import os
import sys
from dataclasses import replace
from itertools import combinations

from ...codecs.specs import SPECS
from ...errors import InputError
from ...planning.builtin import (
    DEFAULT_LATENCY,
    DEFAULT_LAUNCH,
    ITEMSIZES,
    MODELS,
    builtin_profile,
    network,
    vocabulary,
)
from ...planning.cost.rows import Vocabulary, with_lookups
from ...planning.cost.wires import Nodes, routed
from ...planning.fields import printable
from ...planning.placement import Shard, checked, resolve, spread
from ...planning.plan import Plan
from ...planning.profile import Profile, on_wire, without_costs
from ...planning.search import search
from .. import arguments, charts
from . import choices, forecast, forecast_view, lanes, verdict

_WIRES = {name: spec.itemsize for name, spec in SPECS.items() if spec.itemsize}
_EXAMPLE = "fusedcomm plan --model resnet50 --ranks 64 --link 10gbit --compute-ms 200"


def register(commands: arguments.Commands) -> None:
    parser = commands.add_parser(
        "plan",
        help="compare DDP, FSDP2 and our modes, and pick one",
        description="Predicts step time and memory with DDP, FSDP2 and fusedcomm. Needs no GPU.",
        epilog=f"example: {_EXAMPLE}",
    )
    parser.set_defaults(run=run)
    source = parser.add_mutually_exclusive_group(required=True)
    text = f"{', '.join(MODELS)} or package.module:function"
    source.add_argument("--model", type=arguments.model(MODELS, own=True), help=text)
    source.add_argument("--profile", metavar="FILE", help="a profile saved from a training run")

    add = parser.add_argument_group("workload and cluster (these override a profile)").add_argument
    add("--ranks", type=arguments.positive, metavar="N", help="the world size")
    add("--link", type=arguments.rate, metavar="RATE", help="per rank, such as 10gbit or 3GB/s")
    text = "ranks on each node; --link is then the link of a whole node"
    add("--node-ranks", type=arguments.positive, metavar="N", help=text)
    add("--node-link", type=arguments.rate, metavar="RATE", help="per rank, within a node")
    add("--compute-ms", type=arguments.milliseconds, metavar="MS", help="forward and backward")
    add("--optimizer-ms", type=arguments.milliseconds, metavar="MS", help="default: 0")
    for flag, what, default in (
        ("--latency", "per message on --link", DEFAULT_LATENCY),
        ("--launch", "host time per operation", DEFAULT_LAUNCH),
    ):
        text = f"{what}; default: {default * 1e6:g}us"
        add(flag, type=arguments.duration, metavar="TIME", help=text)
    add("--dtype", choices=ITEMSIZES, help="of a built-in model; default: float32")
    text = "that each rank looks up in a step; only the embedding's rows for those travel"
    add("--tokens", type=arguments.positive, metavar="N", help=text)
    add("--clip", action="store_true", help="the loop clips its gradients by their norm")
    add("--accumulate", type=arguments.positive, metavar="N", help="passes in a step; default: 1")

    add = parser.add_argument_group("mode, as in fc.parallelize").add_argument
    modes = "none, optimizer, parameters, auto, or MODE,NAME=MODE,...; default: compare all"
    add("--shard", type=_shard, metavar="MODE", help=modes)
    add("--budget", type=arguments.size, metavar="SIZE", help="memory per rank, less activations")
    add("--overlap-forward", action="store_true", help="save and show the overlapped plan")
    add("--wire-dtype", choices=_WIRES, help="the dtype in which gradients travel")
    add("--memory-limit", type=arguments.size, metavar="SIZE", help="for sharded weights")
    add("--plan", metavar="FILE", help="predict a saved plan instead of searching")

    add = parser.add_argument_group("output").add_argument
    add("--show", action="store_true", help="list the plan's operations")
    add("--save", metavar="FILE", help="write the plan")
    add("--save-profile", metavar="FILE", help="write the profile")
    add("--picture", metavar="FILE", help="draw the compute and link lanes: .png, .svg or .pdf")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(options: argparse.Namespace) -> int:
    _check_outputs(options)
    profile, assumptions = _recorded(options) if options.model is None else _of_a_model(options)
    passes = options.accumulate or profile.passes
    profile = replace(profile, clips=options.clip or profile.clips, passes=passes)
    if options.wire_dtype:
        profile = on_wire(profile, _WIRES[options.wire_dtype])
    nodes = _nodes(options, profile.world, assumptions)
    plain, profile = profile, _best_route(profile, nodes, assumptions)
    given = None if options.plan is None else Plan.load(options.plan)
    shard, limit = _placed(options, profile, given), options.memory_limit
    if given is not None and limit is not None:
        given = replace(given, memory_limit_bytes=limit)
    compared = options.shard is None and given is None
    if shard == "auto":  # The best placements depend on overlap, so there is one row.
        overlaps = [options.overlap_forward or compared]
    else:
        used = set(spread(shard, profile.parameters))
        if limit is not None and "parameters" not in used:
            raise InputError("--memory-limit needs --shard parameters, for some layers at least")
        overlaps = [False] if used and used <= {"parameters", "local"} else [False, True]
    plans = {
        overlap: given
        or search(
            profile,
            shard=shard,
            overlap_forward=overlap,
            memory_limit_bytes=limit,
            budget_bytes=options.budget,
        )
        for overlap in overlaps
    }
    name = options.model or os.path.basename(options.profile)
    result = forecast.make(name, profile, assumptions, plans, shard == "auto", plain)
    if compared:
        result = forecast.with_every_mode(result, options.budget)
    row = result.ours[-1 if options.overlap_forward else 0]
    assert row.plan is not None
    if given is None:
        result = result._replace(choices=choices.compare(plain, row.plan, overlaps[-1], nodes))
    written = []
    if options.save is not None:
        row.plan.save(options.save)
        written.append(f"Wrote the plan of the row '{row.label}' to {options.save}")
    if options.save_profile is not None:
        plain.save(options.save_profile)
        written.append(f"Wrote the profile to {options.save_profile}")
    if options.picture is not None:
        lanes.draw(result, options.picture)
        written.append(f"Wrote the picture to {options.picture}")
    advice = verdict.reach(result, _keywords(options, profile))
    if options.json:
        print(json.dumps(forecast_view.to_json(result, advice), indent=2))
    else:
        forecast_view.show(result, advice, row.plan if options.show else None, written)
    return 0


def _keywords(options: argparse.Namespace, profile: Profile) -> dict[str, str]:
    """Those of fc.parallelize that hold in any mode, as source text."""
    wires = {size: name for name, size in reversed(_WIRES.items())}
    wire = options.wire_dtype or wires.get(profile.wire_itemsize or 0)
    rules = {"": wire} | {p.name: p.wire for p in profile.parameters if p.wire}
    dtypes = {key: f"torch.{own}" if own in _WIRES else None for key, own in rules.items()}
    keyed = ", ".join(f"{key!r}: {dtype}" for key, dtype in dtypes.items())
    values = {
        "wire_dtype": dtypes[""] if len(dtypes) == 1 else f"{{{keyed}}}",
        "memory_limit_bytes": options.memory_limit,
        "budget_bytes": options.budget,
        "ranks_per_node": options.node_ranks,
        "plan": options.plan and repr(options.plan),
    }
    return {name: str(value) for name, value in values.items() if value is not None}


def _nodes(options: argparse.Namespace, world: int, assumptions: list[str]) -> Nodes | None:
    if (options.node_ranks is None) != (options.node_link is None):
        raise InputError("--node-ranks and --node-link go together")
    if options.node_ranks is None:
        return None
    if world % options.node_ranks or options.node_ranks in (1, world):
        raise InputError(
            f"--node-ranks: expected a divisor of the {world} ranks that makes several nodes of "
            f"several ranks, got {options.node_ranks}"
        )
    assumptions.append(
        f"The {options.node_ranks} ranks of a node share that link, and have "
        f"{options.node_link * 1e-9:g} GB/s each among themselves. DDP's ring crosses it once."
    )
    return Nodes(options.node_ranks, options.node_link)


def _best_route(profile: Profile, nodes: Nodes | None, assumptions: list[str]) -> Profile:
    flat, levels = (routed(profile, nodes, two_levels) for two_levels in (False, True))
    if levels.link("all_reduce").bytes_per_second <= flat.link("all_reduce").bytes_per_second:
        return flat
    assumptions.append("fusedcomm reduces in two levels, which is faster here.")
    return levels


def _shard(text: str) -> Shard:
    """ "auto", or modes by name. An entry with no name is the default."""
    if text == "auto":
        return text
    found: dict[str, str] = {}
    for entry in text.split(","):
        name, _, mode = (word.strip() for word in entry.rpartition("="))
        if name in found:
            raise argparse.ArgumentTypeError(
                f"{repr(name) if name else 'the default'} is given twice"
            )
        try:
            found[name] = checked(mode, printable(name) or "the mode")
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
    return found


def _placed(options: argparse.Namespace, profile: Profile, given: Plan | None) -> Shard:
    """ "auto", or each parameter's placement."""
    if options.shard == "auto" or (options.shard is None and options.budget is not None):
        if given is not None:
            flag = "--shard auto" if options.shard else "--budget"
            raise InputError(f"{flag} searches for a plan, so it cannot go with --plan")
        return "auto"
    if options.budget is not None:
        raise InputError("--budget needs --shard auto, or no --shard")
    names = [p.name for p in profile.parameters]
    placements = resolve(options.shard or {}, [[name] for name in names])
    if given is None:
        return dict(zip(names, placements))
    given.arrange(profile)
    for name, asked, planned in zip(names, placements, given.placements):
        if options.shard is not None and asked != planned:
            raise InputError(f"--shard places {name!r} as {asked}, but the plan as {planned}")
    return dict(zip(names, given.placements))


def _check_outputs(options: argparse.Namespace) -> None:
    flags = ("profile", "plan", "save", "save_profile", "picture")
    paths = [(flag, path) for flag in flags if (path := getattr(options, flag))]
    for (one, first), (other, second) in combinations(paths, 2):
        if os.path.realpath(first) == os.path.realpath(second):
            both = f"--{one} and --{other}".replace("_", "-")
            raise InputError(f"{both} name the same file, {second}")
    if options.picture is not None:
        charts.check(options.picture, "--picture")


def _of_a_model(options: argparse.Namespace) -> tuple[Profile, list[str]]:
    own = ":" in options.model
    needed = {"--ranks": options.ranks, "--link": options.link}
    needed |= {} if own else {"--compute-ms": options.compute_ms}
    if missing := [flag for flag, value in needed.items() if value is None]:
        raise InputError(f"--model needs {', '.join(missing)}, as in: {_EXAMPLE}")
    if own:
        return _run_here(options)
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
    return _looked_up(
        profile, [_describe_link(options), shared], vocabulary(options.model), options
    )


def _run_here(options: argparse.Namespace) -> tuple[Profile, list[str]]:
    """The user's model, on one device of this machine."""
    if options.dtype:
        raise InputError("--dtype applies to a built-in model: yours has its own dtypes")
    from ...measure import models
    from ...transport.peers import Peers

    device = Peers.of(None).compute_device()
    with contextlib.redirect_stdout(sys.stderr):  # What it prints must not end up in the JSON.
        model, loss = models.load(options.model, device)
        if loss is not None:
            profile = models.record_profile(models.workload(options.model, model, loss, device))
            how = f"Compute was timed on this machine's {device.type}, with AdamW."
        elif options.compute_ms is None:
            raise InputError("--model: return (model, loss) from it, or add --compute-ms")
        else:
            profile = models.estimate_profile(model, options.compute_ms)
            how = "The model was not run: compute is shared among its parameters by their size."
    if options.compute_ms is not None:  # For another machine, whose costs are not known.
        profile = replace(without_costs(profile), optimizer_seconds=0.0)
    profile, assumptions = _overridden(replace(profile, launch_seconds=DEFAULT_LAUNCH), options)
    return _looked_up(profile, [how, *assumptions], models.vocabulary(model), options)


def _looked_up(
    profile: Profile, assumptions: list[str], table: Vocabulary | None, options: argparse.Namespace
) -> tuple[Profile, list[str]]:
    if table is None:
        if options.tokens:
            raise InputError(f"--tokens: {options.model} has no embedding table")
        return profile, assumptions
    if options.tokens is None:
        return profile, [*assumptions, "The embedding travels whole. --tokens counts its rows."]
    profile = with_lookups(profile, table, options.tokens)
    share = next(p.rows for p in profile.parameters if p.name == table.name)
    sent = "it travels whole" if share is None else f"{share:.1%} of its rows travel"
    return profile, [*assumptions, f"The embedding's ids follow Zipf's law, so {sent}."]


def _recorded(options: argparse.Namespace) -> tuple[Profile, list[str]]:
    if options.dtype:
        raise InputError("--dtype applies to --model: a profile has its parameters' dtypes")
    if options.tokens:
        raise InputError("--tokens applies to --model: a profile has the rows that were looked up")
    return _overridden(Profile.load(options.profile), options)


def _overridden(profile: Profile, options: argparse.Namespace) -> tuple[Profile, list[str]]:
    world = options.ranks or profile.world
    assumptions = [f"The link is the profile's, at {profile.world} ranks."]
    if options.link is not None:
        links = network(world, options.link, _latency(options))
        profile = replace(profile.with_ranks(world), links=links)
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
        f"Each {'node' if options.node_ranks else 'rank'} has a link of its own: "
        f"{options.link * 8e-9:g} Gbit/s "
        f"({options.link * 1e-9:g} GB/s) each way, {_latency(options) * 1e6:g} us per message, "
        "with bandwidth-optimal collectives."
    )
