"""A rank's memory over one step, without activations. See docs/development/planner.md."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

from ..operation import Operation
from .machine import STAGED, Launches, Machine

# What happens at one event, in this order.
_COMPUTED, _RELEASED, _LAUNCHED, _ARRIVED, _STEPPED = range(5)

_Change = tuple[tuple[int, ...], float]  # When, and by how many bytes.


@lru_cache(maxsize=8)
def lasting_bytes(machine: Machine) -> float:
    """Weights, optimizer state and all-reduce buffers."""
    world, copies = machine.profile.world, machine.profile.optimizer_copies
    total = 0.0
    for index, (p, how) in enumerate(zip(machine.parameters, machine.placements)):
        width = machine.width("all_reduce", index)
        kept = p.numel * machine.profile.kept_itemsize(p) if how == "parameters" else p.nbytes
        total += kept / world if how == "parameters" else kept
        if not p.trainable:
            continue
        if how in ("none", "optimizer") and machine.profile.is_quantized(p):
            total += 4 * p.numel / world  # The sums for the norms, or what the copies are owed.
        if how in ("none", "local"):
            total += copies * p.nbytes + p.numel * width * (how == "none")
        else:
            total += (copies + (how == "optimizer")) * kept / world
    return total


def peak_bytes(machine: Machine, operations: Sequence[Operation], launches: Launches) -> int:
    launched = [operations[number] for number in launches.order]
    changes = _gradients(machine, launched, launches) + _gathered(machine, launched, launches)
    changes.sort()  # At one moment, what is freed comes first.
    passing = max(accumulate((nbytes for _, nbytes in changes), initial=0.0))
    return round(lasting_bytes(machine) + passing)


def _gradients(machine: Machine, launched: list[Operation], launches: Launches) -> list[_Change]:
    """Whole and sharded gradients, their staging buffers, and the optimizer's temporary copy."""
    parameters, turn = machine.parameters, machine.turn
    changes: list[_Change] = []
    last: dict[int, int] = {}  # The launch that completes each parameter's reduction.
    scatters = []
    shards = 0.0
    for k, (kind, parts) in enumerate(launched):
        if kind in ("all_reduce", "reduce_scatter"):
            last.update((part[0], k) for part in parts)
        if kind == "reduce_scatter":
            now = (launches.at[k], _LAUNCHED, k, 0)
            numel = sum([stop - start for _, start, stop in parts])
            first, profile = parameters[parts[0][0]], machine.profile
            freed = machine.placements[parts[0][0]] == "parameters"
            width = profile.kept_itemsize(first) if freed else first.itemsize
            shard = numel * width / profile.world
            shards += shard
            changes.append((now, launches.held[k] + shard))
            scatters.append(launches.held[k])
            if len(scatters) > STAGED:
                changes.append((now, -scatters[-STAGED - 1]))
    changes.append(((turn, _ARRIVED), -sum(scatters[-STAGED:])))

    # The bytes that the optimizer steps at each event.
    stepped = {turn: shards}
    changes.append(((turn + 1, _ARRIVED), -shards))
    for index, (p, how) in enumerate(zip(parameters, machine.placements)):
        if not p.trainable or not p.numel:
            continue
        made = machine.ready[index] if machine.profile.passes == 1 else -1  # By an earlier pass.
        changes.append(((made, _COMPUTED), p.nbytes))
        if how in ("optimizer", "parameters"):
            changes.append(((launches.at[last[index]], _LAUNCHED, last[index], 1), -p.nbytes))
        elif how == "none" and machine.overlap:
            event = max(launches.due[last[index]], turn + 2)
            stepped[event] = stepped.get(event, 0) + p.nbytes
            changes.append(((event, _STEPPED, 1), -p.nbytes))
        else:
            stepped[turn] += p.nbytes
            changes.append(((turn + 1, _ARRIVED), -p.nbytes))
    if machine.profile.optimizer_copies:
        for event, nbytes in stepped.items():
            changes += [((event, _STEPPED, 0), nbytes), ((event, _STEPPED, 1), -nbytes)]
    return changes


def _gathered(machine: Machine, launched: list[Operation], launches: Launches) -> list[_Change]:
    """Whole copies of sharded weights, and the staging buffer of the newest gather."""
    parameters = machine.parameters
    changes: list[_Change] = []
    staged: list[tuple[tuple[int, ...], int, int]] = []
    fetched: dict[str, dict[int, tuple[int, ...]]] = {"gather": {}, "regather": {}}
    for k, (kind, parts) in enumerate(launched):
        if kind in fetched:
            now: tuple[int, ...] = (launches.at[k], _LAUNCHED, k, 0)
            numel = sum([stop - start for _, start, stop in parts])
            staged.append((now, launches.due[k], numel * parameters[parts[0][0]].itemsize))
            if machine.placements[parts[0][0]] == "parameters":
                for part in parts:
                    fetched[kind].setdefault(part[0], now)
    never = ((len(machine.times),), 0, 0)
    for (now, due, nbytes), (following, _, _) in pairwise([*staged, never]):
        changes += [(now, nbytes), (min(following, (due, _ARRIVED)), -nbytes)]
    for index, now in fetched["gather"].items():
        nbytes = parameters[index].nbytes
        changes += [(now, nbytes), ((machine.ready[index], _RELEASED), -nbytes)]
        # What is kept through the end of forward is there when backward, and the count, begins.
        changes.append((fetched["regather"].get(index, (-1,)), nbytes))
        release = machine.events.release[index]
        if index in fetched["regather"] and release < machine.events.turn:
            changes.append(((machine.event(release), _RELEASED), -nbytes))
    return changes
