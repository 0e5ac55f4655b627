"""Runs the manual's examples alone and on two ranks, and follows its links."""

import inspect
import os
import re

import pytest

import fusedcomm as fc
from tests.support import ranks

PAGES = [ranks.ROOT / "README.md", *sorted((ranks.ROOT / "docs").rglob("*.md"))]
RUNNABLE = [page for page in PAGES if "```python" in page.read_text()]
# The planner needs no torch and knows of no other rank, so each would repeat the same searches.
RUNS = [
    pytest.param(page, world, id=f"{page.parent.name}/{page.name}-{name}")
    for page in RUNNABLE
    for world, name in ((1, "alone"), (2, "two ranks"))
    if world == 1 or "import torch" in page.read_text()
    if world > 1 or "init_device_mesh" not in page.read_text()  # That needs a process group.
]


def _run(rank, world, page, folder):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.chdir(folder)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    names = {}
    for block in blocks:
        exec(compile(block, str(page), "exec"), names)
    return len(blocks)


@pytest.mark.parametrize(("page", "world"), RUNS)
def test_the_examples_run(page, world, tmp_path):
    assert all(ranks.run(world, _run, page, tmp_path, backend="gloo" if world > 1 else None))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ranks.ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def _signature(function):
    whole = inspect.signature(function)
    own = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"]
    return str(inspect.Signature(own)).replace("'", '"')


def test_the_reference_has_every_public_name_with_its_signature():
    reference = " ".join((ranks.ROOT / "docs" / "reference" / "api.md").read_text().split())
    calls = {f"fc.{name}": getattr(fc, name) for name in fc.__all__}
    calls |= {f"fc.ragged.{name}": getattr(fc.ragged, name) for name in fc.ragged.__all__}
    for name, call in calls.items():
        signed = inspect.isfunction(call) or call in (fc.FusedBuffer, fc.Scheduler)
        assert name + (_signature(call) if signed else "") in reference
    for kind in (fc.FusedBuffer, fc.Scheduler, fc.Handle, fc.SaveHandle):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            assert name.startswith("_") or f".{name}{_signature(method)}" in reference
