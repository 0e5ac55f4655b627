"""The memory of each rank under QLoRA: with DDP, and with the frozen 4-bit weights in shards."""

import gc

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import fusedcomm as fc
from bench.ranks import on_ranks, once
from fusedcomm.measure.memory import PeakMemory

CPU = torch.device("cpu")


def save_llama(folder):
    import transformers

    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8}
    config = transformers.LlamaConfig(
        vocab_size=256, num_hidden_layers=24, use_cache=False, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def adapted(folder):
    import peft
    import transformers

    transformers.logging.disable_progress_bar()
    quantized = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantized)
    base.gradient_checkpointing_enable({"use_reentrant": False})
    return peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"])).train()


def peaks(folder):
    """Megabytes: the most that this rank holds in a steady step."""
    ids, found = torch.randint(256, (1, 16)), {}
    for name in "warm-up", "DDP", "parameters":  # The first pays for imports and caches.
        with PeakMemory(CPU) as memory:
            called = model = adapted(folder)
            optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
            if name == "parameters":
                fc.parallelize(model, optimizer, shard=name)
            else:
                called = DistributedDataParallel(model)
            for _ in range(6 if name == "parameters" else 2):
                gc.collect()
                memory.restart()
                called(ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        found[name] = memory.peak_bytes / 1e6
        del called, model, optimizer
        gc.collect()
    return found


@pytest.mark.parametrize("world", [2, 4])
def test_memory(benchmark, targets, tmp_path, world):
    save_llama(tmp_path)
    _, ranks = once(benchmark, on_ranks, world, peaks, folder=str(tmp_path))
    for name in "DDP", "parameters":
        each = ", ".join(f"{own[name]:.0f}" for own in ranks)
        targets.record(f"QLoRA on {world} ranks, {name}: peak MB of each", "", each)
