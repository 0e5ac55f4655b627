"""Which row of a forecast to use, and the call that gives it."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ...planning.plan import Plan
from .forecast import Forecast, Row

# A smaller predicted gain than this is within the jitter of real steps.
_WORTHWHILE = 1.03
_WORTH_ROUNDING = 1.2


class Verdict(NamedTuple):
    row: Row  # Our best.
    ddp_is_as_good: bool
    text: str
    call: str


def speedup(row: Row, peer: Row) -> float:
    own = row.prediction.step_seconds
    return peer.prediction.step_seconds / own if own else 1.0


def reach(forecast: Forecast, keywords: Mapping[str, str]) -> Verdict:
    """Of our rows that fit, the plainest one that no other beats by a worthwhile gain."""
    rows = list(filter(forecast.fits, forecast.all_ours))
    best = next(row for row in rows if all(speedup(each, row) < _WORTHWHILE for each in rows))
    assert best.plan is not None
    ddp, cap = forecast.ddp[-1], forecast.bucket_cap_mb
    gain, sharded = speedup(best, ddp), best.plan.shard != "none"
    asked = sharded and not forecast.modes  # Then it is memory that the user is after.
    as_good = gain < _WORTHWHILE and forecast.fits(ddp) and not asked
    if gain >= _WORTHWHILE:
        text = f"fusedcomm should be {gain:.2f}x as fast as the best DDP."
    else:
        how = "be slower" if gain < 1 / _WORTHWHILE else "not be notably faster"
        text = f"fusedcomm would {how} here: {gain:.2f}x the best DDP's speed."
    if sharded and ddp.prediction.peak_bytes:
        share = best.prediction.peak_bytes / ddp.prediction.peak_bytes
        text += f" It needs {share:.0%} of the memory"
        text += "." if forecast.fits(ddp) else ", and DDP does not fit."
    narrower = [each for each in forecast.choices if each.error and "wire_dtype" not in keywords]
    fastest = min(narrower, key=lambda each: each.step_seconds, default=None)
    if fastest and 0 < fastest.step_seconds * _WORTH_ROUNDING < best.prediction.step_seconds:
        most = ddp.prediction.step_seconds / fastest.step_seconds
        text = (
            f"A narrower wire_dtype gains up to {most:.1f}x, and changes the numbers. "
            f"On the exact wire, {text}"
        )
    if as_good:
        tuned = "" if cap is None else f", bucket_cap_mb={cap:g}"
        text += f" Stock DDP is as good: keep DDP(model{tuned}). The plainest of our best is:"
    auto = forecast.chosen and best in forecast.ours
    own = {"shard": '"auto"' if auto else _shard(best.plan)} if sharded or auto else {}
    own |= {"overlap_forward": "True"} if best.overlap else {}
    own |= {name: value for name, value in keywords.items() if auto or name != "budget_bytes"}
    listed = "".join(f", {name}={value}" for name, value in own.items())
    call = f"model, optimizer = fc.parallelize(model, optimizer{listed})"
    return Verdict(best, as_good, text, call)


def _shard(plan: Plan) -> str:
    if plan.shard != "mixed":
        return f'"{plan.shard}"'
    usual = Counter(plan.placements).most_common(1)[0][0]
    others = {p.name: how for p, how in zip(plan.parameters, plan.placements) if how != usual}
    return repr({"": usual} | others)
