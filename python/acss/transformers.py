"""Hugging Face's Trainer, with the probe."""

from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from acss import unsupported
from acss.optimizer import FusedOptimizer, unwrap
from acss.optimizers import AdamW
from acss.replay import BatchRecorder, figures_to_log
from acss.step_sizes.base import StepSize
from acss.step_sizes.curvature import Curvature

_DEFAULT_STEP_SIZE = Curvature()


class Trainer(transformers.Trainer):
    """Replays each step's batches for the probe, and logs `acss/ratio` and `acss/lr`.

    Unless given an optimizer, it makes an `acss.AdamW` with `step_size` and the training
    arguments' learning rate, betas, epsilon and weight decay.
    """

    def __init__(
        self, *args: Any, step_size: StepSize | None = _DEFAULT_STEP_SIZE, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled:
            raise unsupported.refusal("DeepSpeed")
        self._recorder: BatchRecorder | None = None
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            given = self.args
            options = {"lr": given.learning_rate, "eps": given.adam_epsilon, "step_size": step_size}
            betas = (given.adam_beta1, given.adam_beta2)
            self.optimizer_cls_and_kwargs = (AdamW, options | {"betas": betas})
        elif step_size is not _DEFAULT_STEP_SIZE:
            raise ValueError("pass step_size to your optimizer, or leave the optimizer to Trainer")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._recorder = None  # an interrupted run may have left half a step in it
        return super().train(*args, **kwargs)

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        run = partial(super().training_step, model, num_items_in_batch=num_items_in_batch)
        optimizer = unwrap(self.optimizer)
        if not isinstance(optimizer, FusedOptimizer):
            unsupported.refuse_wrapper(optimizer)
            return run(inputs)
        if self._recorder is None or self._recorder.optimizer is not optimizer:
            self._recorder = BatchRecorder(optimizer)
            if dtype := {"bf16": torch.bfloat16, "fp16": torch.float16}.get(
                self.accelerator.mixed_precision
            ):
                optimizer._prober.autocast_dtype = dtype
        self._recorder.record(inputs)
        loss = run(inputs)
        self._recorder.add_loss(loss)
        if self.accelerator.sync_gradients:
            no_sync = partial(self.accelerator.no_sync, model)
            self._recorder.measure(run, no_sync, self.accelerator.scaler)
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._recorder is not None:
            figures = figures_to_log(self._recorder.optimizer)
            logs = logs | {name: value.item() for name, value in figures.items()}
        super().log(logs, *args, **kwargs)
