"""Each result is compared with that of the stock Trainer, on the same ranks."""

import os

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from tests.integrations.common import (
    MODES,
    SHARDED,
    as_launched,
    assert_plain,
    assert_same,
    is_overlapping,
    llama,
    no_notices,
    sentences,
    weights,
)
from tests.support.ranks import exit_over, run


def make(folder, mode, model=None, callbacks=(), kind="Trainer", **settings):
    """A mode of None gives the stock Trainer."""
    import transformers

    from fusedcomm.integrations import transformers as ours

    usual = {
        "use_cpu": True, "ddp_backend": "gloo", "per_device_train_batch_size": 2, "max_steps": 10,
        "learning_rate": 3e-3, "adam_epsilon": 1e-4, "warmup_steps": 2, "max_grad_norm": 0.5,
        "weight_decay": 0.1, "logging_steps": 1, "save_strategy": "no", "report_to": [],
        "disable_tqdm": True, "ddp_find_unused_parameters": False, "per_device_eval_batch_size": 2,
    }  # fmt: skip
    arguments = getattr(transformers, kind.replace("Trainer", "TrainingArguments"))
    extra = {} if mode is None else {"fusedcomm": mode}
    trainer = getattr(transformers if mode is None else ours, kind)(
        llama() if model is None else model, arguments(str(folder), **usual | settings),
        train_dataset=sentences(), eval_dataset=sentences(7), callbacks=list(callbacks), **extra,
    )  # fmt: skip
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def after_steps(function):
    import transformers

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model=None, **_):
            function(state.global_step, model)

    return Callback()


def trained(*args, resume=None, **kwargs):
    trainer = make(*args, **kwargs)
    # On CPU ranks, the stock Trainer of 5.0 asks torch.load for a device that it does not know.
    if trainer.args.use_cpu and not hasattr(trainer, "_fusedcomm"):
        vars(trainer.args)["_setup_devices"] = torch.device("cpu")
    with no_notices():
        trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def final_weights(trainer, mode):
    model = trainer.model
    return fc.state_dict(model)["model"] if "keep_sharded" in mode else weights(model)


def logged(trainer, key):
    return [float(entry[key]) for entry in trainer.state.log_history if key in entry]


def _settings(rank, world, folder, groups):
    as_launched(rank, world)
    for settings, tolerance in groups:
        stock = trained(folder, None, **settings)
        for name, mode in MODES.items():
            seen, what = [], f"{name}, {settings}"
            ours = make(folder, mode, **settings)

            def note(*_, seen=seen, ours=ours):
                seen.append(is_overlapping(ours.model_wrapped))

            ours.add_callback(after_steps(note))
            with no_notices():
                ours.train()
            assert_plain(ours.model)
            assert_same(weights(ours.model), weights(stock.model), what, tolerance)
            for key in ("loss", "grad_norm"):
                assert logged(ours, key) == pytest.approx(logged(stock, key), rel=100 * tolerance)
            assert seen[-1] or "overlap_forward" not in mode, what


def test_the_weights_are_those_of_ddp_and_the_overlap_is_kept(tmp_path):
    groups = [
        ({}, 2e-5),
        ({"gradient_accumulation_steps": 3, "gradient_checkpointing": True}, 2e-5),
        ({"max_grad_norm": 0, "lr_scheduler_type": "cosine", "optim": "adamw_torch"}, 2e-5),
        ({"bf16": True}, 2e-3),
    ]
    run(2, _settings, tmp_path, groups, deadline=240)


def test_with_the_compile_option(tmp_path):
    groups = [({"torch_compile": True, "torch_compile_backend": "aot_eager"}, 2e-5)]
    run(2, _settings, tmp_path, groups, deadline=300)


SAVING = {"save_strategy": "steps", "save_steps": 4, "eval_strategy": "steps", "eval_steps": 4}


def meta_llama():
    with torch.device("meta"):
        return llama()


def _save_and_resume(rank, world, folder):
    import transformers

    as_launched(rank, world)
    stock = trained(folder / "stock", None, **SAVING)
    for name, mode in MODES.items():
        ours = trained(folder / name, mode, **SAVING)
        assert logged(ours, "eval_loss") == pytest.approx(logged(stock, "eval_loss"), rel=1e-4)
        saved = folder / name / "checkpoint-8"
        for resumer, source in (
            (mode, saved),
            (None, saved),
            (mode, folder / "stock/checkpoint-8"),
        ):
            resumed = trained(folder / "again", resumer, llama(seed=5), resume=source)
            assert_same(weights(resumed.model), weights(stock.model), f"{name} by {resumer}")
        ours.save_model(folder / "export")
        dist.barrier()
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "export")
        assert_same(weights(loaded), weights(stock.model), name)
        predicted = (each.predict(sentences(5)).predictions for each in (ours, stock))
        torch.testing.assert_close(*predicted, atol=1e-4, rtol=0)

    # The highest loss is the first, so the best model is not the last.
    best = SAVING | {"load_best_model_at_end": True, "greater_is_better": True}
    stock = trained(folder / "best-stock", None, **best | {"metric_for_best_model": "loss"})
    assert stock.state.best_global_step < 10
    for number, mode in enumerate([*MODES.values(), SHARDED[1] | {"keep_sharded": True}]):
        ours = trained(folder / f"best{number}", mode, **best | {"metric_for_best_model": "loss"})
        assert_same(final_weights(ours, mode), weights(stock.model), mode)


def _resume_elsewhere(rank, world, folder):
    as_launched(rank, world)
    stock = trained(folder / "again", None, resume=folder / "stock/checkpoint-4")
    for name, mode in MODES.items():
        ours = trained(folder / "again", mode, resume=folder / name / "checkpoint-4")
        assert_same(weights(ours.model), weights(stock.model), name)


def test_saving_resuming_evaluating_and_the_best_model(tmp_path):
    run(2, _save_and_resume, tmp_path, deadline=240)
    run(3, _resume_elsewhere, tmp_path)


def _generate(rank, model):
    prompt = torch.tensor([[5, 6, 7][: 1 + rank]])
    length = 2 + 3 * rank
    return model.generate(prompt, min_new_tokens=length, max_new_tokens=length, use_cache=True)


def _large_models_and_generation(rank, world, folder):
    import transformers

    as_launched(rank, world)
    if rank == 0:
        llama().save_pretrained(folder / "start")
    dist.barrier()

    def texts(mode, model=None, **settings):
        made = []
        callback = after_steps(lambda step, m: step % 4 or made.append(_generate(rank, m).tolist()))
        return trained(folder / "run", mode, model, [callback], **settings), made

    stock, expected = texts(None)
    for mode in MODES.values():
        assert texts(mode)[1] == expected
    from_files = SHARDED[1] | {"init": folder / "start"}
    ours, made = texts(from_files, meta_llama(), **SAVING)
    assert made == expected
    assert fc.plan_of(ours.model).shard == "parameters"  # It was never whole, and stays in shards.
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-4)
    ours.save_model(folder / "export")
    dist.barrier()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "export")
    assert_same(weights(loaded), weights(stock.model), "from files")
    resumed = trained(
        folder / "again", from_files, meta_llama(), resume=folder / "run/checkpoint-4"
    )
    assert_same(fc.state_dict(resumed.model)["model"], weights(stock.model), "resumed on meta")
    assert resumed.accelerator._options == from_files  # For the next model of a `model_init`.
    resumed = trained(folder / "again", from_files, resume=folder / "run/checkpoint-8")
    assert_same(weights(resumed.model), weights(stock.model), "resumed in spite of init")

    # A second call of train() goes on with the same optimizer.
    stock.train()
    for mode in (*SHARDED, SHARDED[1] | {"keep_sharded": True}):
        ours = make(folder / "twice", mode)
        ours.evaluate(), ours.train(), ours.train()
        assert_same(final_weights(ours, mode), weights(stock.model), f"twice, {mode}", 1e-4)

    def translated(mode):
        torch.manual_seed(0)
        config = transformers.T5Config(
            vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, dropout_rate=0,
            decoder_start_token_id=0,
        )  # fmt: skip
        made = []
        trainer = make(
            folder / "t5", mode, transformers.T5ForConditionalGeneration(config),
            kind="Seq2SeqTrainer", predict_with_generate=True, eval_strategy="steps", eval_steps=5,
            generation_max_length=5 + 4 * rank,
        )  # fmt: skip
        trainer.compute_metrics = lambda each: made.append(each.predictions.tolist()) or {}
        trainer.train()
        return made

    assert translated(SHARDED[1]) == translated(None) != []


def test_a_model_from_files_and_generation_of_unequal_lengths(tmp_path):
    run(2, _large_models_and_generation, tmp_path, deadline=240)


def _adapters_and_conflicts(rank, world, folder):
    import peft

    as_launched(rank, world)

    def adapted():
        return peft.get_peft_model(llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))

    stock = trained(folder / "stock", None, adapted())
    for name, mode in MODES.items():
        trained(folder / name, mode, adapted(), **SAVING)
        loaded = peft.PeftModel.from_pretrained(llama(), folder / name / "checkpoint-10")
        assert_same(weights(loaded), weights(stock.model), name)
        resumed = trained(folder / "again", mode, adapted(), resume=folder / name / "checkpoint-4")
        assert_same(weights(resumed.model), weights(stock.model), name)

    for config in (
        peft.LoraConfig(r=2, task_type="CAUSAL_LM", modules_to_save=["norm"]),
        peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
    ):
        model = peft.get_peft_model(llama(), config)
        trained(folder / "more", SHARDED[1], model, max_steps=1, warmup_steps=0, **SAVING)
        loaded = peft.PeftModel.from_pretrained(llama(), folder / "more/checkpoint-1")
        assert_same(weights(loaded), weights(model), config.peft_type)
    fc.save_safetensors(fc.parallelize(model, None)[0], folder / "all")
    assert not (folder / "all/config.json").exists()  # Its base would load none of the tensors.

    with pytest.raises(fc.InputError, match="no 'overlap_foward'; did you mean 'overlap_forward'"):
        make(folder, {"overlap_foward": True})
    with pytest.raises(fc.InputError, match="shard: expected"):
        make(folder, {"shard": "all"}).train()
    with pytest.raises(fc.InputError, match="eval_on_start"):
        make(folder, SHARDED[1], meta_llama()).evaluate()
    from fusedcomm.integrations.transformers import Trainer

    for name in ("fsdp", "deepspeed"):
        arguments = make(folder, None).args
        setattr(arguments, name, "on")
        with pytest.raises(fc.InputError, match=f"{name} cannot be used with fusedcomm"):
            Trainer(llama(), arguments)
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    with pytest.raises(fc.InputError, match="ACCELERATE_USE_DEEPSPEED cannot"):
        Trainer(llama(), stock.args)
    del os.environ["ACCELERATE_USE_DEEPSPEED"]

    def fail(step, _):
        if step == 7 and rank == 1:
            raise ValueError("a bad batch")

    with pytest.raises(ValueError if rank else RuntimeError, match="a bad batch") as caught:
        make(folder, SHARDED[1], callbacks=[after_steps(fail)], logging_steps=99).train()
    if rank:
        exit_over(caught.value)


def test_adapters_conflicts_and_a_rank_that_raises(tmp_path):
    run(2, _adapters_and_conflicts, tmp_path, lost=[1], deadline=240)
