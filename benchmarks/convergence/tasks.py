"""The tasks. AutoLR's constants were chosen on TUNING alone."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import local_data
from benchmarks.models import CharTransformer, mlp


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


@dataclass
class Task:
    make_model: Callable[[], nn.Module]
    inputs: Tensor
    targets: Tensor
    held_out: int  # the last rows
    batch: int
    evaluations: int
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy


class _Wrapped(nn.Module):
    def __init__(self, inner: nn.Module, call: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, inputs: Tensor) -> Tensor:
        return self.call(self.inner, inputs)


def _quiet_transformers() -> Any:
    import transformers

    # Every run would report the classifier that it adds.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _characters(data: Path, length: int) -> tuple[Tensor, Tensor, int]:
    codes = torch.tensor(list(local_data.shakespeare(data).encode()))
    symbols, tokens = codes.unique(return_inverse=True)
    windows = tokens.unfold(0, length + 1, length)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    return windows[:, :-1], windows[:, 1:], len(symbols)


def mnist_mlp(data: Path) -> Task:
    return Task(lambda: mlp(784, 128, 10), *local_data.mnist(data), 2000, 64, 600)


def mnist_cnn(data: Path) -> Task:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]

    def make() -> nn.Module:
        return nn.Sequential(*block(1, 16), *block(16, 32), *block(32, 32), mlp(512, 10))

    return Task(make, *local_data.mnist(data), 2000, 32, 500)


def char_transformer(data: Path) -> Task:
    inputs, targets, symbols = _characters(data, 32)
    return Task(lambda: CharTransformer(symbols, 32, 64, 2), inputs, targets, 1000, 16, 500)


def regression(data: Path) -> Task:
    """Friedman's first function, with unit noise and targets left unscaled."""
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(22000, 10, generator=generator)
    y = 10 * (torch.pi * x[:, 0] * x[:, 1]).sin() + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3]
    y += 5 * x[:, 4] + torch.randn(len(x), generator=generator)
    return Task(lambda: mlp(10, 64, 64, 1), 2 * x - 1, y[:, None], 2000, 64, 1500, F.mse_loss)


def text_finetune(data: Path) -> Task:
    """MiniLM learns whether the words of a line of Shakespeare have been shuffled."""
    hub = _quiet_transformers()
    name, shuffler = "sentence-transformers/all-MiniLM-L6-v2", random.Random(0)
    lines = [line.lower().split() for line in local_data.shakespeare(data).splitlines()]
    lines = shuffler.sample([words for words in lines if 6 <= len(words) <= 8], 4000)
    texts = [" ".join(shuffler.sample(w, len(w)) if i % 2 else w) for i, w in enumerate(lines)]
    options = {"padding": "max_length", "truncation": True, "max_length": 12}
    tokenizer = hub.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(texts, return_tensors="pt", **options).input_ids

    def make() -> nn.Module:
        model = hub.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
        return _Wrapped(model, lambda model, ids: model(ids, attention_mask=ids != 0).logits)

    return Task(make, tokens, torch.arange(len(texts)) % 2, 600, 12, 120)


def char_rnn(data: Path) -> Task:
    inputs, targets, symbols = _characters(data, 24)

    def make() -> nn.Module:
        lstm = _Wrapped(nn.LSTM(32, 128, batch_first=True), lambda lstm, x: lstm(x)[0])
        return nn.Sequential(nn.Embedding(symbols, 32), lstm, nn.Linear(128, symbols))

    return Task(make, inputs, targets, 1000, 32, 500)


def embeddings(data: Path) -> Task:
    """Ratings from a rank-8 model of 4,000 users and items, the low numbers most often."""
    generator = torch.Generator().manual_seed(0)
    pairs = (torch.rand(400_000, 2, generator=generator) ** 2 * 2000).long() + torch.tensor(
        [0, 2000]
    )
    truth = torch.randn(4000, 8, generator=generator) * 0.6
    ratings = truth[pairs].prod(1).sum(1) + 0.5 * torch.randn(len(pairs), generator=generator)

    def make() -> nn.Module:
        table = nn.Embedding(4000, 16)
        nn.init.normal_(table.weight, std=0.1)
        return _Wrapped(table, lambda table, pairs: table(pairs).prod(1).sum(1))

    return Task(make, pairs, ratings, 10000, 512, 1000, F.mse_loss)


def autoencoder(data: Path) -> Task:
    pixels = local_data.mnist(data)[0].flatten(1)

    def make() -> nn.Module:
        return mlp(784, 128, 32, 128, 784, activation=nn.Tanh)

    return Task(make, pixels, (pixels + 1) / 2, 2000, 64, 800, F.binary_cross_entropy_with_logits)


def softmax_regression(data: Path) -> Task:
    return Task(lambda: mlp(784, 10), *local_data.mnist(data), 2000, 64, 600)


def image_finetune(data: Path) -> Task:
    hub = _quiet_transformers()

    def make() -> nn.Module:
        model = hub.AutoModelForImageClassification.from_pretrained(
            "facebook/dinov2-small", num_labels=10
        )
        del model.dinov2.encoder.layer[4:]  # a third of its depth keeps a run to seconds
        return _Wrapped(model, lambda model, images: model(images.expand(-1, 3, -1, -1)).logits)

    return Task(make, *local_data.mnist(data), 1000, 32, 120)


TUNING = (mnist_mlp, mnist_cnn, char_transformer, regression, text_finetune)
UNSEEN = (char_rnn, embeddings, autoencoder, softmax_regression, image_finetune)
TASKS = {task.__name__: task for task in (*TUNING, *UNSEEN)}
