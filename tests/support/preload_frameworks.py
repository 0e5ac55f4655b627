"""What a second server imports besides, for the tests of the frameworks."""

import os

from tests.support.preload import load

# These are read on import. TRL would report each trainer to its makers.
os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
load(
    "fusedcomm.integrations.accelerate",
    "fusedcomm.integrations.fabric",
    "fusedcomm.integrations.lightning",
    "fusedcomm.integrations.transformers",
    "peft",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "transformers.models.t5.modeling_t5",
)
