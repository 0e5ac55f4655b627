"""Seeded faults under torchrun: python -m tests.checkpoint.chaos WORLD FIRST_SEED COUNT

A seed is a case: a short run that saves as it goes, and one fault that kills, stops, delays or
raises on some rank, at some call inside a step, a save or a load. Or that rank then sends a signal
to all, which finds the others anywhere: each saves from its handler, and exits. torchrun restarts
the ranks, and the case must end as an undisturbed run does. One job takes the cases in turn, and
forks its workers from a process that has imported torch.
"""

import atexit
import contextlib
import faulthandler
import functools
import gc
import itertools
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.run

import fusedcomm as fc
from tests.checkpoint import reference
from tests.support import ranks
from tests.training.harness import MODES, quick_plans

STEPS, SAVE_EVERY, RELOAD_AT, TIMEOUT = 12, 3, 6, 2.0
HANG_SECONDS = min(ranks.DEADLINE, 60)
HANDLER_SECONDS = 15
KINDS, PHASES = ("kill", "stop", "delay", "raise", "signal"), ("step", "save", "load")
_COUNTED = (os.path.dirname(fc.__file__), os.path.dirname(torch.optim.__file__))


class Case(NamedTuple):
    kind: str
    phase: str
    rank: int
    turn: int  # Of that phase. The one before tells how many calls it has.
    fraction: float  # Of those calls.
    mode: str
    clips: bool
    wait: bool

    @classmethod
    def draw(cls, seed, world):
        """Any fifteen seeds in a row have every kind in every phase."""
        pick, phase = random.Random(seed), PHASES[seed % 3]
        turn = pick.randint(1, {"step": STEPS - 1, "save": STEPS // SAVE_EVERY, "load": 1}[phase])
        mode = pick.choice([*MODES, "replicated, overlap"])
        place = pick.randrange(world), turn, pick.random()
        return cls(
            KINDS[seed % len(KINDS)], phase, *place, mode, pick.random() < 0.5, pick.random() < 0.5
        )


class Fault(Exception):
    pass


class Saboteur:
    """Counts calls on this thread, and on those that it starts, and strikes at one of them."""

    def __init__(self, case, rank, folder):
        self._case, self._mark = case, folder / "struck"
        self._armed = rank == case.rank and not self._mark.exists()
        self._turns, self._calls, self._folder = itertools.count(), 0, folder

    @contextlib.contextmanager
    def during(self, phase):
        """Yields whether it is counting."""
        case = self._case
        turn = next(self._turns) if self._armed and phase == case.phase else None
        if turn not in (case.turn - 1, case.turn):
            yield False
            return
        target = int(case.fraction * self._calls) if turn == case.turn else None
        calls = itertools.count()

        def count(frame, event, _):
            code = frame.f_code
            if event == "call" and code.co_filename.startswith(_COUNTED) and next(calls) == target:
                self._strike(f"{Path(code.co_filename).name}: {code.co_qualname}")

        sys.setprofile(count), threading.setprofile(count)
        try:
            yield True
        finally:
            sys.setprofile(None), threading.setprofile(None)
        self._calls = next(calls)
        if target is not None and self._armed:  # This turn had fewer calls.
            self._strike("the end")
        if target is not None and case.kind == "raise":  # Python drops what a finalizer raises.
            raise Fault

    def _strike(self, place):
        self._armed = False
        self._mark.write_text(place)
        match self._case.kind:
            case "kill":
                ranks.die()
            case "stop":
                _stop_for(TIMEOUT + 2)
            case "delay":
                time.sleep(self._case.fraction * TIMEOUT / 2)
            case "raise":
                raise Fault
            case "signal":
                pids = [int(file.read_text()) for file in self._folder.glob("pid-*")]
                for pid in sorted(pids, key=os.getpid().__eq__):
                    os.kill(pid, signal.SIGUSR1)


def _stop_for(seconds):
    """It wakes after the others have given up, and may then do harm with what it still has."""
    pid = os.getpid()
    if os.fork() == 0:
        time.sleep(seconds)
        if os.getppid() == pid:
            os.kill(pid, signal.SIGCONT)
        os._exit(0)
    os.kill(pid, signal.SIGSTOP)


def _save_and_exit(folder, rank, model, optimizer, *_):
    """A signal's handler. It cannot trust a count of steps, so it saves none."""
    sys.setprofile(None)
    began, outcome = time.monotonic(), "saved"
    try:
        fc.save_checkpoint(folder / "checkpoint", model, optimizer)
    except fc.FusedCommError as error:
        outcome = str(error)
    (folder / f"handled-{rank}").write_text(json.dumps([outcome, time.monotonic() - began]))
    os._exit(1)


def train(case, rank, folder):
    """One life of one case."""
    saboteur, path = Saboteur(case, rank, folder), folder / "checkpoint"
    (folder / f"pid-{rank}").write_text(str(os.getpid()))
    # Load on the machine can end a life too. The next must not resume past the fault's turn.
    if (fresh := not (folder / "struck").exists()) and rank == 0:
        shutil.rmtree(path, ignore_errors=True)
        (folder / "lives").write_text("")
    if rank == 0:
        with open(folder / "lives", "a") as lives:
            lives.write(".")
    model, optimizer = fc.parallelize(*reference.build(), **MODES[case.mode], timeout=TIMEOUT)
    signal.signal(signal.SIGUSR1, functools.partial(_save_and_exit, folder, rank, model, optimizer))

    def save(step):
        with saboteur.during("save") as counting:
            handle = fc.save_checkpoint(path, model, optimizer, extra=step, wait=case.wait)
            if handle and (counting or step == STEPS):
                handle.wait()
        return handle

    def load():
        with saboteur.during("load"):
            step = fc.load_checkpoint(path, model, optimizer)
        if step is None:  # From a handler, which may have come before the rate's decay.
            world, state = torch.distributed.get_world_size(), fc.state_dict(model, optimizer)
            step = reference.assert_whole(state, world, case.clips)
            expected = reference.states(world, step, case.clips)[step]["optimizer"]
            optimizer.param_groups[0]["lr"] = expected["param_groups"][0]["lr"]
        return step

    if fresh:
        save(0)
    step = first = load()
    try:
        while step < STEPS:
            with saboteur.during("step"):
                optimizer.zero_grad()
                reference.loss(model, step, rank).backward()
                reference.update(model, optimizer, case.clips)
                step += 1
            if step % SAVE_EVERY == 0:
                handle = save(step)
            if step == RELOAD_AT:
                loaded = load()
                if handle:  # A fault in the load may strike a thread of the save that it waits for.
                    handle.wait()
                assert loaded == step
    except fc.FusedCommError:
        if case.mode.startswith("replicated"):
            step -= fc.dropped_steps(model)
            fc.save_checkpoint(path, model, optimizer, extra=step)
            (folder / "survived").touch()
        raise
    if first == STEPS:  # Only a save removes what a killed one has left.
        save(STEPS)
    torch.save(fc.state_dict(model, optimizer), folder / f"end-{rank}.pt")
    fc.release(model)


def _watch(root):
    """A hang must fail the test, though a restart would get past it."""
    hangs = os.open(root / "hangs", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.dump_traceback_later(HANG_SECONDS, file=hangs, exit=True)


def work(root, seeds):
    """One life of one worker."""
    atexit._clear()  # The agent's.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Or torchrun would end a survivor at once.
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    seeds = [seed for seed in seeds if not (root / str(seed) / "done").exists()]
    try:
        _watch(root)
        fc.init(timeout=30)
        for seed in seeds:
            _watch(root)
            folder = root / str(seed)
            with quick_plans(seed if seed % 7 else None):
                train(Case.draw(seed, world), rank, folder)
            fc.barrier()  # A survivor of the last save comes this far by itself.
            if rank == 0:
                (folder / "done").touch()
    except Exception as error:
        if isinstance(error, AssertionError):  # A restart must not hide it.
            (root / "errors").write_text(traceback.format_exc())
        print(f"rank {rank}: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
        ranks.exit_over(error)
    atexit._run_exitfuncs()


def _check(seed, world, folder):
    case = Case.draw(seed, world)
    expected = reference.states(world, STEPS, case.clips)[STEPS]
    for rank in range(world):
        reference.assert_state(torch.load(folder / f"end-{rank}.pt"), expected)
    step, state = reference.loaded(folder / "checkpoint")
    assert step == STEPS
    reference.assert_state(state, expected)
    assert len(list((folder / "checkpoint").iterdir())) == 2, "something is left over"
    restarts = len((folder / "lives").read_text()) - 1
    # If a rank freezes just before the last save, a survivor makes it, and nothing is left to do.
    alone = json.loads((folder / "checkpoint/checkpoint.json").read_text()).get("alone")
    assert restarts or case.kind == "delay" or (case.kind == "stop" and alone), (
        "the fault has not ended the job"
    )
    found = {"place": (folder / "struck").read_text(), "restarts": restarts}
    if case.kind == "signal":
        handled = [json.loads(file.read_text()) for file in folder.glob("handled-*")]
        assert handled and max(seconds for _, seconds in handled) < HANDLER_SECONDS, handled
        found["handlers"] = sorted({outcome for outcome, _ in handled})
    return found | {"survivor saved": (folder / "survived").exists()}


def main(world, first, count):
    """Prints a line for each case, and returns how many have failed."""
    seeds, failures = range(first, first + count), 0
    for mode in MODES.values():  # Whatever is imported on first use, the workers inherit.
        model, optimizer = fc.parallelize(*reference.build(), **mode)
        reference.loss(model, 0, 0).backward()
        reference.update(model, optimizer, clips=True)
        fc.state_dict(model, optimizer), fc.release(model)
    assert fc.save_checkpoint
    gc.freeze()
    with tempfile.TemporaryDirectory() as root:
        for seed in seeds:
            Path(root, str(seed)).mkdir()
        flags = [f"--nproc-per-node={world}", f"--max-restarts={2 * count + 2}"]
        flags += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        flags += ["--start-method=fork", "--run-path"]
        torch.distributed.run.main([*flags, __file__, root, *map(str, seeds)])
        assert not (hangs := Path(root, "hangs").read_text()), hangs
        assert not Path(root, "errors").exists(), Path(root, "errors").read_text()
        for seed in seeds:
            try:
                outcome = {"passed": True, **_check(seed, world, Path(root, str(seed)))}
            except Exception as error:
                outcome, failures = {"passed": False, "error": f"{error!r}: {error}"}, failures + 1
            print(json.dumps({"seed": seed, **Case.draw(seed, world)._asdict(), **outcome}))
    return failures


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        work(Path(sys.argv[1]), map(int, sys.argv[2:]))
    else:
        os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
        torch.set_num_threads(1)
        sys.exit(bool(main(*map(int, sys.argv[1:]))))
