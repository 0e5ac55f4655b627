"""Each result is compared with that of DDPStrategy, on the same ranks."""

import functools
import logging
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import fusedcomm as fc
from tests.integrations.common import (
    MODES,
    SHARDED,
    as_launched,
    assert_plain,
    assert_same,
    is_overlapping,
    no_notices,
    weights,
)
from tests.support.ranks import run


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 9, bias=False), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 5))


def data(count=48):
    return DataLoader(torch.randn(count, 5, generator=torch.Generator().manual_seed(1)), 4)


@functools.cache
def modules():
    """Importing Lightning takes seconds, so only the ranks do."""
    import lightning.pytorch as pl

    class Fitter(pl.LightningModule):
        def __init__(self, seed=0, checkpointed=False):
            super().__init__()
            self.net, self.checkpointed, self.losses = net(seed), checkpointed, []
            self.teacher = nn.Linear(5, 5).requires_grad_(False)

        def forward(self, x):
            return self.net(x)

        def training_step(self, x, _):
            if self.checkpointed:
                made = torch.utils.checkpoint.checkpoint(self.net, x, use_reentrant=False)
            else:
                made = self(x)
            self.log("loss", loss := (made - self.teacher(x)).square().mean())
            return loss

        def validation_step(self, x, _):
            for _ in range(1 + 2 * self.global_rank):  # As texts of unequal length do.
                x = self(x)
            self.losses.append(x.square().mean().item())

        def on_validation_epoch_end(self):
            if self.trainer.sanity_checking and not self.global_step:  # As pruning would.
                self.teacher.weight.data.mul_(0.5)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.net.parameters(), lr=1e-2, eps=1e-4)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    class Gan(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.maker, self.judge, self.automatic_optimization = net(0), net(1), False

        def training_step(self, x, _):
            for optimizer, sign in zip(self.optimizers(), (1, -1)):
                self.toggle_optimizer(optimizer)
                self.manual_backward(sign * self.judge(self.maker(x))[0].tanh().mean())
                self.clip_gradients(optimizer, 0.1, "norm")
                optimizer.step(), optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            parts = self.maker, self.judge
            return [torch.optim.Adam(each.parameters(), lr=1e-2, eps=1e-3) for each in parts]

    return SimpleNamespace(pl=pl, Fitter=Fitter, Gan=Gan)


def make(mode, callbacks=(), **settings):
    """A mode of None gives DDPStrategy."""
    from fusedcomm.integrations.lightning import FusedCommStrategy

    pl = modules().pl
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    kind = pl.strategies.DDPStrategy if mode is None else FusedCommStrategy
    usual = {
        "accelerator": "cpu", "devices": dist.get_world_size(), "max_epochs": 4, "logger": False,
        "enable_progress_bar": False, "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(c, pl.callbacks.Checkpoint) for c in callbacks),
    }  # fmt: skip
    strategy = kind(find_unused_parameters=True, **mode or {})
    return pl.Trainer(strategy=strategy, callbacks=list(callbacks), **usual | settings)


def of_rank_0(model):
    """Between steps, DDP's ranks have their own running statistics."""
    state = [weights(model)]
    dist.broadcast_object_list(state)
    return state[0]


def _settings(rank, world):
    as_launched(rank, world)
    pl, Fitter = modules().pl, modules().Fitter

    def scaled():
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
        return {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}

    def compiled():
        torch.compiler.reset()
        return torch.compile(Fitter(), backend="aot_eager")

    groups = [
        (Fitter, lambda: {"gradient_clip_val": 0.1}, 2e-5),
        (Fitter, lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}, 2e-5),
        (lambda: Fitter(checkpointed=True), lambda: {"accumulate_grad_batches": 2}, 2e-5),
        (Fitter, lambda: {"precision": "bf16-mixed"}, 5e-3),
        (Fitter, scaled, 5e-3),
        (compiled, dict, 2e-5),
        (modules().Gan, dict, 1e-4),
    ]
    for number, (build, settings, tolerance) in enumerate(groups):
        results = []
        for mode in (None, *MODES.values()):
            seen, model = [], build()

            def note(_, module, *rest, seen=seen, mode=mode):
                seen.append(mode is not None and is_overlapping(module))

            trainer = make(
                mode, [pl.callbacks.LambdaCallback(on_train_batch_end=note)], **settings()
            )
            with no_notices():
                trainer.fit(model, data())
            results.append(of_rank_0(trainer.lightning_module))
            assert_plain(trainer.lightning_module)
            assert_same(results[-1], results[0], f"group {number}, {mode}", tolerance)
            assert seen[-1] or "overlap_forward" not in (mode or {}), (number, mode)


def test_the_weights_are_those_of_ddp_and_the_overlap_is_kept():
    run(2, _settings, deadline=300)


def _save_and_resume(rank, world, folder):
    from safetensors.torch import save_file

    as_launched(rank, world)
    pl, Fitter = modules().pl, modules().Fitter

    def fit(mode, model, name="", checkpoint=None):
        saver = pl.callbacks.ModelCheckpoint(folder / name, "{epoch}", save_top_k=-1)
        trainer = make(mode, [saver] if name else [])
        with no_notices():
            trainer.fit(model, data(), data(8), ckpt_path=checkpoint)
        return trainer

    def predicted(trainer, model, **keywords):
        return torch.cat(trainer.predict(model, data(9), **keywords))  # Ranks get 2 and 1 batches.

    trainer = fit(None, stock := Fitter(), "stock")
    expected, losses, predictions = of_rank_0(stock), stock.losses, predicted(trainer, stock)
    for name, mode in MODES.items():
        trainer = fit(mode, model := Fitter(), name)
        assert model.losses == pytest.approx(losses, rel=1e-3)
        torch.testing.assert_close(predicted(trainer, model), predictions, atol=1e-4, rtol=0)
        loaded = Fitter.load_from_checkpoint(folder / name / "epoch=3.ckpt", seed=5)
        assert_same(weights(loaded), expected, name)
        for resumer in (None, mode):
            fit(resumer, model := Fitter(seed=5), checkpoint=folder / name / "epoch=1.ckpt")
            assert_same(of_rank_0(model), expected, f"{name} by {resumer}")

    if rank == 0:
        (start := Fitter()).teacher.weight.mul_(0.5)  # These runs have no validation to do it.
        save_file(start.state_dict(), folder / "model.safetensors")
    dist.barrier()
    for checkpoint in (None, folder / "stock/epoch=1.ckpt"):
        with torch.device("meta"):
            model = Fitter()
        mode = SHARDED[1] | {"init": folder}
        (trainer := make(mode)).fit(model, data(), ckpt_path=checkpoint)
        assert_same(fc.state_dict(model)["model"], expected, f"on meta, from {checkpoint}")
        assert len(trainer.predict(model, data(8), ckpt_path=folder / "stock/epoch=3.ckpt")) == 1
        trainer.save_checkpoint(folder / "last.ckpt")
        assert_same(weights(Fitter.load_from_checkpoint(folder / "last.ckpt")), expected, "last")

    # The files replace neither what an earlier fit has learned nor a checkpoint.
    trainer.fit(model, data())  # It has no epochs left.
    assert_same(weights(model), expected, "a second fit")
    fit(mode, model := Fitter(seed=5), checkpoint=folder / "stock/epoch=3.ckpt")
    assert_same(weights(model), expected, "resumed in spite of init")


def _resume_elsewhere_and_fail(rank, world, folder):
    as_launched(rank, world)
    results = []
    for name, mode in [("stock", None), *MODES.items()]:
        model = modules().Fitter(seed=5)
        make(mode).fit(model, data(), ckpt_path=folder / name / "epoch=1.ckpt")
        results.append(of_rank_0(model))
        assert_same(results[-1], results[0], name)

    for mode, message in [
        ({"ddp_comm_hook": print}, "ddp_comm_hook cannot"),
        ({"model_averaging_period": 4}, "model_averaging_period cannot"),
        ({"shards": "optimizer"}, "no 'shards'; did you mean 'shard'"),
    ]:
        with pytest.raises(fc.InputError, match=message):
            make(mode)
    callbacks, filtered = modules().pl.callbacks, modules().Fitter()
    filtered.backbone, filtered.state_dict = nn.Linear(1, 1), lambda: {}
    for mode, given, message in [
        (SHARDED[0], [callbacks.BackboneFinetuning()], "BackboneFinetuning looks for"),
        (SHARDED[1], [], r"state_dict must take \*\*kwargs"),
    ]:
        with pytest.raises(fc.InputError, match=message):
            make(mode, given).fit(filtered, data())
    with torch.device("meta"):
        blank = modules().Fitter()
    with pytest.raises(
        fc.InputError, match="Averaging would copy the model while it is on the meta"
    ):
        make(SHARDED[1], [callbacks.StochasticWeightAveraging(0.1)]).fit(blank, data())
    registry = modules().pl.strategies.StrategyRegistry
    assert type(registry.get("ddp")) is modules().pl.strategies.DDPStrategy

    def fail(trainer, *_):
        if trainer.global_step == 7 and rank == 1:
            raise ValueError("a bad batch")

    trainer = make(SHARDED[1], [modules().pl.callbacks.LambdaCallback(on_train_batch_start=fail)])
    with pytest.raises(ValueError if rank == 1 else fc.FusedCommError, match="a bad batch"):
        trainer.fit(modules().Fitter(), data(120))


def _hooks_and_callbacks(rank, world):
    as_launched(rank, world)
    callbacks = modules().pl.callbacks

    class Restarting(modules().Fitter):
        on_validation_epoch_end = modules().pl.LightningModule.on_validation_epoch_end

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.trainer.strategy.setup_optimizers(self.trainer)

        def validation_step(self, x, _):
            self.losses.append(self.net(x).square().mean().item())

    def fit(mode, model, *given):
        seen = []
        model.register_forward_pre_hook(lambda _, args: seen.append([args[0].shape, *args[1:]]))
        make(mode, given, max_epochs=3).fit(model, data(), data(8))
        kept = "keep_sharded" in (mode or ())
        return (fc.state_dict(model)["model"] if kept else of_rank_0(model)), model.losses, seen

    runs = [
        (Restarting, lambda: ()),
        (Restarting, lambda: [callbacks.StochasticWeightAveraging(0.1, 2)]),
    ]
    if hasattr(callbacks, "WeightAveraging"):
        runs.append((modules().Fitter, lambda: [callbacks.WeightAveraging()]))
    for number, (kind, given) in enumerate(runs):
        expected = fit(None, kind(), *given())
        kept = [SHARDED[1] | {"keep_sharded": True}] * (kind is Restarting)
        for mode in [SHARDED[number > 0], *kept]:
            state, losses, seen = fit(mode, kind(), *given())
            parameters = {name: state[name] for name, _ in kind().named_parameters()}
            assert_same(
                parameters, {name: expected[0][name] for name in parameters}, (number, mode)
            )
            assert losses == pytest.approx(expected[1], rel=1e-3), (
                number,
                mode,
                losses,
                expected[1],
            )
            assert seen == expected[2], (number, mode, seen, expected[2])


def test_hooks_averaged_weights_and_optimizers_that_are_set_up_again():
    run(2, _hooks_and_callbacks)


def test_checkpoints_validation_prediction_and_conflicts(tmp_path):
    run(2, _save_and_resume, tmp_path, deadline=240)
    run(3, _resume_elsewhere_and_fail, tmp_path)
