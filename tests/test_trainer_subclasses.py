"""ProbeMixin on other libraries' Trainers. At its cap ACSS is the plain optimizer, so a run must
give the stock class's weights and logs."""

import pytest
import torch
import transformers
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

import acss
from acss.transformers import ProbeMixin

peft, trl = pytest.importorskip("peft"), pytest.importorskip("trl")
WORDS = ["<pad>", "<eos>", *"abcdefgh"]
TEXTS = [" ".join(WORDS[2 + (i * j) % 8] for j in range(1, 4 + i % 3)) for i in range(16)]
SIZES = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )


def settings(folder):
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    steps = {"max_steps": 4, "logging_steps": 2, "gradient_accumulation_steps": 2}
    sizes = {"per_device_train_batch_size": 2, "learning_rate": 1e-3, "adam_epsilon": 1e-4}
    return quiet | steps | sizes | {"output_dir": folder, "bf16": False}


def with_lora():
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, bos_token_id=1, **SIZES)
    lora = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM", fan_in_fan_out=True)
    return {
        "model": transformers.GPT2LMHeadModel(config),
        "peft_config": lora,
        "processing_class": tokenizer(),
    }


def sft(folder):
    data = Dataset.from_dict({"text": TEXTS})
    return trl.SFTTrainer, with_lora() | {
        "args": trl.SFTConfig(**settings(folder)),
        "train_dataset": data,
    }


def dpo(folder):
    answers = [f" {text}" for text in TEXTS]
    data = Dataset.from_dict({"prompt": TEXTS, "chosen": answers, "rejected": answers[::-1]})
    return trl.DPOTrainer, with_lora() | {
        "args": trl.DPOConfig(**settings(folder)),
        "train_dataset": data,
    }


def seq2seq(folder):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes, **SIZES)
    rows = [{"input_ids": ids, "labels": ids[::-1]} for ids in tokenizer()(TEXTS)["input_ids"]]
    return transformers.Seq2SeqTrainer, {
        "model": transformers.T5ForConditionalGeneration(config),
        "args": transformers.Seq2SeqTrainingArguments(**settings(folder)),
        "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer()),
        "train_dataset": rows,
    }


def sentences(folder):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import losses, modules

    embedding = modules.StaticEmbedding(tokenizer(), embedding_dim=8)
    model = library.SentenceTransformer(modules=[embedding], device="cpu")
    mapping = {"learning_rate_mapping": {"classifier": 1e-2}}
    return library.SentenceTransformerTrainer, {
        "model": model,
        "loss": losses.SoftmaxLoss(model, 8, 2),
        "args": library.SentenceTransformerTrainingArguments(**settings(folder), **mapping),
        "train_dataset": Dataset.from_dict({"a": TEXTS, "b": TEXTS[::-1], "label": [0, 1] * 8}),
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("setup", [sft, dpo, seq2seq, sentences])
def test_a_subclass_trains_and_logs_as_it_did(setup, tmp_path):
    def train(probes):
        torch.manual_seed(0)
        cls, options = setup(tmp_path)
        if probes:
            cls = type("Probing", (ProbeMixin, cls), {})
            options["step_size"] = acss.Curvature(1.0, normalize=False)
        (trainer := cls(**options)).train()
        groups = [
            {k: g[k] for k in ("params", "initial_lr", "weight_decay")}
            for g in trainer.optimizer.param_groups
        ]
        return groups, trainer.state.log_history[:-1], trainer.optimizer.optimizer

    groups, logs, optimizer = train(probes=True)
    stock_groups, stock_logs, _ = train(probes=False)
    assert optimizer.stats.capped == 4 and optimizer.stats.grad_change > 0
    torch.testing.assert_close(groups, stock_groups)
    for log, stock in zip(logs, stock_logs, strict=True):
        assert {key: log[key] for key in stock} == pytest.approx(stock, rel=1e-3, abs=1e-5)
