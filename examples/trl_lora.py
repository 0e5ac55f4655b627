"""Train a LoRA adapter for distilgpt2 with TRL. Needs fusedcomm[transformers], trl and peft.

torchrun --nproc-per-node 2 examples/trl_lora.py OUTPUT [--shard parameters]
"""

import argparse
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from fusedcomm.integrations.transformers import with_fusedcomm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--shard", default="none", choices=["none", "optimizer", "parameters"])
options = parser.parse_args()

has_gpu = torch.cuda.is_available()
arguments = SFTConfig(
    options.output,
    max_steps=options.steps,
    max_length=64,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    logging_steps=1,
    save_strategy="no",
    use_cpu=not has_gpu,
    bf16=has_gpu,
)
trainer = with_fusedcomm(SFTTrainer)(
    options.model,
    arguments,
    train_dataset=Dataset.from_dict({"text": [text[:1000] for text in topics.values()]}),
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
    fusedcomm={"shard": options.shard, "overlap_forward": True},
)
trainer.train()
trainer.save_model()
