"""Fine-tune distilgpt2 on Python's manual with the Trainer. Needs fusedcomm[transformers].

torchrun --nproc-per-node 2 examples/trainer.py OUTPUT [--lora] [--shard optimizer]

With --lora it trains and saves only an adapter, which needs peft.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from fusedcomm.integrations.transformers import Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--shard", default="none", choices=["none", "optimizer", "parameters"])
options = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(options.model)("\n".join(topics.values()), verbose=False)
windows = torch.tensor(tokens.input_ids).unfold(0, 64, 64)
model = AutoModelForCausalLM.from_pretrained(options.model)
if options.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

arguments = TrainingArguments(
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=options.batch,
    logging_steps=1,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(
    model,
    arguments,
    train_dataset=[{"input_ids": window, "labels": window} for window in windows],
    fusedcomm={"shard": options.shard, "overlap_forward": True},
)
trainer.train()
trainer.save_model()
