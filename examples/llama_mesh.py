"""Train a small Llama with tensor parallelism inside each pair of ranks, and int8 between pairs.

NCCL_LAUNCH_ORDER_IMPLICIT=1 torchrun --nproc-per-node 4 examples/llama_mesh.py
"""

import argparse

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import fusedcomm as fc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--output", default="llama-mesh")
args = parser.parse_args()

device = fc.init()
world = torch.distributed.get_world_size()
mesh = init_device_mesh(device.type, (world // 2, 2), mesh_dim_names=("dp", "tp"))

torch.manual_seed(0)
sizes = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)).to(device)
columns = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
]
plan = dict.fromkeys(columns, ColwiseParallel())
plan |= dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], RowwiseParallel())
for layer in model.model.layers:
    parallelize_module(layer, mesh["tp"], plan)

optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
fc.parallelize(model, optimizer, mesh=mesh["dp"], overlap_forward=True, wire_dtype=torch.int8)

# The text is this file. The ranks of a pair draw the same batches.
with open(__file__, "rb") as file:
    windows = torch.tensor(list(file.read())).unfold(0, 64, 1)
generator = torch.Generator().manual_seed(mesh["dp"].get_local_rank())
for step in range(args.steps):
    ids = windows[torch.randint(len(windows), (4,), generator=generator)].to(device)
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if torch.distributed.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

fc.save_safetensors(model, args.output)  # Whole tensors, for from_pretrained.
