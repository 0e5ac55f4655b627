"""Where each parameter lives, and how a user's `shard=` says so."""

import difflib
from collections.abc import Collection, Mapping, Sequence

from .fields import PlanError, wrong
from .profile import Parameter

# Replicated; with sharded optimizer state; with sharded weights too; and each rank's own.
PLACEMENTS = ("none", "optimizer", "parameters", "local")

Shard = str | Mapping[str, str]
Placements = tuple[str, ...]


def resolve(shard: Mapping[str, str], names: Sequence[Sequence[str]]) -> list[str]:
    """The placement of each parameter, which is given by all its names. See `by_longest_key`."""
    if not isinstance(shard, Mapping):
        raise wrong("shard", "a mapping from names to placements", shard)
    for key, mode in shard.items():
        checked(mode, f"shard[{key!r}]")
    return by_longest_key({"": "none", **shard}, names, "shard", "places")


def by_longest_key(
    rules: Mapping[str, str], names: Sequence[Sequence[str]], what: str, verb: str
) -> list[str]:
    """The rule for each parameter, which is given by all its names.

    Keys name modules or parameters, and the longest dotted prefix of a name wins. "" is the
    default. A tied parameter follows those of its names that have a key.
    """
    known = {prefix for tied in names for name in tied for prefix in _prefixes(name)}
    for key in rules:
        if not isinstance(key, str):
            raise wrong(what, "the name of a module or a parameter as a key", key)
        if key and key not in known:
            raise PlanError(f"{what}: no module or parameter is named {key!r}{nearest(key, known)}")
    chosen = []
    for tied in names:
        found = (next((key for key in _prefixes(name) if key in rules), "") for name in tied)
        keys = [(key, name) for key, name in zip(found, tied) if key]
        for key, name in keys[1:]:
            first, first_name = keys[0]
            if rules[key] != rules[first]:
                raise PlanError(
                    f"{what}: {first_name!r} and {name!r} are one parameter, but {first!r} {verb} "
                    f"it as {rules[first]!r} and {key!r} as {rules[key]!r}"
                )
        chosen.append(rules[keys[0][0] if keys else ""])
    return chosen


def spread(shard: object, parameters: Sequence[Parameter]) -> Placements:
    """From a mode, or from a mapping that has every parameter's exact name."""
    if not isinstance(shard, Mapping):
        return (checked(shard, "shard"),) * len(parameters)
    check_names(shard, parameters, "shard")
    for p in parameters:
        if p.name not in shard:
            raise PlanError(f"shard: the parameter {p.name!r} has no placement")
    return tuple(checked(shard[p.name], f"shard[{p.name!r}]") for p in parameters)


def mode_of(placements: Sequence[str], asked: object = None) -> str:
    """The placement that all share, or "mixed". With no parameters, the mode that was asked for."""
    if not placements:
        return asked if isinstance(asked, str) and asked in PLACEMENTS else "none"
    return placements[0] if len(set(placements)) == 1 else "mixed"


def checked(mode: object, what: str) -> str:
    if isinstance(mode, str) and mode in PLACEMENTS:
        return mode
    if mode == "auto":
        raise PlanError(f'{what}: "auto" is not a placement: it asks the search to pick them all')
    refusal = wrong(what, " or ".join(map(repr, PLACEMENTS)), mode)
    raise PlanError(f"{refusal}{nearest(mode, PLACEMENTS)}")


def check_names(given: Collection[object], parameters: Sequence[Parameter], what: str) -> None:
    names = {p.name for p in parameters}
    for key in given:
        if key not in names:
            raise PlanError(f"{what}: no parameter is named {key!r}{nearest(key, names)}")


def nearest(text: object, known: Collection[str]) -> str:
    """The end of a message. A name that only lacks its parents comes before one that is similar."""
    if not isinstance(text, str):
        return ""
    ordered = sorted(known, key=lambda name: (len(name), name))
    close = [name for name in ordered if name.endswith(f".{text}")]
    close = close or difflib.get_close_matches(text, ordered, n=1, cutoff=0.4)
    return f"; did you mean {close[0]!r}?" if close else ""


def _prefixes(name: str) -> list[str]:
    """Longest first."""
    words = name.split(".")
    return [".".join(words[:count]) for count in range(len(words), 0, -1)]
