"""A `python` command that forks from the ranks' server, and so has its imports already.

A launcher and its ranks would each import torch and a framework, which takes most of their time.
They are still processes of their own, with their own variables, and end as any interpreter does.
"""

import contextlib
import ctypes
import os
import pickle
import runpy
import shlex
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from tests.support import ranks

_CLIENT = """
import os, pickle, socket, sys
with socket.socket(socket.AF_UNIX) as line:
    line.connect(sys.argv[1])
    socket.send_fds(line, [b"."], [0, 1, 2])
    line.sendall(pickle.dumps((sys.argv[2:], dict(os.environ), os.getcwd())))
    sys.exit(line.recv(1)[0])
"""


@contextlib.contextmanager
def forked_python(frameworks):
    """Yields the command's path. It passes on no signal: what still runs ends with the block."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        command, address = Path(folder, "python"), f"{folder}/socket"
        client = shlex.join([sys.executable, "-S", "-c", _CLIENT, address])
        command.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        command.chmod(0o700)
        listener.bind(address)
        listener.listen()
        server = ranks.fork(_serve, (listener, str(command)), frameworks)
        try:
            yield command
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.kill()
            server.join()


def _serve(listener, command):
    os.setsid()
    sys.executable = command  # Launchers start their ranks with it.
    while True:
        with listener.accept()[0] as line:
            if os.fork() == 0:
                if (pid := os.fork()) == 0:
                    _interpret(line)
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                line.sendall(bytes([status if status >= 0 else 128 - status]))
                os._exit(0)


def _interpret(line):
    for standard, given in enumerate(socket.recv_fds(line, 1, 3)[1]):
        os.dup2(given, standard)
        os.close(given)
    arguments, variables, folder = pickle.load(line.makefile("rb"))
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    torch.set_num_threads(1)
    try:
        _run_main(arguments)
        status = 0
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else bool(stop.code)
    except BaseException:
        traceback.print_exc()
        status = 1
    ctypes.pythonapi.Py_Exit(status)  # With exit hooks and destructors, which os._exit skips.


def _run_main(arguments):
    sys.argv = arguments[arguments[0] == "-u" :]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
