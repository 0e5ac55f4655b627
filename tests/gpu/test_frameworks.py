"""Each framework beside its own DDP run, with fp16 and its scaler, on real GPUs."""

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from tests.integrations import test_accelerate, test_lightning, test_safetensors, test_trainer
from tests.integrations.common import MODES, as_launched, assert_same, llama, weights
from tests.support.gpus import full_except, on_gpus

pytestmark = pytest.mark.gpu


def accelerate(mode, folder):
    job = test_accelerate.Job(mode, cpu=False, mixed_precision="fp16").train(range(7))
    job.accelerator.save_state(folder)
    dist.barrier()
    job.accelerator.load_state(folder)
    return job.train([7]).whole()


def transformers(mode, folder):
    settings = {"use_cpu": False, "ddp_backend": "nccl", "fp16": True, "max_steps": 7}
    settings |= {"save_strategy": "steps", "save_steps": 6, "optim": "adamw_torch"}
    test_trainer.trained(folder, mode, **settings).evaluate()
    resumed = test_trainer.trained(folder, mode, resume=folder / "checkpoint-6", **settings)
    return weights(resumed.model)


def lightning(mode, folder):
    settings = {"accelerator": "cuda", "precision": "16-mixed", "gradient_clip_val": 0.1}
    model, data = test_lightning.modules().Fitter(), test_lightning.data
    # Lightning makes DDP on a side stream, and does not wait for that stream afterwards.
    waits = test_lightning.modules().pl.callbacks.LambdaCallback(
        on_fit_start=lambda *_: mode is None and torch.cuda.synchronize()
    )
    test_lightning.make(mode, [waits], max_epochs=2, **settings).fit(model, data(), data(8))
    return test_lightning.of_rank_0(model)


FRAMEWORKS = {each.__name__: each for each in (accelerate, transformers, lightning)}


def _beside_ddp(rank, world, device, framework, mode, folder):
    as_launched(rank, world)
    ours, stock = (FRAMEWORKS[framework](each, folder / str(not each)) for each in (mode, None))
    assert_same(*({n: v.cpu() for n, v in each.items()} for each in (ours, stock)), mode, 5e-3)


CASES = [(framework, mode) for framework in FRAMEWORKS for mode in MODES if mode != "none"]
CHOSEN = [("accelerate", "optimizer"), ("transformers", "overlap"), ("lightning", "parameters")]


@pytest.mark.parametrize("case", full_except(CHOSEN, CASES), ids=" ".join)
def test_the_weights_are_those_of_ddp(case, tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip(case[0])
    on_gpus("nccl", _beside_ddp, case[0], MODES[case[1]], tmp_path)


def _through_files(rank, world, device, folder):
    test_safetensors.once(lambda: llama(1).save_pretrained(folder / "in"))
    model = test_safetensors.from_files(llama, folder / "in")
    assert model.model.rotary_emb.inv_freq.device == device
    fc.save_safetensors(model, folder / "out")
    assert_same(weights(type(model).from_pretrained(folder / "out")), weights(llama(1)), "out", 0)
    torch.cuda.synchronize()


def test_safetensors_into_shards_and_back(tmp_path):
    pytest.importorskip("transformers")
    on_gpus("nccl", _through_files, tmp_path)
