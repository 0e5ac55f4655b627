"""Where the stand-in cannot be built, one line says why."""

import os
import re
import subprocess
import sys

from tests.support import ranks


def test_a_missing_compiler():
    command = [
        "make",
        "--no-print-directory",
        "-C",
        ranks.ROOT / "tests/standin",
        "CXX=no-such-compiler",
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode and not done.stdout
    assert re.fullmatch(r".* needs g\+\+ 12 or later, and no-such-compiler is .*\n", done.stderr)


def test_another_torch(tmp_path):
    (package := tmp_path / "torch-2.11.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: torch\nVersion: 2.11.0\n")
    command = [sys.executable, ranks.ROOT / "tests/standin/requirements.py", "packages"]
    said = subprocess.check_output(command, env={"PYTHONPATH": tmp_path}, text=True, timeout=60)
    assert re.fullmatch(r"The stand-in needs torch \S+, and .* has 2\.11\.0\n", said)
