"""The trainers of TRL and sentence-transformers, each beside its own DDP run."""

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from tests.integrations.common import MODES, as_launched, assert_same, llama, no_notices, weights
from tests.support.ranks import run

WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(47))]
KEPT = {"shard": "parameters", "keep_sharded": True}
SETTINGS = {
    "use_cpu": True, "ddp_backend": "gloo", "per_device_train_batch_size": 2, "max_steps": 8,
    "learning_rate": 3e-3, "adam_epsilon": 1e-4, "save_steps": 4, "report_to": [], "bf16": False,
    "disable_tqdm": True, "logging_steps": 4,
}  # fmt: skip


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>")
    (inner := tokenizers.Tokenizer(words)).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def texts(*columns):
    import datasets

    rows = torch.randint(3, 50, (len(columns), 48, 5), generator=torch.Generator().manual_seed(0))
    lines = [[" ".join(WORDS[at] for at in row) + " " for row in each] for each in rows]
    return datasets.Dataset.from_dict(dict(zip(columns, lines)))


def odd_words(completion_ids, **_):
    return [float(sum(each % 2 for each in row)) for row in completion_ids]


def of_trl(name, lora, start, folder):
    """Its class, and a function that makes the arguments for one."""
    import peft
    import trl

    moving = {} if lora else {"sync_ref_model": True, "ref_model_sync_steps": 3}
    own, columns, more = {
        "SFT": ({}, ["text"], {}),
        "DPO": (moving, ["prompt", "chosen", "rejected"], {}),
        "GRPO": (
            {"num_generations": 2, "max_completion_length": 5, "beta": 0.1},
            ["prompt"],
            {"reward_funcs": odd_words},
        ),
    }[name]
    return getattr(trl, f"{name}Trainer"), lambda: {
        "model": str(start),
        "args": getattr(trl, f"{name}Config")(str(folder), **SETTINGS | own),
        "train_dataset": texts(*columns),
        "processing_class": tokenizer(),
        "peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM") if lora else None,
        **more,
    }


def of_sentence_transformers(start, folder):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import evaluation, losses

    def arguments():
        model, pairs = st.SentenceTransformer(str(start), device="cpu"), texts("anchor", "positive")
        best = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
        best |= {"metric_for_best_model": "mean_accuracy", "ddp_find_unused_parameters": True}
        return {
            "model": model,
            "args": st.SentenceTransformerTrainingArguments(str(folder), **SETTINGS | best),
            "train_dataset": pairs,
            "eval_dataset": pairs.select(range(4)),
            "evaluator": evaluation.TranslationEvaluator(pairs["anchor"][:], pairs["positive"][:]),
            "loss": losses.MultipleNegativesRankingLoss(model),
        }

    return st.SentenceTransformerTrainer, arguments


def _beside_ddp(rank, world, folder, name, lora, modes):
    import transformers

    from fusedcomm.integrations.transformers import with_fusedcomm

    as_launched(rank, world)
    if rank == 0:
        config = transformers.BertConfig(
            vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2,
            intermediate_size=24,
        )  # fmt: skip
        source = transformers.BertModel(config) if name == "sentences" else llama()
        source.save_pretrained(folder / "start"), tokenizer().save_pretrained(folder / "start")
    dist.barrier()

    def trained(mode, output, resume=None):
        places = folder / "start", folder / output
        kind, arguments = (
            of_sentence_transformers(*places)
            if name == "sentences"
            else of_trl(name, lora, *places)
        )
        torch.manual_seed(0)
        if mode is None:
            trainer = kind(**arguments())
        else:
            trainer = with_fusedcomm(kind)(**arguments(), fusedcomm=mode)
        trainer.remove_callback(transformers.PrinterCallback)
        with no_notices():
            trainer.train(resume and str(folder / resume / "checkpoint-4"))
        dist.barrier()
        own = fc.state_dict(trainer.model)["model"] if mode == KEPT else weights(trainer.model)
        reference = getattr(trainer, "ref_model", None)
        return own | ({} if reference is None else dict(reference.named_parameters("reference")))

    # TRL saves no reference model, so a resumed run is compared with its own resumed one.
    straight, resumed = trained(None, "stock"), trained(None, "again", resume="stock")
    saved = sorted(each.name for each in (folder / "stock/checkpoint-4").rglob("*"))
    for label in modes:
        mode = MODES.get(label, KEPT)
        assert_same(trained(mode, label), straight, label, 1e-4)
        assert sorted(each.name for each in (folder / label / "checkpoint-4").rglob("*")) == saved
        assert_same(trained(mode, "again", resume=label), resumed, f"{label}, resumed", 1e-4)


TRAINERS = [(name, lora) for name in ("SFT", "DPO", "GRPO") for lora in (False, True)]
TRAINERS += [("sentences", False)]


@pytest.mark.full
@pytest.mark.parametrize(("name", "lora"), TRAINERS)
def test_in_every_mode(name, lora, tmp_path):
    run(2, _beside_ddp, tmp_path, name, lora, [*MODES, "kept"], deadline=300)


def _each_once(rank, world, folder):
    for name, lora, mode in [
        ("SFT", False, "overlap"), ("DPO", False, "kept"), ("GRPO", True, "parameters"),
        ("sentences", False, "kept"),
    ]:  # fmt: skip
        _beside_ddp(rank, world, folder / name, name, lora, [mode])


def test_each_in_one_mode(tmp_path):
    run(2, _each_once, tmp_path, deadline=300)
