"""Small models and data for the frameworks, and what their tests assert."""

import contextlib
import os
import warnings

import torch

from fusedcomm.training.api import training_state
from fusedcomm.training.params.param import ARRIVING, REDUCING
from tests.support.data import assert_finite
from tests.support.ranks import launch_variables
from tests.training.harness import short_searches

_for_good = contextlib.ExitStack()
MODES = {
    "none": {},
    "overlap": {"overlap_forward": True},
    "optimizer": {"shard": "optimizer", "overlap_forward": True},
    "parameters": {"shard": "parameters"},
}
SHARDED = [MODES["optimizer"], MODES["parameters"]]


def as_launched(rank, world):
    """The frameworks look for a launcher's variables, and then use the group that exists."""
    os.environ |= launch_variables(rank, world, port=1) | {"LOCAL_WORLD_SIZE": str(world)}
    os.environ |= {"OMP_NUM_THREADS": "1", "FUSEDCOMM_TIMEOUT": "40", "GROUP_RANK": "0"}
    os.environ |= {"TORCHELASTIC_RUN_ID": "test", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    _for_good.enter_context(short_searches())


def llama(seed=0, tied=True, kind="LlamaForCausalLM"):
    import transformers

    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=24, num_hidden_layers=2,
        num_attention_heads=2, max_position_embeddings=64, tie_word_embeddings=tied,
        pad_token_id=0, use_cache=False,
    )  # fmt: skip
    return tie(getattr(transformers, kind)(config))


def tie(model):
    model.tie_weights()  # On the meta device, transformers 5.0 leaves that out.
    return model


def sentences(count=96):
    rows = torch.randint(3, 50, (count, 8), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows]


def weights(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def assert_same(ours, theirs, what, tolerance=2e-5):
    assert_finite(theirs := dict(theirs), what)
    torch.testing.assert_close(
        dict(ours), theirs, atol=tolerance, rtol=0, msg=lambda text: f"{what}: {text}"
    )


def assert_plain(model):
    assert {type(each) for each in model.parameters()} == {torch.nn.Parameter}
    assert not {"no_sync", "generate", "toggle_optimizer"} & vars(model).keys()


def is_overlapping(model):
    """Between two steps: whether work has been left for the next forward pass."""
    return any(param.state in (REDUCING, ARRIVING) for param in training_state(model).params)


@contextlib.contextmanager
def no_notices():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="fusedcomm")
        yield
