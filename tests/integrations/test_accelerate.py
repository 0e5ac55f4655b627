"""Each result is compared with that of the stock Accelerator, on the same ranks."""

import itertools
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fusedcomm as fc
from fusedcomm.training.api import training_state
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
from tests.support.ranks import environment, run


def make(mode, cpu=True, **settings):
    """A mode of None gives the stock Accelerator."""
    import accelerate

    from fusedcomm.integrations.accelerate import Accelerator

    accelerate.state.AcceleratorState._reset_state()
    accelerate.state.GradientState._reset_state()
    if mode is None:
        return accelerate.Accelerator(cpu=cpu, **settings)
    return Accelerator(cpu=cpu, fusedcomm=mode, **settings)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=3e-3, eps=1e-4)


def mlp(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))


def batch(step):
    generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
    return torch.randn(4, 5, generator=generator)


def whole(accelerator, model):
    state = accelerator.get_state_dict(model)
    return {name.replace("_orig_mod.", ""): value.clone() for name, value in state.items()}


class Job:
    def __init__(self, mode, seed=0, apart=False, scaled=False, **settings):
        self.accelerator = accelerator = make(mode, **settings)
        if scaled:  # Accelerate makes a scaler only on a GPU.
            accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=4)
            accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
        model = llama(seed)
        model = accelerator.prepare(model) if apart else model
        optimizer = adam(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
        self.model = model if apart else None
        *models, self.optimizer, self.schedule = accelerator.prepare(
            *([] if apart else [model]), optimizer, schedule
        )
        self.model = model if apart else models[0]

    def train(self, steps):
        accelerator, rows = self.accelerator, sentences()
        self.overlapped = []
        for step in steps:
            tokens = rows[(step * 3 + accelerator.process_index) % len(rows)]["input_ids"][None]
            tokens = tokens.to(accelerator.device)
            with accelerator.accumulate(self.model):
                accelerator.backward(self.model(tokens, labels=tokens).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(self.model.parameters(), 0.5)
                self.optimizer.step(), self.schedule.step(), self.optimizer.zero_grad()
            # A step that the scaler skips leaves no weights to gather.
            if "fusedcomm" in type(accelerator).__module__ and not self.optimizer.step_was_skipped:
                self.overlapped.append(is_overlapping(self.model))
        return self

    def whole(self):
        return whole(self.accelerator, self.model)


def _settings(rank, world):
    as_launched(rank, world)
    groups = [
        ({}, 2e-5),
        ({"apart": True, "gradient_accumulation_steps": 2}, 2e-5),
        ({"mixed_precision": "bf16"}, 4e-3),
        ({"scaled": True}, 2e-3),
    ]
    for settings, tolerance in groups:
        stock = Job(None, **settings).train(range(20))
        expected = stock.whole()
        for name, mode in MODES.items():
            with no_notices():
                job = Job(mode, **settings).train(range(20))
            if "scaled" in settings:
                assert job.accelerator.scaler.get_scale() == stock.accelerator.scaler.get_scale()
            assert job.overlapped[-1] or "overlap_forward" not in mode, (name, settings)
            assert_same(job.whole(), expected, f"{name}, {settings}", tolerance)
            fc.release(job.model)
            assert_plain(job.model)


def test_the_weights_are_those_of_ddp_and_the_overlap_is_kept():
    run(2, _settings, deadline=240)


def _compiled(rank, world):
    from accelerate.utils import TorchDynamoPlugin

    as_launched(rank, world)

    def result(mode, **settings):
        accelerator, model = make(mode, **settings), mlp(0)
        model = nn.Sequential(nn.Sequential(mlp(0), mlp(1)), nn.Linear(5, 2))
        model, optimizer = accelerator.prepare(model, adam(model.parameters()))
        for step in range(8):
            accelerator.backward(model(batch(step)).square().mean())
            optimizer.step(), optimizer.zero_grad()
        assert "overlap_forward" not in (mode or {}) or is_overlapping(model)
        return whole(accelerator, model)

    expected = result(None)
    for regional, mode in itertools.product((False, True), MODES.values()):
        torch.compiler.reset()
        plugin = TorchDynamoPlugin(backend="aot_eager", use_regional_compilation=regional)
        with no_notices():
            assert_same(result(mode, dynamo_plugin=plugin), expected, f"{mode}, {regional}")


def test_with_the_compile_options():
    run(2, _compiled, deadline=240)


def _save_and_resume(rank, world, folder):
    from safetensors.torch import load_model

    as_launched(rank, world)
    expected = Job(None).train(range(12)).whole()
    for number, (name, mode) in enumerate(MODES.items()):
        with no_notices():
            job = Job(mode).train(range(8))
            job.accelerator.save_state(folder / name, safe_serialization=name != "optimizer")
            dist.barrier()
            assert_same(job.train(range(8, 12)).whole(), expected, name)
            job.accelerator.save_model(job.model, folder / f"export{number}")
            job.accelerator.load_state(folder / name)  # Back in time, in a job under way.
            assert_same(job.train(range(8, 12)).whole(), expected, f"{name} again")
            for resumer in (None, *SHARDED):
                job = Job(resumer, seed=5)
                job.accelerator.load_state(folder / name)
                assert_same(job.train(range(8, 12)).whole(), expected, f"{name} by {resumer}")
        load_model(plain := llama(seed=5), folder / f"export{number}/model.safetensors")
        assert_same(weights(plain), expected, name)


def _resume_elsewhere(rank, world, folder):
    as_launched(rank, world)
    results = []
    for name, mode in [("none", None), *MODES.items()]:
        job = Job(mode, seed=5)
        job.accelerator.load_state(folder / name)
        results.append(job.train(range(8, 12)).whole())
        assert_same(results[-1], results[0], name)
    job.model.register_buffer("added", torch.ones(1))
    with pytest.raises(fc.InputError, match=r"Missing: \['added'\]"):
        job.accelerator.load_state(folder / name)
    job.accelerator.load_state(folder / name, strict=False)


def test_save_state_and_load_state(tmp_path):
    run(2, _save_and_resume, tmp_path, deadline=240)
    run(3, _resume_elsewhere, tmp_path)


def gan_with_a_teacher(accelerator):
    models, teacher = (mlp(dist.get_rank()), mlp(7)), mlp(8).requires_grad_(False)
    optimizers = [adam(each.parameters()) for each in models]
    maker, judge, making, judging = accelerator.prepare(*models, *optimizers)
    if "fusedcomm" in type(accelerator).__module__:  # On a CPU, the stock one hands it to DDP.
        teacher = accelerator.prepare(teacher)
    for step in range(8):
        made = maker(batch(step))
        accelerator.backward(judge(made.detach()).square().mean())
        judging.step(), judging.zero_grad()
        accelerator.backward((judge(made) - teacher(made)).square().mean())
        making.step(), making.zero_grad(), judging.zero_grad()
    return maker, judge


def one_optimizer_for_two(accelerator):
    models = mlp(1), mlp(2)
    optimizer = adam(itertools.chain(*(each.parameters() for each in models)))
    first, second, optimizer = accelerator.prepare(*models, optimizer)
    for step in range(8):
        with accelerator.no_sync(first), accelerator.no_sync(second):
            accelerator.backward(second(first(batch(step + 50))).square().mean())
        accelerator.backward(second(first(batch(step))).square().mean())
        optimizer.step(), optimizer.zero_grad()
    return first, second


def two_optimizers_one_by_one(accelerator):
    model = mlp(1)
    optimizers = adam(model[0].parameters()), adam(model[2].parameters())
    model = accelerator.prepare_model(model)
    optimizers = [accelerator.prepare_optimizer(each) for each in optimizers]
    for step in range(8):
        with accelerator.no_sync(model):
            loss = model(batch(step)).square().mean()
        with accelerator.trigger_sync_in_backward(model):
            accelerator.backward(loss)
        for each in optimizers:
            each.step(), each.zero_grad()
    return [model]


def step_together(accelerator, models, optimizers):
    for step in range(6):
        accelerator.backward(nn.Sequential(*models)(batch(step)).square().mean())
        for each in optimizers:
            each.step(), each.zero_grad()
    return models


def one_backbone_for_two(accelerator):
    first, second = mlp(1), mlp(2)
    second[0] = first[0].requires_grad_(False)
    optimizers = [adam(each[2].parameters()) for each in (first, second)]
    first, second, *optimizers = accelerator.prepare(first, second, *optimizers)
    return step_together(accelerator, [first, second], optimizers)


def a_head_on_a_prepared_model(accelerator):
    model = nn.Sequential(mlp(1), mlp(2))
    if "fusedcomm" in type(accelerator).__module__:
        accelerator.prepare(model[0])
    model, optimizer = accelerator.prepare(model, adam(model.parameters()))
    return step_together(accelerator, [model], [optimizer])


def the_optimizer_first(accelerator):
    models = nn.ModuleList([mlp(1), mlp(2)])
    optimizer = accelerator.prepare(adam(models.parameters()))
    return step_together(accelerator, list(map(accelerator.prepare, models)), [optimizer])


def _several_models(rank, world):
    import accelerate

    from fusedcomm.integrations.accelerate import Accelerator

    as_launched(rank, world)
    for loop in (
        gan_with_a_teacher, one_optimizer_for_two, two_optimizers_one_by_one, one_backbone_for_two,
        a_head_on_a_prepared_model, the_optimizer_first,
    ):  # fmt: skip
        results = []
        for mode in (None, *MODES.values()):
            accelerator = make(mode)
            results.append([whole(accelerator, each) for each in loop(accelerator)])
            for ours, theirs in zip(results[-1], results[0]):
                assert_same(ours, theirs, f"{loop.__name__}, {mode}")

    accelerator, model = make(SHARDED[0]), mlp(0)
    model, optimizer = accelerator.prepare(model, adam(model.parameters()))
    with accelerator.join_uneven_inputs([model], even_batches=False):
        for step in range(2 + 3 * rank):
            accelerator.backward(model(batch(step)).square().mean())
            optimizer.step(), optimizer.zero_grad()
    everyone = accelerator.gather(model[0].weight.detach()[None])
    assert torch.equal(everyone[0], everyone[1])

    accelerator = make(SHARDED[0])
    with pytest.raises(fc.InputError, match=r"optimizer in accelerator\.prepare"):
        accelerator.backward(accelerator.prepare(mlp(0))(batch(0)).sum())
    with pytest.raises(fc.InputError, match="a frozen model"):
        accelerator.prepare(mlp(0).requires_grad_(False).to("meta"))
    patient = accelerate.InitProcessGroupKwargs(timeout=timedelta(hours=2))
    model = make({}, kwargs_handlers=[patient]).prepare(mlp(0))
    assert training_state(model).session.timeout == 7200
    hook = accelerate.DistributedDataParallelKwargs(
        comm_hook=accelerate.DDPCommunicationHookType.BF16
    )
    for keywords, message in [
        ({"kwargs_handlers": [hook]}, "comm_hook cannot"),
        ({"fsdp_plugin": object()}, "fsdp_plugin cannot"),
        ({"deepspeed_plugin": object()}, "deepspeed_plugin cannot"),
        ({"fusedcomm": {"shards": "optimizer"}}, "no 'shards'; did you mean 'shard'"),
        ({"fusedcomm": "optimizer"}, "expected a dict"),
    ]:
        with pytest.raises(fc.InputError, match=message):
            Accelerator(cpu=True, **keywords)


def test_several_models_uneven_inputs_and_conflicts():
    run(2, _several_models, deadline=240)


def test_the_core_imports_no_framework():
    program = (
        "import sys, fusedcomm as fc, fusedcomm.integrations;"
        "[getattr(fc, name) for name in fc.__all__];"
        "assert not {'accelerate', 'transformers', 'lightning'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], env=environment(), check=True, timeout=120)
