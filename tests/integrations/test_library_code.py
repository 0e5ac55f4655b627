"""Code of the libraries, or of a subclass, that uses weights which stay in shards."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fusedcomm as fc
from fusedcomm.training.params.shards import Shards
from tests.integrations.common import as_launched, assert_same, llama, sentences, weights
from tests.integrations.test_safetensors import TOKENS, from_files, once
from tests.integrations.test_trainer import SAVING, after_steps, make, meta_llama, trained
from tests.support.ranks import run

KEPT = {"shard": "parameters", "keep_sharded": True}


def whole(trainer):
    return fc.state_dict(trainer.model)["model"]


def with_lora(model, **settings):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings))


def _adapters(rank, world, folder):
    import transformers

    as_launched(rank, world)
    once(lambda: llama().save_pretrained(folder / "start"))
    mode = {"shard": "parameters", "init": folder / "start"}
    build = lambda: with_lora(meta_llama(), modules_to_save=["norm"])  # noqa: E731
    model = from_files(build, folder / "start")
    with torch.no_grad():
        assert torch.equal(model(TOKENS).logits, llama()(TOKENS).logits)
    new = {name: each for name, each in fc.state_dict(model)["model"].items() if "lora_" in name}
    assert len(new) == 8 and all(each.any() == ("lora_A" in name) for name, each in new.items())

    ours = trained(folder / "run", mode, build(), **SAVING)
    resumed = trained(folder / "again", mode, build(), resume=folder / "run/checkpoint-4")
    assert_same(whole(resumed), whole(ours), "resumed on meta")

    model, before = ours.model, whole(ours)
    fc.save_safetensors(model, folder / "export")
    again = transformers.AutoModelForCausalLM.from_pretrained(folder / "export")
    assert_same(fc.state_dict(from_files(build, folder / "export"))["model"], before, "export", 0)
    with pytest.raises(fc.InputError, match="would put that adapter on these weights"):
        fc.save_safetensors(from_files(llama, folder / "start"), folder / "export")
    with torch.no_grad():
        expected = model(TOKENS).logits
        assert not torch.allclose(expected, llama()(TOKENS).logits, atol=1e-3)
        torch.testing.assert_close(again(TOKENS).logits, expected)
        model.merge_adapter()
        torch.testing.assert_close(model(TOKENS).logits, expected)
        model.unmerge_adapter()
        assert_same(whole(ours), before, "unmerged", 1e-7)
        torch.testing.assert_close(model.merge_and_unload()(TOKENS).logits, expected)


def test_lora_on_a_model_that_is_never_whole(tmp_path):
    run(2, _adapters, tmp_path)


def _lora_on_experts(rank, world, folder):
    from tests.integrations import families

    as_launched(rank, world)
    kind, config = families.tiny("qwen3_moe")

    def build():
        torch.manual_seed(0)
        return with_lora(kind(config), target_modules=[], target_parameters=["experts.down_proj"])

    stock = trained(folder, None, build(), max_steps=6)
    assert_same(whole(trained(folder, KEPT, build(), max_steps=6)), weights(stock.model), "experts")


def test_lora_on_experts(tmp_path):
    run(2, _lora_on_experts, tmp_path)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, weight):
        context.save_for_backward(hidden, weight)
        return hidden @ weight.t()

    @staticmethod
    def backward(context, gradient):
        hidden, weight = context.saved_tensors
        return gradient @ weight, gradient.t() @ hidden


def _own_losses(rank, world, folder):
    import transformers

    from fusedcomm.integrations.transformers import with_fusedcomm

    as_launched(rank, world)

    def reading(project):
        class Reading(transformers.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, **_):
                output = model(inputs["input_ids"], output_hidden_states=True, logits_to_keep=1)
                hidden, head = output.hidden_states[-1].flatten(0, 1), self.model.lm_head.weight
                logits = torch.cat([project(each, head) for each in hidden.chunk(2)])
                loss = nn.functional.cross_entropy(logits, inputs["labels"].flatten())
                return (loss, output) if return_outputs else loss

        return Reading

    for project in (nn.functional.linear, lambda rows, head: rows @ head.T, _Fused.apply):
        kind, args = reading(project), make(folder, None, eval_strategy="steps", eval_steps=5).args
        data = {"train_dataset": sentences(), "eval_dataset": sentences(4)}
        (stock := kind(llama(tied=False), args, **data)).train()
        (ours := with_fusedcomm(kind)(llama(tied=False), args, **data, fusedcomm=KEPT)).train()
        assert_same(whole(ours), weights(stock.model), project)

    with pytest.raises(fc.InputError, match="expected a subclass of Trainer"):
        with_fusedcomm(stock)
    average = torch.optim.swa_utils.AveragedModel(llama(tied=False))
    named = (
        r"AveragedModel\.update_parameters, called at .*test_library_code\.py:\d+, uses it\. Put"
    )
    with pytest.raises(fc.FusedCommError, match=named + r" `with fc\.gathered\(model\):`"):
        average.update_parameters(ours.model)


def test_a_loss_that_reads_the_head_and_a_call_that_needs_a_line(tmp_path):
    run(2, _own_losses, tmp_path)


@contextlib.contextmanager
def never_whole():
    """The weights of a parameter are gathered only by passes. Its optimizer's state may be."""
    unshard = Shards.unshard

    def only_state(self, param, shard=None):
        assert shard is not None, param.name
        return unshard(self, param, shard)

    with mock.patch.object(Shards, "unshard", only_state):
        yield


def _searches(rank, world, folder):
    as_launched(rank, world)

    def limited(in_backward):
        def check(_, inputs, output):
            def fail(_=None):
                raise RuntimeError("CUDA out of memory.")

            if len(inputs[0]) > 2:
                output.register_hook(fail) if in_backward else fail()

        (model := llama()).model.layers[0].mlp.register_forward_hook(check)
        return model

    stock = trained(folder, None)
    for in_backward in (False, True):
        searching = {"auto_find_batch_size": True, "per_device_train_batch_size": 4}
        with never_whole():
            ours = trained(folder, KEPT, limited(in_backward), **searching)
        assert_same(whole(ours), weights(stock.model), f"in_backward={in_backward}")

    for each in (stock, ours):
        each.optimizer = each.lr_scheduler = None
        with never_whole():
            each.train()
    assert_same(whole(ours), weights(stock.model), "another optimizer", 1e-4)

    made = []

    def build():
        assert sum(each() is not None for each in made) <= 1
        made.append(weakref.ref(model := meta_llama()))
        return model

    ours.model_init = build
    gc.disable()
    for _ in range(3):
        ours.train()
    assert [each() is not None for each in made] == [False, False, True]


def test_the_search_for_a_batch_size_and_trials_keep_the_shards(tmp_path):
    run(2, _searches, tmp_path)


def _own_checkpoints(rank, world, folder):
    import transformers

    from tests.integrations import families
    from tests.integrations.test_families import on_meta

    as_launched(rank, world)
    kind, config = families.tiny("mixtral")
    torch.manual_seed(0)
    (source := kind(config)).generation_config.eos_token_id = [2, 11]
    once(lambda: source.save_pretrained(folder / "start"))
    stock = trained(folder / "stock", None, kind.from_pretrained(folder / "start"))
    mode = {"shard": "parameters", "init": folder / "start"}
    ours = trained(folder / "run", mode, on_meta(kind, config), **SAVING)
    assert_same(whole(ours), weights(stock.model), "from files")
    resume = folder / "run/checkpoint-4"
    ours = trained(folder / "again", mode, on_meta(kind, config), resume=resume)
    assert_same(whole(ours), weights(stock.model), "resumed on meta")
    ours = trained(folder / "again", {}, kind(config), resume=resume)
    assert_same(weights(ours.model), weights(stock.model), "resumed whole")

    narrow = mode | {"param_dtype": torch.bfloat16}
    ours = trained(folder / "narrow", narrow, on_meta(kind, config), max_steps=1, **SAVING)
    state = ours.accelerator.get_state_dict(ours.model)
    once(lambda: ours.model.save_pretrained(folder / "own", state_dict=dict(state)))
    dist.barrier()
    for name in ("narrow/checkpoint-1", "own"):
        again = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
        assert_same(weights(again), state, name, 0)
        assert again.generation_config.eos_token_id == [2, 11]


def test_checkpoints_of_experts_and_of_masters(tmp_path):
    run(2, _own_checkpoints, tmp_path)


def _exports_of_adapters(rank, world, folder):
    import peft
    import transformers

    as_launched(rank, world)

    def added():
        (model := llama()).add_adapter(peft.LoraConfig(r=2))
        return model

    def nested():
        """A module of the user's may keep the config too, and parallelize only a part."""
        model = nn.ModuleList([with_lora(llama()).get_base_model().model])
        model.peft_config = peft.LoraConfig()
        return model

    fc.parallelize(model := nested(), torch.optim.SGD(model.parameters()))
    builds = {
        "merged": lambda: with_lora(llama(), modules_to_save=["norm"]),
        "pissa": lambda: with_lora(llama(), init_lora_weights="pissa"),
        "tokens": lambda: with_lora(llama(tied=False), trainable_token_indices=[4, 5]),
        "added": added,
    }
    for name, build in builds.items():
        with torch.no_grad():
            for each in (model := build()).parameters():
                each.add_(torch.randn_like(each), alpha=0.1 * each.requires_grad)
            expected = model(TOKENS).logits
        fc.parallelize(model, torch.optim.SGD(model.parameters()), "parameters")
        if name == "merged":
            model.get_base_model().model.layers[0].self_attn.q_proj.merge()
            with pytest.raises(fc.InputError, match="merged into only some layers"):
                fc.save_safetensors(model, folder / name)
            model.merge_adapter()
        fc.save_safetensors(model, folder / name)
        again = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
        assert_same({"logits": again(TOKENS).logits}, {"logits": expected}, name)


def test_an_export_has_an_adapter_exactly_once(tmp_path):
    run(2, _exports_of_adapters, tmp_path)


def _own_loading(rank, world, folder):
    from fusedcomm.integrations.transformers import Trainer
    from tests.integrations import families
    from tests.integrations.test_families import on_meta

    as_launched(rank, world)
    kind, config = families.tiny("mixtral")

    class Passing(Trainer):
        def _load_from_checkpoint(self, checkpoint, model=None):
            super()._load_from_checkpoint(checkpoint, model)

    class Own(Trainer):
        def _save(self, output_dir, state_dict=None):
            super()._save(output_dir, state_dict)
            if self.args.should_save:
                torch.save(self.model.state_dict(), f"{output_dir}/own.pt")

        def _load_from_checkpoint(self, checkpoint, model=None):
            self.model.load_state_dict(torch.load(f"{checkpoint}/own.pt"))

    args = make(folder, None, max_steps=2, save_strategy="steps", save_steps=1).args
    given = {"args": args, "train_dataset": sentences(), "fusedcomm": KEPT}
    (first := Own(kind(config), **given)).train()
    args.save_strategy = "no"
    for trainer in (Own, Passing):
        (resumed := trainer(on_meta(kind, config), **given)).train(str(folder / "checkpoint-1"))
        assert_same(whole(resumed), whole(first), trainer.__name__)

    (plain := Trainer(kind(config), **given))._load_from_checkpoint(str(folder / "checkpoint-2"))
    assert_same(weights(plain.model), whole(first), "loaded in order to evaluate")


def test_the_loading_of_a_subclass_of_our_trainer(tmp_path):
    run(2, _own_loading, tmp_path)


def _sharing(rank, world, folder):
    as_launched(rank, world)
    trainer = make(folder, {}, max_steps=2)
    second = nn.Sequential(trainer.model.model.embed_tokens, nn.Linear(16, 1))
    second = trainer.accelerator.prepare(second)

    def check(*_):
        second(TOKENS + rank).sum().backward()
        dist.broadcast(first := second[1].weight.grad.clone(), 0)
        assert torch.equal(second[1].weight.grad, first)
        second.zero_grad()

    trainer.add_callback(after_steps(check))
    for _ in range(2):
        trainer.optimizer = None
        trainer.train()
        check()


def test_a_model_that_shares_a_weight_with_the_trainers_goes_on_averaging(tmp_path):
    run(2, _sharing, tmp_path)


def _scheduled_after_the_end(rank, world, folder):
    as_launched(rank, world)
    trainer = make(folder, {}, max_steps=1)
    ended = trainer.accelerator.prepare(torch.optim.SGD(trainer.model.parameters()))
    trainer.accelerator.prepare(trainer.model)
    trainer.accelerator._finish(trainer._trained)  # As `end_training`, but the group stays.
    torch.optim.lr_scheduler.StepLR(ended, 1)
    with pytest.raises(fc.FusedCommError, match="no longer averaged"):
        ended.step()


def test_an_optimizer_whose_training_has_ended_takes_a_new_scheduler(tmp_path):
    run(2, _scheduled_after_the_end, tmp_path)
