"""Fine-tune distilgpt2 on Python's manual, on several ranks. Needs transformers.

torchrun --nproc-per-node 2 examples/distilgpt2.py [--shard optimizer] [--save FILE]
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import fusedcomm as fc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--width", type=int, help="download nothing: train a new model on bytes")
parser.add_argument("--shard", default="none", choices=["none", "optimizer", "parameters"])
parser.add_argument("--save", help="write the weights and the optimizer's state here")
options = parser.parse_args()

device = fc.init()
rank = dist.get_rank() if dist.is_initialized() else 0
text = "\n".join(topics.values())
if options.width:
    tokens = list(text.encode())
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": options.width, "n_head": 1}
    config = GPT2Config(**sizes, n_layer=6, bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config)
else:
    tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, verbose=False).input_ids
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
windows = torch.tensor(tokens).unfold(0, 64, 64)

model.to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
model, optimizer = fc.parallelize(model, optimizer, options.shard, overlap_forward=True)

torch.manual_seed(rank)
for step in range(options.steps):
    batch = windows[torch.randint(len(windows), (options.batch,))].to(device)
    optimizer.zero_grad()
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    fc.print_once(f"step {step}: loss {loss.item():.3f}")

if options.save:
    state = fc.state_dict(model, optimizer)
    if rank == 0:
        torch.save(state, options.save)
