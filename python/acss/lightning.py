"""The probe under Lightning: `Trainer(callbacks=[acss.lightning.ProbeCallback()])`."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from acss import unsupported
from acss.optimizer import FusedOptimizer
from acss.replay import BatchRecorder, figures_to_log


class ProbeCallback(Callback):
    """Replays each step's batches for the probe, and logs `acss/ratio` and `acss/lr`."""

    def __init__(self) -> None:
        self._recorder: BatchRecorder | None = None
        self._training_step: Any = None
        self._metrics: list[Metric] = []
        self._logged_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if "DeepSpeed" in type(trainer.strategy).__name__:
            raise unsupported.refusal("DeepSpeed")
        if not pl_module.automatic_optimization:
            raise ValueError(
                "ProbeCallback serves automatic optimization. In a manual step, call "
                "acss.measure(opt, closure) and then opt.step()."
            )
        if "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise ValueError(
                "ProbeCallback cannot replay a training_step that takes dataloader_iter"
            )
        optimizer = trainer.optimizers[0]
        if not isinstance(optimizer, FusedOptimizer):
            raise TypeError(
                f"ProbeCallback needs an acss optimizer, not {type(optimizer).__name__}"
            )
        recorder = self._recorder = BatchRecorder(optimizer)
        self._metrics = [module for module in pl_module.modules() if isinstance(module, Metric)]
        self._training_step, self._logged_step = trainer.strategy.training_step, trainer.global_step

        # No hook runs late enough: later ones may still change the batch or draw random numbers.
        def recording_step(*args: Any) -> Any:
            recorder.record(args)
            output = self._training_step(*args)
            if (loss := _loss_of(output, trainer)) is not None:
                recorder.add_loss(loss)
            else:  # no backward pass will follow
                self.on_after_backward(trainer, pl_module)
            return output

        trainer.strategy.training_step = recording_step  # type: ignore[method-assign]

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder is None or trainer.fit_loop._should_accumulate():
            return
        optimizer, strategy = self._recorder.optimizer, trainer.strategy
        scaler = getattr(trainer.precision_plugin, "scaler", None)

        def run(args: Any) -> Tensor | None:
            with self._muted(pl_module):
                loss = _loss_of(self._training_step(*args), trainer)
                if loss is not None:
                    scaled = loss if scaler is None else scaler.scale(loss)
                    trainer.precision_plugin.backward(scaled, pl_module, optimizer)  # type: ignore[arg-type]
            return loss

        self._recorder.measure(run, getattr(strategy, "block_backward_sync", nullcontext), scaler)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:  # type: ignore[override]
        has_stepped, self._logged_step = (
            trainer.global_step > self._logged_step,
            trainer.global_step,
        )
        # Logging costs more than a small model's step, so it is done only for a logger to read.
        if self._recorder and has_stepped and trainer._logger_connector.should_update_logs:
            pl_module.log_dict(figures_to_log(self._recorder.optimizer), batch_size=1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder is not None:
            trainer.strategy.training_step = self._training_step  # type: ignore[method-assign]
        self._recorder, self._training_step, self._metrics = None, None, []

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:  # type: ignore[override]
        self.on_train_end(trainer, pl_module)

    @contextmanager
    def _muted(self, module: LightningModule) -> Iterator[None]:
        """Neither `self.log` nor a torchmetrics metric may see the probe's predictions."""
        before = [dict(vars(metric)) for metric in self._metrics]
        for metric in self._metrics:
            vars(metric).update(deepcopy(metric.metric_state))
        vars(module)["log"] = _ignore
        try:
            yield
        finally:
            del vars(module)["log"]
            for metric, attributes in zip(self._metrics, before, strict=True):
                vars(metric).update(attributes)


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _loss_of(output: Any, trainer: Trainer) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss / trainer.accumulate_grad_batches if isinstance(loss, Tensor) else None
