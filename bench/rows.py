"""The share of an embedding table that travels, on real text: python -m bench.rows TEXT...

Each of 8 ranks takes 8,000 tokens in a step, as windows of 1,000 from random places.
"""

import statistics
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

RANKS, TOKENS, WINDOW, STEPS = 8, 8000, 1000, 20
TOKENIZERS = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(paths):
    text = "\n".join(Path(path).read_text(errors="replace") for path in paths)
    generator = torch.Generator().manual_seed(0)
    for name in TOKENIZERS:
        tokenizer = AutoTokenizer.from_pretrained(name)
        windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, WINDOW, WINDOW)
        orders = (torch.randperm(len(windows), generator=generator) for _ in range(STEPS))
        rows = [len(windows[order[: RANKS * TOKENS // WINDOW]].unique()) for order in orders]
        print(
            f"{name}: {statistics.median(rows):.0f} of {len(tokenizer)} rows "
            f"({min(rows)} to {max(rows)}), from {windows.numel()} tokens"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
