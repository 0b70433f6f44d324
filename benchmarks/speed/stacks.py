"""Times what the Lightning and Hugging Face integrations add, and a rank's step under FSDP2."""

import logging
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import lightning
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import acss
from benchmarks.models import cross_entropy
from benchmarks.paper.costs import transformer
from benchmarks.results import markdown_table
from benchmarks.speed.timing import interleaved

STEPS, BATCH, ROUNDS = 12, 8, 9
TOKENS = torch.randint(65, (STEPS * BATCH, 65))
Options = dict[str, Any]  # of the optimizer
PLAIN: Options = {"step_size": None}
FEATURES: dict[str, Options] = {
    "Curvature": {"step_size": acss.Curvature()},
    "Curvature, auto": {"step_size": acss.Curvature(probe_every="auto")},
    "SharpnessAware": {"step_size": acss.SharpnessAware()},
    "AutoLR, int8": {"step_size": acss.AutoLR(), "state_dtype": torch.int8},
}


class Model(lightning.LightningModule):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.inner = transformer()
        self.optimizer = acss.AdamW(self.parameters(), **options)

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        return {"loss": cross_entropy(self.inner(tokens[:, :-1]), tokens[:, 1:])}

    def training_step(self, tokens: Tensor) -> dict[str, Tensor]:
        return self(tokens)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer


def bare_loop(model: Model) -> None:
    for tokens in TOKENS.split(BATCH):
        model.optimizer.zero_grad()
        model.optimizer.step(lambda tokens=tokens: model(tokens)["loss"].backward())


def under_lightning(model: Model) -> None:
    callbacks = [acss.lightning.ProbeCallback()] if model.optimizer.step_size else []
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=callbacks, barebones=True
    )
    trainer.fit(model, torch.utils.data.DataLoader(TOKENS, BATCH))


def under_transformers(model: Model) -> None:
    trainer = acss.transformers.Trainer if model.optimizer.step_size else transformers.Trainer
    options = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "max_grad_norm": 0}
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        arguments = transformers.TrainingArguments(folder, max_steps=STEPS, **options)
        rows = [{"tokens": row} for row in TOKENS]
        trainer(model, arguments, train_dataset=rows, optimizers=(model.optimizer, None)).train()


def step_time(loop: Callable[[Model], None], options: Options) -> float:
    model, ends = Model(options), []
    model.optimizer.register_step_post_hook(lambda *_: ends.append(time.perf_counter()))
    loop(model)
    return median(after - before for before, after in pairwise(ends))


FRAMEWORKS = {"Lightning": under_lightning, "Hugging Face": under_transformers}


def added_shares(options: Options) -> list[float]:
    """What a feature costs in each framework beyond a bare loop's cost, as a share of the step."""
    bare_cost, shares = step_time(bare_loop, options) - step_time(bare_loop, PLAIN), []
    for loop in FRAMEWORKS.values():
        whole = step_time(loop, options)
        shares.append((whole - step_time(loop, PLAIN) - bare_cost) / whole)
    return shares


def rank_time(ranks: int) -> float:
    """One rank's optimizer time for 100M parameters. The other ranks are simulated."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(24)))
    params = list(fully_shard(model, mesh=init_device_mesh("cpu", (ranks,))).parameters())
    optimizer = acss.AdamW(params)
    grads = [[param.detach() * scale for param in params] for scale in (1, 0.5)]

    def closure() -> Any:
        for param, grad in zip(params, grads[optimizer.probing], strict=True):
            param.grad = grad

    seconds = interleaved({"step": partial(optimizer.step, closure)}, torch.device("cpu"), 2)
    dist.destroy_process_group()
    return seconds["step"]


def main() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    rows = []
    for name, options in FEATURES.items():
        columns = zip(*(added_shares(options) for _ in range(ROUNDS)), strict=True)
        rows.append(
            [name, *(f"{median(c):+.1%} ({min(c):+.0%} to {max(c):+.0%})" for c in columns)]
        )
    print(markdown_table(["Added to a step", *FRAMEWORKS], rows))
    for ranks in (1, 2, 4, 8):
        print(f"FSDP2 on {ranks} ranks: {rank_time(ranks) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
