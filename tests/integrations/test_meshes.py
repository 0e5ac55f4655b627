"""Models that transformers has distributed or quantized, and Accelerate's parallelism config."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import fusedcomm as fc
from fusedcomm.training.api import training_state
from tests.integrations.common import MODES, as_launched, assert_same, llama, sentences
from tests.support import ranks
from tests.training.facades import meshes
from tests.training.harness import quick_plans

transformers = pytest.importorskip("transformers", minversion="5.27")
STEPS = 6


def qwen(kind="Qwen3"):
    """Its norms of queries and keys are plain, and have a hook that sums their gradients."""
    torch.manual_seed(0)
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=51, hidden_size=16, intermediate_size=24, num_hidden_layers=2, head_dim=8,
        num_attention_heads=2, num_key_value_heads=2, use_cache=False,
        **(experts if "Moe" in kind else {}),
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config)


def load(folder, **sizes):
    from transformers.distributed import DistributedConfig

    how = {"distributed_config": DistributedConfig(**sizes)} if sizes else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **how).train()


def train(model, optimizer, batches):
    for step in range(STEPS):
        for number in batches:
            ids = torch.randint(
                50, (4, 8), generator=torch.Generator().manual_seed(9 * step + number)
            )
            (model(ids, labels=ids).loss / len(batches)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.3, momentum=0.9)


def _in_a_loop(rank, world, folder, sizes):
    as_launched(rank, world)
    parts = sizes.get("tp_size", 1)
    train(reference := load(folder), sgd(reference), range(world // parts))
    for name, options in list(MODES.items())[1:]:
        model = load(folder, **sizes)
        with quick_plans():
            fc.parallelize(model, optimizer := sgd(model), **options)
            train(model, optimizer, [rank // parts])
        assert_same(fc.state_dict(model)["model"], reference.state_dict(), name)
    fc.save_safetensors(model, folder / "export")
    assert_same(load(folder / "export").state_dict(), reference.state_dict(), "exported")


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (llama, {"tp_size": 2, "fsdp_size": 2}),
        (qwen, {"tp_size": 2, "dp_replicate_size": 2}),
        (lambda: qwen("Qwen3Moe"), {"fsdp_size": 4, "ep_size": 2}),
        (lambda: qwen("Qwen3Moe"), {"tp_size": 2, "fsdp_size": 2, "ep_size": 4}),
    ],
    ids=["llama", "qwen", "experts", "experts and tensors"],
)
def test_a_distributed_model_brings_its_mesh(make, sizes, tmp_path):
    make().save_pretrained(tmp_path)
    ranks.run(4, _in_a_loop, tmp_path, sizes)


def _trainer(kind, model, folder, size, **options):
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=size, max_steps=STEPS, save_steps=3, learning_rate=0.01,
        use_cpu=True, report_to=[], disable_tqdm=True, gradient_accumulation_steps=2,
        adam_epsilon=1e-4,
    )  # fmt: skip
    return kind(model, arguments, train_dataset=sentences(), eval_dataset=sentences(8), **options)


def _stock(rank, world, folder):
    trainer = _trainer(transformers.Trainer, load(folder), folder / "stock", 4)
    trainer.train()
    return trainer.model.state_dict()


def _in_the_trainer(rank, world, folder, expected):
    from fusedcomm.integrations.transformers import Trainer

    as_launched(rank, world)
    for name, options in {
        "sharded": {},
        "overlap": {"shard": "none", "overlap_forward": True},
    }.items():
        for resumed in None, folder / name / "checkpoint-3":
            model = load(folder, tp_size=2, fsdp_size=2)
            trainer = _trainer(Trainer, model, folder / name, 2, fusedcomm=options)
            with quick_plans():
                trainer.train(resumed and str(resumed))
            fc.barrier()
            assert_same(load(folder / name / f"checkpoint-{STEPS}").state_dict(), expected, name)
        trainer.save_model(folder / "last")
        assert trainer.evaluate()["eval_loss"] > 0
        assert_same(load(folder / "last").state_dict(), expected, "after training")


def test_the_trainer_trains_saves_and_resumes_a_distributed_model(tmp_path):
    llama().save_pretrained(tmp_path)
    (expected,) = ranks.run(1, _stock, tmp_path)
    ranks.run(4, _in_the_trainer, tmp_path, expected)


def _accelerated(rank, world, folder, sizes):
    from accelerate import ParallelismConfig

    from fusedcomm.integrations.accelerate import Accelerator

    as_launched(rank, world)
    accelerator = Accelerator(cpu=True, parallelism_config=ParallelismConfig(**sizes))
    parts, model = sizes.get("tp_size", 1), meshes.build()
    expected = meshes.alone(meshes.clipping, model, world // parts)
    if parts > 1:
        model.distribute(accelerator.torch_device_mesh["tp"])
    with quick_plans():
        model, optimizer = accelerator.prepare(model, meshes.adamw(model.parameters()))
        for step in range(meshes.STEPS):
            optimizer.zero_grad()
            accelerator.backward(model(meshes.batch(step, rank // parts)))
            torch.testing.assert_close(
                accelerator.clip_grad_norm_(model.parameters(), 0.05), expected["seen"][step]
            )
            optimizer.step()
            if step == 5:
                accelerator.save_state(folder)
                fc.barrier()
                accelerator.load_state(folder)
    assert training_state(model).has_shards == ("dp_shard_size" in sizes)
    assert_same(accelerator.get_state_dict(model), expected["weights"], sizes)


@pytest.mark.parametrize(
    "sizes",
    [
        {"dp_replicate_size": 2, "tp_size": 2},
        {"dp_shard_size": 2, "tp_size": 2},
        {"dp_replicate_size": 2, "dp_shard_size": 2},
        {"tp_size": 2},
    ],
    ids=str,
)
def test_accelerate_passes_on_its_parallelism_config(sizes, tmp_path):
    ranks.run(math.prod(sizes.values()), _accelerated, tmp_path, sizes)


def _without_a_config(rank, world):
    from fusedcomm.integrations.accelerate import Accelerator

    as_launched(rank, world)
    accelerator = Accelerator(cpu=True)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    model = meshes.build().distribute(mesh["tp"])
    with pytest.raises(fc.InputError, match=r"needs the same batches.*tp_size=2"):
        accelerator.prepare(model, _loader(2), fusedcomm={"mesh": mesh["dp"]})


def test_a_dataloader_that_would_part_the_ranks_of_one_model_is_refused():
    ranks.run(2, _without_a_config)


def _loader(size):
    return torch.utils.data.DataLoader(torch.stack([row["input_ids"] for row in sentences()]), size)


def _alone(folder, batches):
    optimizer = sgd(model := load(folder))
    for _, ids in zip(range(STEPS), batches):
        model(ids, labels=ids).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return model


def _in_lightning(rank, world, folder):
    import lightning.pytorch as pl

    from fusedcomm.integrations.lightning import FusedCommStrategy

    class Fitter(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen = load(folder, tp_size=2, fsdp_size=2), []

        def training_step(self, ids, _):
            self.seen.append(ids)
            return self.net(ids, labels=ids).loss

        def configure_optimizers(self):
            return sgd(self.net)

    def fit(steps, resumed=None, **options):
        trainer = pl.Trainer(
            accelerator="cpu", devices=world, strategy=FusedCommStrategy(**options), barebones=True,
            max_steps=steps, gradient_clip_val=0.5,
        )  # fmt: skip
        with quick_plans():
            trainer.fit(module := Fitter(), _loader(2), ckpt_path=resumed)
        trainer.save_checkpoint(folder / str(steps))
        return torch.load(folder / str(steps)), module.seen

    as_launched(rank, world)
    _, seen = fit(3, shard="parameters")
    saved, later = fit(STEPS, folder / "3", overlap_forward=True)
    batches = [None] * world
    torch.distributed.all_gather_object(batches, seen + later)
    torch.testing.assert_close(batches[::2], batches[1::2])
    model = _alone(folder, map(torch.cat, zip(*batches[::2])))
    assert_same(saved["state_dict"], model.state_dict(prefix="net."), "Lightning")


def _in_fabric(rank, world, folder):
    import lightning

    from fusedcomm.integrations.fabric import FusedCommStrategy

    def launched(**options):
        strategy = FusedCommStrategy(**options)
        fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=world)
        fabric.launch()
        return fabric, load(folder, tp_size=2, fsdp_size=2)

    as_launched(rank, world)
    fabric, model = launched()
    fabric.setup_dataloaders(_loader(2))
    with pytest.raises(fc.InputError, match="call setup_dataloaders after setup"):
        fabric.setup(model, sgd(model))
    fabric, model = launched(shard="parameters")
    with quick_plans():
        model, optimizer = fabric.setup(model, sgd(model))
        for step, ids in zip(range(STEPS), fabric.setup_dataloaders(_loader(2))):
            fabric.backward(model(ids, labels=ids).loss)
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.zero_grad()
            if step in (3, STEPS - 1):
                fabric.save(folder / "saved", state := {"model": model, "optimizer": optimizer})
                fabric.load(folder / "saved", state)
    expected = _alone(folder, _loader(4))  # The samplers deal out the rows in turns.
    assert_same(torch.load(folder / "saved")["model"], expected.state_dict(), "Fabric")


@pytest.mark.parametrize("program", [_in_lightning, _in_fabric])
def test_lightning_gives_the_ranks_that_share_a_model_the_same_batches(program, tmp_path):
    pytest.importorskip("lightning")
    llama().save_pretrained(tmp_path)
    ranks.run(4, program, tmp_path)


def _qlora(rank, world, folder):
    import peft

    def adapted():
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
        base = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
        torch.manual_seed(0)
        base = peft.prepare_model_for_kbit_training(
            base, gradient_checkpointing_kwargs={"use_reentrant": False}
        )
        return peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).train()

    as_launched(rank, world)
    reference, model = adapted(), adapted()
    train(nn.parallel.DistributedDataParallel(reference), sgd(reference), [rank])
    with quick_plans():
        fc.parallelize(model, optimizer := sgd(model), shard="parameters")
        train(model, optimizer, [rank])
    assert all(param.is_freed for param in training_state(model).params)
    assert_same(fc.state_dict(model)["model"], reference.state_dict(), "QLoRA")
    merged = [each.merge_and_unload().state_dict() for each in (model, reference)]
    assert merged[0].keys() == merged[1].keys()


def test_qlora_with_peft(tmp_path):
    pytest.importorskip("bitsandbytes")
    llama().save_pretrained(tmp_path)
    ranks.run(2, _qlora, tmp_path)
