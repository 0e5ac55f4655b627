"""Each recipe under its framework's own launcher. What it exports is loaded without fusedcomm."""

import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.integrations.common import assert_same, llama, weights
from tests.support.examples import TORCHRUN, distilgpt2, launch
from tests.support.ranks import ROOT, free_port


def test_a_fine_tune_of_distilgpt2(tmp_path):
    folder = distilgpt2()
    flags = f"--model={folder}", "--steps=2", "--batch=1", "--shard=parameters"
    assert launch(TORCHRUN, "trainer.py", tmp_path, *flags).count("'grad_norm'") == 2
    before, after = (load_file(Path(each, "model.safetensors")) for each in (folder, tmp_path))
    moves = [(after[name] - before[name]).abs().max() for name in after]
    assert len(moves) == 76 and 0 < min(moves) <= max(moves) < 1e-3


def test_lora(tmp_path):
    flags = f"--model={distilgpt2()}", "--steps=6", "--batch=1", "--lora"
    launch(TORCHRUN, "trainer.py", tmp_path, *flags)
    adapter = load_file(tmp_path / "adapter_model.safetensors")
    assert len(adapter) == 12 and all(each.any() for each in adapter.values())  # Half began as 0.


@pytest.mark.full
def test_trl_with_lora(tmp_path):
    flags = f"--model={distilgpt2()}", "--steps=3", "--shard=parameters"
    launch(TORCHRUN, "trl_lora.py", tmp_path, *flags, HF_HUB_DISABLE_TELEMETRY="1")
    adapter = load_file(tmp_path / "adapter_model.safetensors")
    assert len(adapter) == 12 and all(each.any() for each in adapter.values())


def test_fabric(tmp_path):
    said = launch([], "fabric.py", tmp_path / "run.pt", "--steps=8", "--shard=optimizer")
    said += launch([], "fabric.py", tmp_path / "run.pt", "--steps=10", "--shard=parameters")
    losses = [float(line.split()[-1]) for line in said.splitlines() if line.startswith("step")]
    assert len(losses) == 10 and max(losses[8:]) < losses[0] - 1


def test_the_lightning_classifier(tmp_path):
    flags = "--model=shufflenet_v2_x0_5", "--size=32", "--steps=6", "--shard=optimizer"
    launch([], "lightning_classifier.py", tmp_path, *flags)
    [file] = tmp_path.rglob("*.ckpt")
    saved = torch.load(file)
    momenta = [each["momentum_buffer"] for each in saved["optimizer_states"][0]["state"].values()]
    assert saved["global_step"] == 6
    assert momenta[0].shape == saved["state_dict"]["net.conv1.0.weight"].shape


def test_the_moving_average_is_that_of_one_process(tmp_path):
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launch([*launcher, f"--main_process_port={free_port()}"], "ema.py", tmp_path / "average.pt")
    recipe = runpy.run_path(str(ROOT / "examples/ema.py"))
    model, average = recipe["make_model"](), None
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(20):
        batch = torch.cat([recipe["make_batch"](step, rank) for rank in range(2)])
        (model(batch) - batch).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
        now = weights(model)
        average = {name: value.lerp(now[name], 0.1) for name, value in (average or now).items()}
    assert_same(torch.load(tmp_path / "average.pt"), average, "the average")


def test_a_model_that_is_never_whole(tmp_path):
    (start := llama()).save_pretrained(tmp_path / "start")
    said = launch(TORCHRUN, "large_model.py", tmp_path / "start", tmp_path / "end", "--steps=2")
    assert said.count("loss ") == 2
    end = type(start).from_pretrained(tmp_path / "end")
    assert_same(weights(end), weights(start), "two steps on", 2e-4)
    assert not torch.equal(end.lm_head.weight, start.lm_head.weight)


def test_a_llama_on_a_mesh(tmp_path):
    from transformers import LlamaForCausalLM

    launcher = [*TORCHRUN, "--nproc-per-node=4"]
    said = launch(launcher, "llama_mesh.py", f"--output={tmp_path}", "--steps=12")
    losses = [float(line.split()[-1]) for line in said.splitlines() if line.startswith("step")]
    text = torch.tensor([list((ROOT / "examples/llama_mesh.py").read_bytes()[:512])]).view(8, 64)
    exported = LlamaForCausalLM.from_pretrained(tmp_path)(text, labels=text).loss
    assert len(losses) == 12 and max(losses[-1], exported) < losses[0] - 1
