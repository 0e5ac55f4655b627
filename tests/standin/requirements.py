"""Prints, in one line, why the stand-in cannot be built, or nothing if it can.

`machine` checks what pip cannot supply, and `packages` the torch and Triton of this Python.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

_LINES = Path(__file__).with_suffix(".txt").read_text().splitlines()
PINS = dict(line.split("==") for line in _LINES if not line.startswith("#"))


def machine():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return f"x86-64 Linux, and this is {platform.machine()} {platform.system()}"
    compiler = os.environ.get("CXX", "g++")
    command = [*shlex.split(compiler), "-std=c++20", "-fsyntax-only", "-xc++", "-"]
    try:
        subprocess.run(command, input=b"_Float16 x;", capture_output=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return f"g++ 12 or later, and {compiler} is missing or older"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers for Triton's launcher (python3-dev on Debian)"
    return None


def packages():
    for name, wanted in PINS.items():
        try:
            found = metadata.version(name)
        except metadata.PackageNotFoundError:
            found = "none"
        if found.partition("+")[0] != wanted:
            return f"{name} {wanted}, and {sys.executable} has {found}"
    if not Path(sysconfig.get_path("purelib"), "nvidia/cu13/include/cuda_runtime_api.h").exists():
        return f"torch's build for CUDA 13, and {sys.executable} has another"
    return None


if __name__ == "__main__":
    for name in sys.argv[1:]:
        if missing := {"machine": machine, "packages": packages}[name]():
            print(f"The stand-in needs {missing}")
            break
