"""Profiles for the planning tests."""

from dataclasses import replace
from random import Random

from fusedcomm.planning.events import Events
from fusedcomm.planning.placement import PLACEMENTS, spread
from fusedcomm.planning.plan import Operation, Part, Plan
from fusedcomm.planning.profile import Link, Parameter, Profile

MODES = [
    ("none", False),
    ("none", True),
    ("optimizer", False),
    ("optimizer", True),
    ("parameters", False),
]


def links(latency, bytes_per_second):
    half = Link(latency / 2, 2 * bytes_per_second)
    whole = Link(latency, bytes_per_second)
    return {"all_reduce": whole, "all_gather": half, "reduce_scatter": half}


def chain(count=3, **changes):
    """Layers of 1,000 bytes. Each takes 1 s forward, 2 s backward and 1 s in any collective."""
    parameters = tuple(
        Parameter(chr(ord("a") + i), 250, "float32", 4, i, 2 * (count - i), layer=i)
        for i in range(count)
    )
    link = dict.fromkeys(("all_reduce", "all_gather", "reduce_scatter"), Link(0, 1000))
    settings = {"optimizer_seconds": 0, "world": 2, "links": link} | changes
    return Profile(parameters, count, 2 * count, **settings)


def changed(profile, which, **changes):
    parameters = [replace(p, **changes) if p.name == which else p for p in profile.parameters]
    return replace(profile, parameters=parameters)


def written(text, shard="none", limit=None, profile=None):
    """A plan for a chain. In "g:ab r:a s:ab x:c", x is all_reduce and s is reduce_scatter.

    `shard` is a mode, or a list of placements.
    """
    kinds = {"x": "all_reduce", "g": "gather", "r": "regather", "s": "reduce_scatter"}
    operations = [
        Operation(kinds[word[0]], tuple(Part(ord(name) - ord("a"), 0, 250) for name in word[2:]))
        for word in text.split()
    ]
    mode, placements = (shard, ()) if isinstance(shard, str) else ("mixed", shard)
    return Plan(mode, (profile or chain()).parameters, operations, limit, placements)


def drawn(seed, count, odd=True):
    """Any ratio of link to compute. `odd` adds what real models have besides a plain chain."""
    rng = Random(seed)
    forward, backward = 0.1, 0.2
    starts = sorted(rng.uniform(0, forward) for _ in range(count))
    parameters = []
    layer, needed = -1, 0.0
    for i in range(count):
        if i == 0 or rng.random() < 0.7:
            layer, needed = layer + 1, starts[i] if i else 0.0
        fields = {
            "numel": int(10 ** rng.uniform(3, 6.5)),
            "dtype": "float32",
            "itemsize": 4,
            "ready": backward * (1 - needed / forward),
            "layer": layer,
        }
        oddities = [
            {"numel": rng.randrange(3)},
            {"dtype": "bfloat16", "itemsize": 2},
            {"trainable": False},
            {"ready": backward},
            {"ready": rng.uniform(0, backward)},
            {"released": rng.uniform(needed, forward)},
            {"layer": -1},
            {"layer": rng.randint(0, layer)},
        ]
        for oddity in oddities:
            if odd and rng.random() < 0.08:
                fields |= oddity
        parameters.append(Parameter(f"p{i}", needed=needed, **fields))
    nbytes = sum(p.nbytes for p in parameters) + 1
    wire = 0.3 * 10 ** rng.uniform(-1, 0.7)
    link = links(wire / max(count, 1) * 10 ** rng.uniform(-2.5, -0.3), nbytes / wire)
    launch = rng.choice((0, 0.003, 0.03)) / max(count, 1)
    stepping, world = rng.choice((0, 0.03)), rng.choice((2, 3, 8))
    return Profile(tuple(parameters), forward, backward, stepping, world, link, launch)


def mixed(profile, seed, choices=PLACEMENTS):
    """A random placement for each parameter."""
    rng = Random(seed)
    return {p.name: rng.choice(choices) for p in profile.parameters}


def limit_for(profile, shard, share):
    """From the least possible limit at 0 to the whole model at 1."""
    placements = spread(shard, profile.parameters)
    if "parameters" not in placements:
        return None
    events = Events(profile.parameters, placements)
    least = max(events.floor())
    return int(least + share * (sum(events.nbytes) - least))
