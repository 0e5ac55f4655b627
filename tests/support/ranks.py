"""Runs a function, or a script, on several real ranks.

Importing torch takes seconds, so ranks are forked from a server process that has done it. Every
test gets fresh processes, and may kill or freeze them.
"""

import atexit
import faulthandler
import io
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from fusedcomm.transport.backends.gloo_groups import _polite_threads
from tests.support import cores

ROOT = Path(__file__).parents[2]
DEADLINE = float(os.environ.get("TEST_DEADLINE_SECONDS", 120))

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])
# The frameworks take longer to import than torch does, and other tests must run without them.
_with_frameworks = forkserver.ForkServer()
_with_frameworks.set_forkserver_preload(["tests.support.preload_frameworks"])


def run(world, function, *args, lost=(), backend="gloo", deadline=DEADLINE, **kwargs):
    """Call `function(rank, world, ...)` on each rank, and return the results by rank.

    The ranks in `lost` are expected never to return; their result is None.
    """
    frameworks = function.__module__.startswith("tests.integrations.")
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = {}, []
        for rank in range(world):
            receiver, sender = _context.Pipe(duplex=False)
            setup = rank, world, backend, folder, deadline
            process = fork(_rank, (setup, sender, function, args, kwargs), frameworks)
            sender.close()
            processes.append(process)
            if rank not in lost:
                pipes[receiver] = rank
        try:
            results, problems = _collect(pipes, world, deadline)
        finally:
            for process in processes:
                process.kill()
                process.join()
        if problems:
            stacks = [f"{file.name}:\n{file.read_text()}" for file in Path(folder).glob("stacks*")]
            raise AssertionError("\n".join([*problems, *(s for s in stacks if s.count("\n") > 1)]))
    return results


def fork(target, args, frameworks=False):
    """Start a process from a server. It gets the cores of its caller, not those of the server."""
    process = _context.Process(target=_on_cores, args=(cores.current(), target, args))
    connect = (_with_frameworks if frameworks else forkserver).connect_to_new_process
    with mock.patch.object(forkserver, "connect_to_new_process", connect):
        process.start()
    return process


def _on_cores(scheduling, target, args):
    cores.apply(scheduling)
    target(*args)


def _collect(pipes, world, deadline):
    results, problems = [None] * world, []
    end = time.monotonic() + deadline + 2
    while pipes:
        ready = wait(list(pipes), max(end - time.monotonic(), 0))
        if not ready:
            problems.append(f"ranks {sorted(pipes.values())} did not finish")
            break
        for pipe in ready:
            rank = pipes.pop(pipe)
            try:
                ok, value = torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)
            except EOFError:
                ok, value = False, "the process died"
            if ok:
                results[rank] = value
            else:
                problems.append(f"rank {rank}: {value}")
                end = min(end, time.monotonic() + 2)
    return results, problems


def _rank(setup, pipe, function, args, kwargs):
    rank, world, backend, folder, deadline = setup
    with open(f"{folder}/stacks{rank}", "w") as stacks:
        faulthandler.enable(stacks)
        faulthandler.dump_traceback_later(deadline, file=stacks)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        torch.set_num_threads(1)
        torch.manual_seed(0)
        try:
            if backend:
                store = dist.FileStore(f"{folder}/store", world)
                limit = timedelta(seconds=deadline)
                with _polite_threads():  # More ranks than cores would spend their time spinning.
                    dist.init_process_group(
                        backend, store=store, rank=rank, world_size=world, timeout=limit
                    )
            outcome = True, function(rank, world, *args, **kwargs)
        except BaseException:
            outcome = False, traceback.format_exc()
        data = io.BytesIO()
        torch.save(outcome, data)
        pipe.send_bytes(data.getvalue())
        time.sleep(deadline)  # Peers may still need this rank's connections. The parent ends it.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch_variables(rank, world, port):
    """With these and `backend=None`, a rank may call fc.init. Rank 0 then hosts the store."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "MASTER_PORT": port}
    return {"MASTER_ADDR": "127.0.0.1", **{name: str(value) for name, value in place.items()}}


def exit_over(error):
    """End as an uncaught exception ends a script, which a forked rank never does by itself."""
    sys.last_value = error
    atexit._run_exitfuncs()
    os._exit(1)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(DEADLINE)  # The signal takes a moment to reach a thread other than the main one.


def environment(**variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **variables}


_SCRIPT = """
import gc
gc.disable()
import os, sys, time, torch, torch._dynamo, torch.distributed as dist, fusedcomm as fc
fc.parallelize, fc.save_checkpoint, fc.Scheduler, fc.barrier
gc.freeze()  # Or the collections of each exit would take a second.
gc.enable()
class Lingering:
    "As those would, it gives a thread that is left over the time to abort the exit."
    def __del__(self, sleep=time.sleep):
        sleep(0.2)
# One interpreter forks the ranks, which then exit as any script does.
for case, source in enumerate(CASES):
    children = []
    for rank in range(world):
        if (pid := os.fork()) == 0:
            break
        children.append(pid)
    else:
        for rank, pid in enumerate(children):
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with open(f"{folder}/{case}.{rank}.status", "w") as file:
                file.write(str(status))
        continue
    log = os.open(f"{folder}/{case}.{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(deadline)
    store = dist.FileStore(f"{folder}/{case}.store", world)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    sys.lingering = Lingering()
    exec(source)
    break
"""
_FROZEN = "nanobind: leaked"  # Triton's last words, about objects that gc.freeze keeps alive.


def run_scripts(world, sources, deadline=60):
    """Run each named script to the interpreter's exit. Returns (status, output) per rank."""
    with tempfile.TemporaryDirectory() as folder:
        cases = [textwrap.dedent(source) for source in sources.values()]
        header = f"CASES, world, folder, deadline = {(cases, world, folder, deadline)!r}"
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", header + _SCRIPT]
        subprocess.run(command, env=environment(), check=True, timeout=deadline * (len(cases) + 1))
        return {
            name: [
                (
                    int(Path(f"{folder}/{case}.{rank}.status").read_text()),
                    Path(f"{folder}/{case}.{rank}.log").read_text().partition(_FROZEN)[0],
                )
                for rank in range(world)
            ]
            for case, name in enumerate(sources)
        }
