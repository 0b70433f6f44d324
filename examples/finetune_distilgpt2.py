"""Fine-tunes distilgpt2 on Python's own reference text, with no learning rate to choose."""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import acss

NAME, LENGTH, HELD_OUT = "distilbert/distilgpt2", 32, 16
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--lr", type=float, help="a fixed rate, to compare with")
args = parser.parse_args()

torch.manual_seed(0)
text = "\n".join(topics.values())
tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids)
windows = tokens.unfold(0, LENGTH, LENGTH)
rows = [{"input_ids": w, "labels": w} for w in windows[torch.randperm(len(windows))]]

with tempfile.TemporaryDirectory() as folder:
    trainer = acss.transformers.Trainer(
        AutoModelForCausalLM.from_pretrained(NAME),
        TrainingArguments(folder, max_steps=args.steps, learning_rate=args.lr or 1.0,
                          per_device_train_batch_size=4, logging_steps=5,
                          save_strategy="no", report_to="none"),
        train_dataset=rows[HELD_OUT:],
        eval_dataset=rows[:HELD_OUT],
        step_size=None if args.lr else acss.AutoLR(),
    )  # fmt: skip
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"Held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
