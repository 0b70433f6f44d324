"""Hugging Face's Trainer and its subclasses, with the probe."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from acss import optimizers, refusals
from acss.integrations.logs import figures_to_log, finds_its_own_rate
from acss.optimizer import FusedOptimizer, StepSizeArgument, recorder_of, tell_run_length, unwrap
from acss.recorder import copy_batch

_OURS = {
    getattr(torch.optim, name): getattr(optimizers, name)
    for name in ("SGD", "Adagrad", "RMSprop", "Adadelta", "Adam", "AdamW", "NAdam")
}


def _with_step_size(stock: torch.optim.Optimizer, step_size: StepSizeArgument) -> FusedOptimizer:
    """Our namesake of a new torch.optim optimizer, with the same groups and options."""
    if (ours := _OURS.get(type(stock))) is None:
        raise ValueError(
            f"the Trainer made a {type(stock).__name__}, which acss does not have. Choose "
            "optim='adamw_torch', 'sgd', 'adagrad' or 'rmsprop'."
        )
    known = inspect.signature(ours).parameters
    options = {name: value for name, value in stock.defaults.items() if name in known}
    return ours([dict(group) for group in stock.param_groups], **options, step_size=step_size)


class ProbeMixin:
    """Adds the probe to a Trainer class. List it first:

        class Trainer(acss.transformers.ProbeMixin, trl.SFTTrainer): ...

    The constructor gains `step_size`. The optimizer that the class would have made is replaced by
    its acss namesake with that rule, and the logs gain the rule's figures.
    """

    # The Trainer's.
    optimizer: Any
    accelerator: Any
    state: Any
    is_deepspeed_enabled: bool

    def __init__(self, *args: Any, step_size: StepSizeArgument = "default", **kwargs: Any) -> None:
        self.step_size = step_size
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled:
            raise refusals.partial_gradient("DeepSpeed")
        if self.optimizer is not None and step_size != "default":
            raise ValueError("pass step_size to your optimizer, or leave the optimizer to Trainer")

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        super().create_optimizer(*args, **kwargs)  # type: ignore[misc]
        if is_new and not isinstance(self.optimizer, FusedOptimizer):
            self.optimizer = _with_step_size(self.optimizer, self.step_size)
        elif is_new and self.step_size != "default":
            self.optimizer.step_size = self.step_size
        return self.optimizer

    def get_train_dataloader(self) -> Any:
        """Every run starts here, and so does a retry after running out of memory."""
        if isinstance(optimizer := unwrap(self.optimizer), FusedOptimizer):
            recorder_of(optimizer).reset()  # an interrupted run may have left half a step
        return super().get_train_dataloader()  # type: ignore[misc]

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        step = super().training_step  # type: ignore[misc]

        def run(batch: Any) -> Tensor:
            return step(model, batch, *args, **kwargs)

        optimizer = unwrap(self.optimizer)
        if not isinstance(optimizer, FusedOptimizer) or optimizer.step_size is None:
            return run(inputs)

        tell_run_length(optimizer, self.state.max_steps)

        def make_replay() -> Callable[[], Tensor]:
            kept = copy_batch(inputs)
            return lambda: run(copy_batch(kept))

        # Subclasses count tokens and gather metrics in their attributes.
        recorder, no_sync = recorder_of(optimizer), partial(self.accelerator.no_sync, model)
        loss = recorder.record(partial(run, inputs), make_replay, model, [self], no_sync)
        recorder.add_loss(loss)
        if self.accelerator.sync_gradients:
            recorder.measure(self.accelerator.scaler, accepts_new_tensors=True)
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and isinstance(optimizer := unwrap(self.optimizer), FusedOptimizer):
            logs = logs | {name: value.item() for name, value in figures_to_log(optimizer).items()}
            if finds_its_own_rate(optimizer):
                logs["learning_rate"] = logs["acss/lr"]
        super().log(logs, *args, **kwargs)  # type: ignore[misc]


class Trainer(ProbeMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer` with `ProbeMixin`."""
