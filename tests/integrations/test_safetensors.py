"""`init=folder` beside `from_pretrained`, and the way back."""

import ctypes
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import fusedcomm as fc
from tests.integrations.common import MODES, as_launched, assert_same, llama, tie, weights
from tests.support.ranks import run

TOKENS = torch.arange(3, 11)[None]


def from_files(build, folder, **mode):
    with torch.device("meta"):
        model = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return fc.parallelize(model, optimizer, **{"shard": "parameters"} | mode, init=folder)[0]


def once(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def _as_from_pretrained(rank, world, folder):
    import transformers

    as_launched(rank, world)
    small = {"vocab_size": 50, "n_embd": 8, "n_layer": 1, "n_head": 2}

    def gpt2():
        return tie(transformers.GPT2LMHeadModel(transformers.GPT2Config(**small)))

    def base():
        return llama(tied=False, kind="LlamaModel")

    def write():
        llama(1).save_pretrained(folder / "tied")
        llama(2, tied=False).bfloat16().save_pretrained(folder / "parts", max_shard_size="2KB")
        gpt2().transformer.save_pretrained(folder / "base")
        old = load_file(folder / "base/model.safetensors") | {"h.0.attn.bias": torch.ones(4, 4)}
        save_file(old, folder / "base/model.safetensors", {"format": "pt"})

    once(write)
    cases = [(llama, "tied"), (lambda: llama(tied=False), "parts"), (gpt2, "base"), (base, "parts")]
    for number, (build, name) in enumerate(cases):
        kind = type(build())
        expected = kind.from_pretrained(folder / name, dtype=torch.float32)
        for mode in [*({"shard": "none"} | each for each in MODES.values()), {"shard_ranks": 1}]:
            model = from_files(build, str(folder / name), **mode).eval()
            assert_same(fc.state_dict(model)["model"], weights(expected), name, 0)
            assert_same(model.named_buffers(), expected.named_buffers(), name, 0)
            with torch.no_grad():
                assert torch.equal(model(TOKENS)[0], expected(TOKENS)[0])
            # Each export replaces the last, which is one file or several.
            fc.save_safetensors(model, export := folder / f"export{number}")
            again, report = kind.from_pretrained(export, output_loading_info=True)
            assert_same(weights(again), weights(expected), name, 0)
            assert not any(report.values())
            several = (export / "model.safetensors.index.json").exists()
            assert several != (export / "model.safetensors").exists()

    def not_yet_tied():
        (model := llama()).lm_head = nn.Linear(16, 50, bias=False)
        return model

    with pytest.raises(fc.InputError, match=r"Missing: lm_head\.weight\. .*tie_weights"):
        from_files(not_yet_tied, folder / "tied")

    # Files with two tables untie the model, as they do in from_pretrained.
    with torch.device("meta"):
        model = llama()
    optimizer = torch.optim.SGD(model.named_parameters(), lr=0.1)
    fc.parallelize(model, optimizer, init=folder / "parts")
    assert_same(weights(model), weights(llama(2, tied=False).bfloat16().float()), "untied", 0)
    [group] = optimizer.param_groups
    assert list(zip(group["param_names"], group["params"])) == list(model.named_parameters())

    def shallow():
        del (model := llama()).model.layers[1]
        return model

    with pytest.raises(fc.InputError, match=r"Extra: model\.layers\.1\."):
        from_files(shallow, folder / "tied")

    def with_a_new_head():
        model = llama(kind="LlamaForSequenceClassification")
        model.score = nn.Linear(16, 2, bias=False, device="cpu")
        nn.init.constant_(model.score.weight, 0.5)
        return nn.ModuleDict({"inner": model})

    with pytest.warns(UserWarning, match=r"leaves out lm_head\.weight"):
        from_files(with_a_new_head, folder / "parts")
    with pytest.warns(UserWarning, match=r"leaves out lm_head\.weight"):
        from_files(lambda: nn.ModuleDict({"encoder": base()}), folder / "parts")
    with pytest.raises(fc.InputError, match=r"Missing: score\.weight\. Extra: lm_head"):
        from_files(lambda: llama(kind="LlamaForSequenceClassification"), folder / "parts")
    model = from_files(with_a_new_head, folder / "tied", param_dtype=torch.bfloat16)
    state = fc.state_dict(model)["model"]
    assert state["inner.score.weight"].eq(0.5).all()
    assert torch.equal(state["inner.model.embed_tokens.weight"], llama(1).lm_head.weight)


def test_the_result_is_that_of_from_pretrained(tmp_path):
    run(3, _as_from_pretrained, tmp_path)


def plain():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 1))
    model[2].weight = model[0].weight
    return model


def _bad_files(rank, world, root):
    good = {name: value.clone() for name, value in plain().state_dict().items()}

    def folder(name, tensors=good, edit=None):
        def write():
            (root / name).mkdir()
            save_file(tensors, root / name / "model.safetensors")
            edit and edit(root / name / "model.safetensors")

        once(write)
        return root / name

    def index(file, text):
        file.rename(file.with_name("a.safetensors"))
        file.with_name("model.safetensors.index.json").write_bytes(text)

    wrong = {n: v for n, v in good.items() if n not in ("0.bias", "1.running_var")}
    wrong |= {"spare": torch.ones(1), "3.weight": torch.ones(3, 1), "3.bias": torch.ones(1).long()}
    names = dict.fromkeys(good, "a.safetensors")
    lost = json.dumps({"weight_map": names | {"3.bias": "b.safetensors"}}).encode()
    cases = {
        r"Missing: 0.bias, 1.running_var. Extra: spare. Misshapen: 3.bias \(I64 in the file, "
        r"torch.float32 in the model\), 3.weight \(\(3, 1\) in the file": folder("wrong", wrong),
        "model.safetensors is cut short": folder(
            "cut", edit=lambda file: file.write_bytes(file.read_bytes()[:-3])
        ),
        "b.safetensors is missing": folder("lost", edit=lambda file: index(file, lost)),
        "weight_map": folder("index", edit=lambda file: index(file, b"[1]")),
        "found pytorch_model.bin": folder(
            "pickled", edit=lambda file: file.rename(file.with_name("pytorch_model.bin"))
        ),
        "there is no .*nowhere": root / "nowhere",
        "expected a folder or a function": 3,
    }
    for message, path in cases.items():
        with torch.device("meta"):
            model = plain()
        optimizer = torch.optim.SGD(model.parameters())
        with pytest.raises(fc.InputError, match=message):
            fc.parallelize(model, optimizer, "parameters", init=path)
    # The refused model is as it was. An index may have been saved by an editor.
    edited = json.dumps({"weight_map": names}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    path = folder("good", edit=lambda file: index(file, edited))
    fc.parallelize(model, optimizer, "parameters", init=path)
    assert_same(fc.state_dict(model)["model"], good, "good", 0)

    def normed():
        conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        return nn.Sequential(conv, nn.utils.parametrizations.weight_norm(nn.Linear(2, 2, False)))

    old = {"0.weight": torch.randn(4, 3, 2, 2), "0.bias": torch.randn(4)}
    old |= {"1.weight_g": torch.randn(2, 1), "1.weight_v": torch.randn(2, 2)}
    state = fc.state_dict(from_files(normed, folder("old", old)))["model"]
    assert_same(zip(old, state.values()), old, "weight_norm's old names", 0)

    with pytest.raises(fc.InputError, match="Not a directory"):
        fc.save_safetensors(model, path / "a.safetensors")
    with pytest.raises(fc.FusedCommError, match=r"there is no .*nowhere"):
        from_files(plain, root / "nowhere" if rank else path)
    untied = folder("untied", good | {"2.weight": good["2.weight"] + 1})
    with pytest.raises(fc.InputError, match=r"0\.weight and 2\.weight differ"):
        from_files(plain, untied)


def test_files_that_do_not_fit_are_refused_with_their_faults(tmp_path):
    run(2, _bad_files, tmp_path)


def _peaks(rank, world, folder):
    def build():
        return nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(16)))

    ctypes.CDLL(None).mallopt(-3, 1 << 17)  # M_MMAP_THRESHOLD: or malloc keeps what is freed.

    def peak_of(action):
        def mebibytes(key):
            lines = Path("/proc/self/status").read_text().splitlines()
            return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024

        Path("/proc/self/clear_refs").write_text("5")
        before, result = mebibytes("VmRSS"), action()
        return result, mebibytes("VmHWM") - before

    def write(model, name):
        save_file(model.state_dict(), folder / name)

    once(lambda: (write(build(), "large.safetensors"), write(nn.Linear(9, 9), "tiny.safetensors")))
    fc.save_safetensors(
        from_files(lambda: nn.Linear(9, 9), folder / "tiny.safetensors"), folder / "a"
    )
    model, reading = peak_of(lambda: from_files(build, folder / "large.safetensors"))
    _, writing = peak_of(lambda: fc.save_safetensors(model, folder / "b", file_bytes="16MiB"))
    return reading, writing


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's /proc")
def test_a_rank_holds_its_share_and_one_tensor(tmp_path):
    peaks = run(4, _peaks, tmp_path)
    shutil.rmtree(tmp_path)
    print("MiB to read and to write, by rank:", peaks)
    share, largest = 64, 16  # Of 256 MiB.
    assert max(reading for reading, _ in peaks) <= share + largest
    assert max(writing for _, writing in peaks) <= 4 * largest
