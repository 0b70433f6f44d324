"""Fine-tunes of public models, which are downloaded from the Hugging Face hub."""

import random
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import local_data
from benchmarks.convergence.tasks.task import Calling, Task, quiet_transformers
from benchmarks.convergence.tasks.text import shuffled_windows

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def _fine_tune(make: Callable[[], nn.Module], tensors: Any, *sizes: int) -> Task:
    return Task(make, tensors, *sizes, seeds=1, is_pretrained=True)


def _with_lora(task: Task) -> Task:
    import peft

    def make() -> nn.Module:
        model = task.make_model()
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=r".*\.(query|value|[qv]_proj)")
        peft.inject_adapter_in_model(config, model.inner)
        model.inner.classifier.requires_grad_()
        return model

    return replace(task, make_model=make, is_pretrained=False)


def _sentence_classifier(name: str, texts: list[str], labels: list[int], *sizes: int) -> Task:
    hub = quiet_transformers()
    options = {"padding": "max_length", "truncation": True, "max_length": 12}
    tokens = hub.AutoTokenizer.from_pretrained(name)(texts, return_tensors="pt", **options)

    def make() -> nn.Module:
        model = hub.AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=2, num_hidden_layers=4
        )
        return Calling(model, lambda model, ids: model(ids, attention_mask=ids != 0).logits)

    return _fine_tune(make, (tokens.input_ids, torch.tensor(labels)), *sizes)


def _image_classifier(name: str, data: Path, **sizes: Any) -> Task:
    """With the first layers only, which keeps a run to seconds."""
    hub = quiet_transformers()

    def make() -> nn.Module:
        model = hub.AutoModelForImageClassification.from_pretrained(
            name, num_labels=10, ignore_mismatched_sizes=True, **sizes
        )
        return Calling(model, lambda model, images: model(images.expand(-1, 3, -1, -1)).logits)

    return _fine_tune(make, local_data.mnist(data), 1000, 24, 100)


def minilm(data: Path) -> Task:
    """It learns whether the words of a line of Shakespeare have been shuffled."""
    shuffler = random.Random(0)
    lines = [line.lower().split() for line in local_data.shakespeare(data).splitlines()]
    lines = shuffler.sample([words for words in lines if 6 <= len(words) <= 8], 4000)
    texts = [" ".join(shuffler.sample(w, len(w)) if i % 2 else w) for i, w in enumerate(lines)]
    return _sentence_classifier(_MINILM, texts, [0, 1] * 2000, 600, 12, 120)


def minilm_lora(data: Path) -> Task:
    """It learns whether a sentence of Shakespeare was a question, without the punctuation."""
    found = re.findall(r"(?<=[.?!:]\s)([A-Za-z' ,]{15,50})([.?])", local_data.shakespeare(data))
    kinds = [[text for text, end in found if end == mark] for mark in ".?"]
    pairs = list(zip(*kinds, strict=False))
    random.Random(0).shuffle(pairs)
    texts = [text for pair in pairs for text in pair]
    return _with_lora(_sentence_classifier(_MINILM, texts, [0, 1] * len(pairs), 400, 12, 120))


def e5(data: Path) -> Task:
    """It learns whether a sentence of CoLA has had two neighbouring words swapped."""
    shuffler = random.Random(0)
    sentences = [text.lower().rstrip(".?!").split() for text in local_data.cola(data)[0]]
    sentences = shuffler.sample([words for words in sentences if 5 <= len(words) <= 9], 4000)
    for words in sentences[1::2]:
        at = shuffler.randrange(len(words) - 1)
        words[at : at + 2] = words[at + 1], words[at]
    texts = [" ".join(words) for words in sentences]
    return _sentence_classifier("intfloat/e5-small-v2", texts, [0, 1] * 2000, 800, 12, 200)


def dinov2(data: Path) -> Task:
    layers = {"num_hidden_layers": 4, "out_indices": [4], "out_features": ["stage4"]}
    return _image_classifier("facebook/dinov2-small", data, **layers)


def dinov2_lora(data: Path) -> Task:
    return replace(_with_lora(dinov2(data)), steps=200)


def resnet50(data: Path) -> Task:
    stages = {"depths": [3, 4], "hidden_sizes": [256, 512]}
    outputs = {"out_indices": [2], "out_features": ["stage2"]}
    return _image_classifier("microsoft/resnet-50", data, **stages, **outputs)


def distilgpt2(data: Path) -> Task:
    """All 82M parameters learn Shakespeare."""
    hub, name = quiet_transformers(), "distilbert/distilgpt2"
    tokenizer = hub.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(local_data.shakespeare(data)).input_ids)
    model = Calling(
        hub.AutoModelForCausalLM.from_pretrained(name), lambda model, ids: model(ids).logits
    )
    return _fine_tune(lambda: deepcopy(model), shuffled_windows(tokens, 32), 64, 2, 60)
