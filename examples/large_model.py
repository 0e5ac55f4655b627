"""Train a pretrained model that does not fit on one rank. Needs transformers.

torchrun --nproc-per-node 2 examples/large_model.py PRETRAINED_FOLDER OUTPUT

The model is never whole: each rank reads its shards from the safetensors files, and the export is
gathered one file at a time. `from_pretrained(OUTPUT)` loads it.
"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import fusedcomm as fc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pretrained", help="a folder, such as huggingface_hub.snapshot_download gives")
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=5)
options = parser.parse_args()

device = fc.init()
with torch.device("meta"):
    config = AutoConfig.from_pretrained(options.pretrained)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
model.tie_weights()  # On the meta device, transformers 5.0 leaves that out.
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
fc.parallelize(model, optimizer, shard="parameters", init=options.pretrained)

for step in range(options.steps):
    tokens = torch.randint(config.vocab_size, (1, 32), device=device)  # Your data goes here.
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    fc.print_once(f"step {step}: loss {loss.item():.3f}")

fc.save_safetensors(model, options.output)
