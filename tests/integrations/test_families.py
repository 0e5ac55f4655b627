"""Each family of transformers through a save, `init=`, a few steps and an export."""

import contextlib
import copy
import os
import shutil
import traceback
import warnings
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from tests.integrations import families
from tests.integrations.common import as_launched, assert_same, tie, weights
from tests.support.examples import pretrained
from tests.support.ranks import run

SOME = ["bert", "dinov2", "gpt2", "marian", "mixtral", "qwen3_moe", "t5", "vit", "wav2vec2"]
PARTS = 16


def on_meta(kind, config, **options):
    with torch.device("meta"):
        return tie(kind._from_config(copy.deepcopy(config), **options))


def sharded(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    return fc.parallelize(model.eval(), optimizer, "parameters", timeout=10, **options)


def steps(model, optimizer, count=2):
    for step in range(count):
        torch.manual_seed(step)
        model(**families.inputs(model))[0].float().square().mean().backward()
        optimizer.step(), optimizer.zero_grad()


def assert_loaded(model, expected):
    assert_same(fc.state_dict(model)["model"], weights(expected), "loaded", 0)
    torch.testing.assert_close(
        dict(model.named_buffers()), dict(expected.named_buffers()), atol=0, rtol=0
    )


def assert_exported(model, folder, **options):
    fc.save_safetensors(model, folder)
    again, report = type(model).from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"]
    assert_same(weights(again), fc.state_dict(model)["model"], "exported", 0)
    return again


def _round_trip(family, folder):
    """Returns how far transformers alone gets with it, which is how far it is compared."""
    if (found := families.tiny(family)) is None:
        return "not built"
    kind, config = found
    start = folder / "start"
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(dist.barrier)
            torch.manual_seed(0)
            source = kind._from_config(config)
            if dist.get_rank() == 0:
                source.save_pretrained(start)
        expected = kind.from_pretrained(start)
        assert_same(weights(expected), weights(source), family, 0)
    except Exception:
        return "not built"
    model, optimizer = sharded(on_meta(kind, expected.config), init=start)
    assert_loaded(model, expected)
    try:
        steps(expected, torch.optim.SGD(expected.parameters(), 1e-3))
        runs = all(each.isfinite().all() for each in expected.parameters())
    except Exception:
        runs = False
    if runs:
        steps(model, optimizer)
        torch.testing.assert_close(
            dict(fc.state_dict(model)["model"]), weights(expected), atol=1e-5, rtol=1e-4
        )
    assert_exported(model, folder / "export")
    fc.release(model)

    fc.release(new := sharded(on_meta(kind, config))[0])
    for (name, ours), theirs in zip(new.named_parameters(), source.parameters()):
        if ours.numel() >= 256 or (theirs.numel() > 1 and theirs.std() == 0):
            for measure in (torch.std, lambda each: each.abs().mean()):
                assert measure(ours).item() == pytest.approx(measure(theirs).item(), rel=0.3), name
    return "trained" if runs else "loaded and exported"


def _sweep(rank, world, folder, names):
    import transformers

    as_launched(rank, world)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    outcomes = defaultdict(list)
    for family in families.names()[names] if isinstance(names, slice) else names:
        try:
            outcomes[_round_trip(family, folder / family)].append(family)
        except Exception:
            outcomes["failed"].append(f"{family}: {traceback.format_exc(-2)[-700:]}")
        dist.barrier()
        shutil.rmtree(folder / family, ignore_errors=True)
    return dict(outcomes)


def test_some_families(tmp_path):
    names = os.environ.get("TEST_FAMILIES", "").split() or SOME
    outcomes = run(2, _sweep, tmp_path, names, deadline=600)[0]
    assert "failed" not in outcomes, "\n".join(outcomes["failed"])
    assert outcomes == {"trained": names}


@pytest.mark.full
@pytest.mark.parametrize("part", range(PARTS))
def test_every_family(part, tmp_path):
    outcomes = run(2, _sweep, tmp_path, slice(part, None, PARTS), deadline=900)[0]
    print({outcome: len(names) for outcome, names in outcomes.items()})
    assert "failed" not in outcomes, "\n".join(outcomes["failed"])
    assert outcomes["trained"]


def _real(rank, world, folder, auto, dtype, export):
    import transformers

    as_launched(rank, world)
    expected = getattr(transformers, auto).from_pretrained(folder, dtype=dtype)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = sharded(on_meta(type(expected), config, dtype=dtype), init=folder)[0]
    assert_loaded(model, expected)
    again = assert_exported(model, export)
    assert again.config.dtype == dtype
    with torch.no_grad():
        ours, theirs, exported = (m(**families.inputs(m))[0] for m in (model, expected, again))
    assert theirs.isfinite().all()
    torch.testing.assert_close((ours, exported), (theirs, theirs))
    if expected.can_generate():
        assert again.generation_config.to_diff_dict() == expected.generation_config.to_diff_dict()


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "auto", "dtype"),
    [
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM", torch.float32),
        ("facebook/dinov2-small", "AutoModel", torch.float32),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM", torch.float32),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", torch.float16),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", torch.float32),
    ],
)
def test_a_real_model(name, auto, dtype, tmp_path):
    run(2, _real, pretrained(name), auto, dtype, tmp_path, deadline=300)
