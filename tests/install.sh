#!/bin/sh
# Installs the last commit from a wheel and from a git URL, and runs the demo outside the checkout.
# torch and the other dependencies are borrowed from the Python given, to save gigabytes.
set -eu
python=$1
checkout=$(pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

git clone --quiet "$checkout" "$work/clone"
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$work" "$work/clone"
"$python" - "$work"/fusedcomm-*.whl <<'PYTHON'
import sys, zipfile
names = zipfile.ZipFile(sys.argv[1]).namelist()
strays = [n for n in names if "standin" in n or not n.startswith(("fusedcomm/", "fusedcomm-"))]
assert not strays, f"the wheel must hold no tests and no stand-in: {strays}"
PYTHON
for source in "$work"/fusedcomm-*.whl "git+file://$checkout"; do
    rm -rf "$work/venv"
    "$python" -m venv --without-pip "$work/venv"
    "$python" -m pip --python "$work/venv/bin/python" install --quiet --no-deps "$source"
    "$python" -c "$packages" > "$("$work/venv/bin/python" -c "$packages")/borrowed.pth"
    (
        cd "$work"
        venv/bin/python - <<'PYTHON'
import importlib.util, pathlib, sys
import fusedcomm.kernels.table as table
assert table.__file__.startswith(sys.prefix), table.__file__
assert (pathlib.Path(table.__file__).parents[1] / "py.typed").exists()
assert importlib.util.find_spec("kernels.table") is None if importlib.util.find_spec("kernels") else True
PYTHON
        venv/bin/fusedcomm demo --steps 2
    )
done
