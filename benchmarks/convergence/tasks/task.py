"""What a task is."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.models import cross_entropy

Loss = Callable[..., Tensor]  # of the model, and one batch from each of the task's tensors


def classification(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(model(inputs), labels)


def squared_error(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(model(inputs), targets)


@dataclass
class Task:
    make_model: Callable[[], nn.Module]
    tensors: tuple[Tensor, ...]
    held_out: int  # the last rows
    batch: int
    steps: int
    loss: Loss = classification
    seeds: int = 2
    weight_decay: float = 0.0  # AdamW's. SGD has 5e-4 where this is not zero
    has_schedule: bool = True
    is_pretrained: bool = False  # only tells the search for the best rate where to start
    # A GAN trains each of these submodules on its own loss, and `loss` only scores the result.
    players: dict[str, Loss] | None = None

    def batches(self, seed: int) -> Iterator[list[Tensor]]:
        generator, count = torch.Generator().manual_seed(seed), len(self.tensors[0]) - self.held_out
        while True:
            rows = torch.randint(count, (self.batch,), generator=generator)
            yield [tensor[rows] for tensor in self.tensors]

    @torch.no_grad()
    def held_out_loss(self, model: nn.Module) -> float:
        """Infinite if the run diverged."""
        torch.manual_seed(0)
        loss = self.loss(model.eval(), *(t[-self.held_out :] for t in self.tensors)).item()
        return loss if math.isfinite(loss) else math.inf


class Calling(nn.Module):
    """Gives a module another forward pass."""

    def __init__(self, inner: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.call(self.inner, *inputs)


def quiet_transformers() -> Any:
    import transformers

    # Every run would report the classifier that it adds.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
