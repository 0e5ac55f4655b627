import json

import pytest
import torch
from torch import nn

import fusedcomm as fc
from tests.support import ranks
from tests.training.harness import MODES, Net, Run, assert_same, quick_plans
from tests.training.loops import Language

SHARDS = ["replicated, overlap", "optimizer, overlap", "parameters"]


class Model(Language):
    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.BatchNorm1d(5), nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.gain * super().forward(x) + self.norm(x).unsqueeze(-1)


def _start(rank, world, mode, steps=()):
    run = Run(rank, world, MODES[mode])
    # A large eps keeps Adam from magnifying the rounding in gradients that should be zero.
    with quick_plans(seed=0):
        model, optimizer = run.build(Model, lambda ps: torch.optim.AdamW(ps, 0.01, eps=1e-3))
        run.train(model, optimizer, 3, 5, steps=steps)
    return run, model, optimizer


def _save(rank, world, mode, folder):
    run, model, optimizer = _start(rank, world, mode, range(6))
    state, halfway = fc.state_dict(model, optimizer), run.result()
    fc.save_checkpoint(folder / "shards", model, optimizer, extra={"step": 6})
    run.train(model, optimizer, 3, 5, steps=range(6, 12))
    if rank == 0:
        torch.save(state, folder / "whole.pt")  # Later steps have not changed it.
    return halfway, run.result()


def _resume(rank, world, folder, halfway, final):
    for mode in SHARDS:
        for whole in (True, False):
            run, model, optimizer = _start(rank, world, mode, range(int(whole)))
            if whole:
                fc.load_state_dict(model, optimizer, torch.load(folder / "whole.pt"))
            else:
                assert fc.load_checkpoint(folder / "shards", model, optimizer) == {"step": 6}
            assert_same(run.result(), halfway, tolerance=0)
            if final:
                with quick_plans(seed=1):
                    run.train(model, optimizer, 3, 5, steps=range(6, 12))
                assert_same(run.result(), final)
            run.close()


@pytest.mark.parametrize("mode", SHARDS)
def test_a_checkpoint_resumes_in_any_mode_and_world_and_in_plain_torch(mode, tmp_path):
    halfway, final = ranks.run(2, _save, mode, tmp_path)[0]
    ranks.run(2, _resume, tmp_path, halfway, final)
    ranks.run(3, _resume, tmp_path, halfway, None)
    _resume(0, 1, tmp_path, halfway, None)

    state, plain = torch.load(tmp_path / "whole.pt"), Model()
    optimizer = torch.optim.AdamW(plain.parameters())
    plain.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    assert state["optimizer"].keys() == optimizer.state_dict().keys()
    assert all(own["exp_avg"].shape == p.shape for p, own in optimizer.state.items())
    assert state["model"]["head.weight"].data_ptr() == state["model"]["embed.weight"].data_ptr()


@pytest.mark.parametrize("mode", SHARDS)
def test_what_does_not_fit_is_named_and_changes_nothing(mode, tmp_path):
    run, model, optimizer = _start(0, 1, mode, range(1))
    state = fc.state_dict(model, optimizer)
    fc.save_checkpoint(tmp_path, model, optimizer)
    run.train(model, optimizer, 3, 5, steps=[1])
    before = run.result()

    def refused(message, call, *args, **kwargs):
        with pytest.raises(fc.FusedCommError, match=message):
            call(*args, **kwargs)
        assert_same(run.result(), before, tolerance=0)

    refused("with 'optimizer'", fc.load_state_dict, model, optimizer, {"model": state["model"]})
    refused(
        "another model: it lacks", fc.load_state_dict, model, None, {"model": Net().state_dict()}
    )
    state["model"]["positions"] = torch.ones(2)
    refused(r"'positions' has shape \(5, 8\) here", fc.load_state_dict, model, optimizer, state)
    refused("plain Python values", fc.save_checkpoint, tmp_path, model, extra=Net())
    refused("no checkpoint in", fc.load_checkpoint, tmp_path / "other", model)

    pointer = tmp_path / "checkpoint.json"
    text = pointer.read_text()
    pointer.write_text(json.dumps(json.loads(text) | {"version": 4}))
    refused("has version 4", fc.load_checkpoint, tmp_path, model)
    refused("has version 4", fc.save_checkpoint, tmp_path, model)
    pointer.write_text(text[:20])
    refused("is damaged", fc.load_checkpoint, tmp_path, model)
    pointer.write_text("\ufeff" + text + "\r\n", encoding="utf-8")
    data = next(tmp_path.glob("save-*/*.safetensors"))
    data.write_bytes(data.read_bytes()[:3000])
    refused("rank-0.safetensors is damaged", fc.load_checkpoint, tmp_path, model, optimizer)


def _channels_last():
    return nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("mode", ["replicated", "optimizer", "parameters"])
def test_loaded_state_is_laid_out_like_its_parameter(mode, tmp_path):
    """A fused optimizer raises on a GPU if it is not, and on the CPU mixes the elements up."""

    def start(options):
        run = Run(0, 1, options)
        return run, *run.build(_channels_last, lambda ps: torch.optim.AdamW(ps, 0.1, fused=True))

    run, model, optimizer = start(MODES[mode])
    run.train(model, optimizer, 2, 3, 4, 4, steps=range(2))
    fc.save_checkpoint(tmp_path, model, optimizer)
    state = fc.state_dict(model, optimizer)
    run.train(model, optimizer, 2, 3, 4, 4, steps=[2])
    first = state["optimizer"]["state"][0]
    strides = _channels_last().weight.stride()
    assert first["exp_avg"].stride() == state["model"]["weight"].stride() == strides
    first["exp_avg"] = first["exp_avg"].contiguous()
    for load in (fc.load_checkpoint, lambda _, *both: fc.load_state_dict(*both, state)):
        resumed, model, optimizer = start({})
        load(tmp_path, model, optimizer)
        resumed.train(model, optimizer, 2, 3, 4, 4, steps=[2])
        assert_same(resumed.result(), run.result())
