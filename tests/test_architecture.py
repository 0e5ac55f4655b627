"""The rules of the source's shape that `lint-imports` cannot check."""

import ast
import re
from collections import Counter, defaultdict

from tests.support.ranks import ROOT

PACKAGE = ROOT / "fusedcomm"
TREES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
TORCHS_OWN = {"data", "grad", "requires_grad"}
BEHIND_THE_STATE = {"buffers", "casts", "deferred", "hooks", "notices", "options", "schedule"}
BEHIND_THE_STATE |= {"shards", "stepper", "tuner"}


def _within(*folders):
    return {p: tree for p, tree in TREES.items() if p.relative_to(PACKAGE).parts[0] in folders}


def _assignments(node):
    """Each assigned attribute's name, and whether it is one of `self`."""
    for each in ast.walk(node):
        if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store):
            yield each.attr, ast.unparse(each.value) == "self"


def _classes(trees):
    """Each class's file and name, its declared fields, and the attributes that its methods set."""
    for path, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                fields = {each.target.id for each in node.body if isinstance(each, ast.AnnAssign)}
                yield path, node.name, fields, {name for name, own in _assignments(node) if own}


def test_no_folder_has_more_than_twenty_files():
    files = [*TREES, *(ROOT / "docs").rglob("*.md"), *(ROOT / "tests").rglob("*.py")]
    assert not {folder: n for folder, n in Counter(f.parent for f in files).items() if n > 20}


def test_no_class_has_more_than_twenty_five_attributes():
    sizes = {name: len(fields | assigned) for _, name, fields, assigned in _classes(TREES)}
    assert not {name: size for name, size in sizes.items() if size > 25}


def test_each_attribute_has_one_file_that_writes_it():
    trees = _within("training", "codecs", "runtime", "transport", "checkpoint")
    homes, writers = defaultdict(set), defaultdict(set)
    for path, _, fields, assigned in _classes(trees):
        for name in fields | assigned:
            homes[name].add((path, name in assigned))
    for path, tree in (trees | _within("integrations")).items():
        for name, own in _assignments(tree):
            if not own and name not in TORCHS_OWN and path not in dict(homes[name]):
                writers[name].add(path.name)
    # A field that its class only declares may be set by one other file.
    declared = {name for name, places in homes.items() if any(not own for _, own in places)}
    foreign = {name: files for name, files in writers.items() if homes[name]}
    assert not {n: files for n, files in foreign.items() if n not in declared or len(files) > 1}


def test_checkpoints_and_integrations_reach_into_nothing_behind_the_training_state():
    reached = [
        (path.name, ast.unparse(node))
        for path, tree in _within("checkpoint", "integrations").items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("training")
        if node.attr in BEHIND_THE_STATE or node.attr.startswith("_")
    ]
    assert not reached


def test_only_the_codecs_ask_whether_the_wire_is_int8():
    asking = [
        (path.name, ast.unparse(node))
        for path, tree in TREES.items()
        if "codecs" not in path.parts and "kernels" not in path.parts
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare)
        if re.search(r"(?i)\bint8\b|wire_itemsize == 1", ast.unparse(node))
    ]
    assert not asking


def test_every_note_that_is_cited_exists():
    text = "\n".join(path.read_text() for path in {*TREES, *(ROOT / "kernels").glob("*.py")})
    titles = set(re.findall(r"^Note \[(.*)\]$", text, re.MULTILINE))
    cited = {" ".join(title.split()) for title in re.findall(r"Note\s+\[([^]]*)\]", text)}
    assert cited == titles
