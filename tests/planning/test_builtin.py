import pytest
import torch

from fusedcomm.planning.builtin import MODELS, builtin_profile


def profile_of(name):
    return builtin_profile(name, world=2, bytes_per_second=1e9, compute_seconds=0.3)


def build(name):
    if name == "encoder":
        layers = (torch.nn.TransformerEncoderLayer(384, 6, 1536) for _ in range(8))
        return torch.nn.Sequential(*layers)
    if name in ("resnet50", "resnet152", "vgg16"):
        return getattr(pytest.importorskip("torchvision.models"), name)()
    hub = pytest.importorskip("transformers")
    if name == "bert-base":
        return hub.BertModel(hub.BertConfig())
    if name == "gpt2":
        model = hub.GPT2LMHeadModel(hub.GPT2Config())
        model.tie_weights()  # transformers 5.0 does not on the meta device.
        return model
    return hub.LlamaForCausalLM(hub.LlamaConfig())


@pytest.mark.parametrize("name", MODELS)
def test_names_and_shapes_are_those_of_the_real_model(name):
    with torch.device("meta"):
        real = [(key, tuple(p.shape)) for key, p in build(name).named_parameters()]
    assert list(MODELS[name].shapes().items()) == real
    assert {p.name for p in profile_of(name).parameters} == {key for key, _ in real}


@pytest.mark.parametrize("name", ["resnet50", "vgg16"])
def test_each_convolution_is_applied_as_often_as_in_the_real_model(name):
    with torch.device("meta"):
        model = build(name)
    seen = {}
    for key, module in model.named_modules():
        if list(module.parameters(recurse=False)):
            module.register_forward_hook(lambda _, __, out, key=key: seen.update({key: out.shape}))
    model(torch.empty(2, 3, 224, 224, device="meta"))
    order = dict.fromkeys(p.name.rpartition(".")[0] for p in profile_of(name).parameters)
    assert list(order) == list(seen)
    assert [MODELS[name].positions(key) for key in seen] == [s[2:].numel() for s in seen.values()]


def test_norms_that_are_registered_last_come_where_they_run():
    names = [p.name.removeprefix("model.layers.0.") for p in profile_of("llama-7b").parameters]
    assert names[1:3] == ["input_layernorm.weight", "self_attn.q_proj.weight"]
    assert names[6:8] == ["post_attention_layernorm.weight", "mlp.gate_proj.weight"]


def test_a_tied_head_is_used_first_and_last():
    first, *_, last = profile_of("gpt2").parameters
    assert first.needed == 0
    assert last.needed < first.released < 0.08
    assert first.ready == pytest.approx(0.2)
