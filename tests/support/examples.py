"""Starts the scripts of examples/ as a user does, and fetches the model that some need."""

import subprocess

import pytest

from tests.support import ranks
from tests.support.forked_python import forked_python

GPT = "distilbert/distilgpt2"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def distilgpt2():
    return pretrained(GPT)


def pretrained(name):
    """Its folder. The test is skipped if it cannot be had."""
    pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def launch(launcher, script, *flags, frameworks=True, **variables):
    """On the CPU. Returns what it printed."""
    path = ranks.ROOT / "examples" / script
    environment = ranks.environment(CUDA_VISIBLE_DEVICES="", **variables)
    with forked_python(frameworks) as python:
        command = [python, *launcher, path, *flags]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout
