"""fusedcomm check: whether this installation gives right results on this cluster."""

from typing import TYPE_CHECKING

from ..measure.results import Report
from . import arguments, measuring
from .measuring import Options
from .screen import Progress, Screen, count

if TYPE_CHECKING:
    import torch


def register(commands: arguments.Commands) -> None:
    text = "Shows versions and devices, and checks the kernels, collectives and training."
    parser = commands.add_parser("check", help="test this machine or cluster", description=text)
    measuring.add_options(parser, measuring.Command(measure, show))


def measure(options: Options, device: "torch.device", progress: Progress) -> Report:
    import torch.distributed as dist

    from ..measure import checks, environment, parity, together
    from ..transport.peers import by_value, first_difference

    report = Report("check", {"quick": options.quick}, [])

    def record(name: str, problem: str | None) -> None:
        report.rows.append({"check": name, "status": "fault" if problem else "ok"})
        report.rows[-1]["detail"] = problem
        report.faults += [f"{name}: {problem}"] if problem else []

    def on_any_rank(problem: str | None) -> str | None:
        found = {rank: each for rank, each in enumerate(together.gather(problem)) if each}
        return by_value(found.values(), found) or None

    own = [(name, str(version)) for name, version in environment.versions().items()]
    versions = [list(map(tuple, each)) for each in together.gather(own)]
    record("same versions on all ranks", first_difference(versions, list(range(len(versions)))))
    local, shared = checks.kernel_checks(device, options.quick), checks.collective_checks(device)
    shared |= parity.training_checks(device, options.quick)
    tick, total = progress.stage("checking"), 1 + len(local) + len(shared)
    for name, check in local.items():
        tick(len(report.rows) / total)
        try:
            problem = check()
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        record(name, on_any_rank(problem))
    for place, (name, check) in enumerate(shared.items()):
        tick(len(report.rows) / total)
        try:
            record(name, on_any_rank(check()))
        except Exception as error:  # The ranks are out of step, and can tell each other no more.
            if dist.get_rank() != 0:
                raise RuntimeError(f"{name}: {type(error).__name__}: {error}") from error
            record(name, f"{type(error).__name__}: {error}")
            later = list(shared)[place + 1 :]
            report.rows += [{"check": each, "status": "not run", "detail": None} for each in later]
            break
    if dist.get_world_size() == 1:
        report.notes.append("With one rank, the collectives sent nothing.")
    if device.type == "cpu":
        report.notes.append("torch sees no GPU, so the Triton kernel and NCCL were not checked.")
    elif "nccl" not in dist.get_backend_config():
        report.notes.append("NCCL was not checked: it needs a GPU for each rank, and no --link.")
    return report


def show(report: Report, screen: Screen) -> None:
    screen.line()
    cells = [[row["check"], row["status"], row["detail"] or ""] for row in report.rows]
    screen.table(["check", "status", ""], [cells], left=3)
    screen.line()
    screen.notes(report.notes)
    faults = count(len(report.faults), "fault")
    screen.line(f"Found {faults}." if report.faults else "All checks passed.", "bold")
