"""What a second server imports besides, for the tests of the frameworks."""

import os

from tests.support.preload import load

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # It is read on import.
load(
    "fusedcomm.integrations.accelerate",
    "fusedcomm.integrations.lightning",
    "fusedcomm.integrations.transformers",
    "peft",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "transformers.models.t5.modeling_t5",
)
