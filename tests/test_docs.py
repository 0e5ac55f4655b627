"""Runs the manual's examples on two ranks, and follows its links."""

import os
import re

import pytest

import fusedcomm as fc
from tests.support import ranks

PAGES = [ranks.ROOT / "README.md", *sorted((ranks.ROOT / "docs").glob("*.md"))]
# The tests of ragged collectives run that page, with the files that it needs.
RUNNABLE = [p for p in PAGES if "```python" in p.read_text() and p.name != "ragged.md"]


def _run(rank, world, page, folder):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.chdir(folder)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    names = {}
    for block in blocks:
        exec(compile(block, str(page), "exec"), names)
    return len(blocks)


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    assert all(ranks.run(2, _run, page, tmp_path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_every_public_name_exists_and_is_in_the_reference():
    reference = (ranks.ROOT / "docs" / "api.md").read_text()
    for name in fc.__all__:
        assert getattr(fc, name) is not None
        assert f"`{name}`" in reference
