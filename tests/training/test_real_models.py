"""ResNet-50 and distilgpt2 train to DDP's weights, and their examples run."""

from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch

from fusedcomm.training.schedule import step as schedule
from fusedcomm.training.schedule.tables import Tables
from tests.support import ranks
from tests.support.examples import TORCHRUN, distilgpt2, launch
from tests.training.harness import MODES, STEPS, assert_same, outcome


def _resnet(run):
    from torchvision.models import resnet50

    def make():
        return resnet50(num_classes=10).to(memory_format=torch.channels_last)

    run.train(*run.build(make, lambda ps: torch.optim.SGD(ps, 1e-3)), 2, 3, 32, 32)


def _gpt(run, folder):
    from transformers import GPT2LMHeadModel, GPT2Tokenizer

    tokens = GPT2Tokenizer.from_pretrained(folder)(topics["assignment"][:4000], verbose=False)
    rows = torch.tensor(tokens.input_ids).unfold(0, 16, 16)
    model, optimizer = run.build(
        lambda: GPT2LMHeadModel.from_pretrained(folder).train(),
        lambda ps: torch.optim.SGD(ps, 1e-3),
    )
    torch.manual_seed(run.rank)
    for step in range(STEPS):
        batch = rows[run.world * step + run.rank].unsqueeze(0)
        optimizer.zero_grad()
        (loss := model(batch, labels=batch).loss).backward()
        optimizer.step()
        run.see(loss)


def _compare(rank, world, loop, *args):
    expected, _ = outcome(lambda run: loop(run, *args), rank, world, None)
    for mode in ("replicated, overlap", "optimizer, overlap", "parameters"):
        with mock.patch.object(schedule, "Tables", lambda *given, **_: Tables(*given, False)):
            actual, said = outcome(lambda run: loop(run, *args), rank, world, MODES[mode])
        assert_same(actual, expected, tolerance=0)  # Two halves add up the same in any order.
        assert not said, said
    if loop is _gpt:  # With the head's part and the rows apart, a tied table's sum has four terms.
        actual, _ = outcome(lambda run: loop(run, *args), rank, world, MODES["replicated, overlap"])
        assert_same(actual, expected, tolerance=1e-6)


def test_resnet50():
    pytest.importorskip("torchvision")
    ranks.run(2, _compare, _resnet, deadline=400)


@pytest.mark.full
def test_distilgpt2():
    ranks.run(2, _compare, _gpt, distilgpt2(), deadline=400)


def test_the_resnet50_example():
    pytest.importorskip("torchvision")
    flags = "--steps=5", "--batch=2", "--size=32"
    assert "all_reduce" in launch(TORCHRUN, "resnet50.py", *flags, frameworks=False)


@pytest.mark.full
def test_the_distilgpt2_example():
    distilgpt2()
    said = launch(TORCHRUN, "distilgpt2.py", "--steps=1", "--batch=1", "--shard=optimizer")
    assert said.count("loss ") == 1
