"""Language models and embeddings that learn Shakespeare from scratch."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import local_data
from benchmarks.convergence.tasks.task import Calling, Task, quiet_transformers
from benchmarks.models import CharTransformer, mlp

_SYMBOLS = 65


def shuffled_windows(tokens: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Stretches of the text, and the same one token later."""
    windows = tokens.unfold(0, length + 1, length)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    return windows[:, :-1], windows[:, 1:]


def _characters(data: Path, length: int) -> tuple[Tensor, Tensor]:
    codes = torch.tensor(list(local_data.shakespeare(data).encode()))
    return shuffled_windows(codes.unique(return_inverse=True)[1], length)


def _logits(model: nn.Module) -> nn.Module:
    return Calling(model, lambda model, tokens: model(tokens).logits)


def transformer(data: Path) -> Task:
    return Task(lambda: CharTransformer(_SYMBOLS, 32, 64, 2), _characters(data, 32), 1000, 16, 400)


def transformer_batch_4(data: Path) -> Task:
    return replace(transformer(data), batch=4, steps=1500)


def post_norm_transformer(data: Path) -> Task:
    def make() -> nn.Module:
        return CharTransformer(_SYMBOLS, 32, 64, 4, norm_first=False)

    return replace(transformer(data), make_model=make, batch=8)


def llama(data: Path) -> Task:
    hub = quiet_transformers()
    sizes = {"vocab_size": _SYMBOLS, "hidden_size": 128, "intermediate_size": 320}
    config = hub.LlamaConfig(num_hidden_layers=3, num_attention_heads=4, use_cache=False, **sizes)

    def make() -> nn.Module:
        return _logits(hub.LlamaForCausalLM(config))

    return Task(make, _characters(data, 32), 500, 8, 300, seeds=1, weight_decay=0.1)


def gpt2_constant_lr(data: Path) -> Task:
    hub = quiet_transformers()
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = hub.GPT2Config(
        vocab_size=_SYMBOLS, n_positions=32, n_embd=64, n_layer=3, n_head=4, **no_dropout
    )

    def make() -> nn.Module:
        return _logits(hub.GPT2LMHeadModel(config))

    return Task(make, _characters(data, 32), 1000, 8, 600, has_schedule=False)


def post_norm_bert(data: Path) -> Task:
    """It fills in the masked characters."""
    hub = quiet_transformers()
    sizes = {"vocab_size": _SYMBOLS + 1, "hidden_size": 64, "intermediate_size": 128}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = hub.BertConfig(
        num_hidden_layers=2, num_attention_heads=4, max_position_embeddings=8, **sizes, **no_dropout
    )
    text = _characters(data, 8)[0]
    is_masked = torch.rand(text.shape, generator=torch.Generator().manual_seed(0)) < 0.2
    tensors = text.masked_fill(is_masked, _SYMBOLS), text.masked_fill(~is_masked, -100)

    def make() -> nn.Module:
        return _logits(hub.BertForMaskedLM(config))

    return Task(make, tensors, 4000, 32, 1000, weight_decay=0.01)


def lstm(data: Path) -> Task:
    def make() -> nn.Module:
        layer = Calling(nn.LSTM(32, 128, batch_first=True), lambda lstm, x: lstm(x)[0])
        return nn.Sequential(nn.Embedding(_SYMBOLS, 32), layer, nn.Linear(128, _SYMBOLS))

    return Task(make, _characters(data, 24), 1000, 16, 500)


def next_character_10000_steps(data: Path) -> Task:
    def make() -> nn.Module:
        return nn.Sequential(nn.Embedding(_SYMBOLS, 12), mlp(6 * 12, 128, _SYMBOLS))

    context, following = _characters(data, 6)
    return Task(make, (context, following[:, -1]), 10000, 32, 10000)


def _words(data: Path) -> Tensor:
    """The ranks of the text's 4,000 commonest words."""
    words = re.findall(r"[a-z']+", local_data.shakespeare(data).lower())
    index = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common(4000))}
    return torch.tensor([index[word] for word in words if word in index])


def large_embedding(data: Path) -> Task:
    """Nine tenths of its weights are an embedding, which starts 15 times as large as the rest."""

    def make() -> nn.Module:
        layer = nn.TransformerEncoderLayer(48, 4, 96, 0.0, batch_first=True)
        return nn.Sequential(nn.Embedding(4000, 48), layer, mlp(3 * 48, 32))

    context, following = shuffled_windows(_words(data), 3)
    return Task(make, (context, following[:, -1].clamp(max=31)), 8000, 32, 800)


def word_embeddings(data: Path) -> Task:
    """Skip-gram with one negative sample."""
    word, neighbour = (column[:, 0] for column in shuffled_windows(_words(data), 1))

    def make() -> nn.Module:
        tables = nn.ModuleList(nn.Embedding(4000, 24) for _ in range(2))
        for weight in tables.parameters():
            nn.init.uniform_(weight, -0.05, 0.05)
        return tables

    def loss(tables: nn.ModuleList, word: Tensor, neighbour: Tensor, stranger: Tensor) -> Tensor:
        scores = (tables[0](word) * tables[1](torch.stack([neighbour, stranger]))).sum(2)
        return (F.softplus(-scores[0]) + F.softplus(scores[1])).mean()

    return Task(make, (word, neighbour, neighbour.roll(1)), 20000, 256, 1200, loss)
