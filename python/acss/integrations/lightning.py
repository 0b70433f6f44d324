"""The probe under Lightning: `Trainer(callbacks=[acss.lightning.ProbeCallback()])`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from acss import refusals
from acss.integrations.logs import figures_to_log, finds_its_own_rate
from acss.optimizer import FusedOptimizer, recorder_of, tell_run_length
from acss.probe.gradients import Fingerprints
from acss.recorder import Recorder, copy_batch

# Lightning comes under two names, whose Trainers each know only their own Callback.
_PACKAGES = [
    import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(name.split(".")[0])
] or [import_module("lightning.pytorch")]
_MONITORS = tuple(package.callbacks.LearningRateMonitor for package in _PACKAGES)


@contextmanager
def _wrapping(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends one object's method through `wrapper`, which gets the method and its arguments."""
    before = vars(owner).get(name)
    vars(owner)[name] = partial(wrapper, getattr(owner, name))
    try:
        yield
    finally:
        vars(owner).pop(name)
        if before is not None:
            vars(owner)[name] = before


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _has_graph(batch: Any) -> bool:
    tensors: list[Tensor] = []
    apply_to_collection(batch, Tensor, lambda t: (tensors.append(t), t)[1])  # type: ignore[func-returns-value]
    return any(not tensor.is_leaf for tensor in tensors)


class _MicroBatch:
    """What a replay needs, some of which is known only after the real pass."""

    def __init__(self) -> None:
        self.is_transformed_with_gradient = self.hooks_edit_gradients = False
        self.replayed_batch: Any = None


class ProbeCallback(*(package.Callback for package in _PACKAGES)):  # type: ignore[misc]
    """Replays each step's batches for the probe, and logs the rule's figures."""

    def __init__(self) -> None:
        self._wrappers = ExitStack()
        self._recorder: Recorder | None = None
        self._micro_batch = _MicroBatch()
        self._after_backward: Fingerprints | None = None
        self._ends_step = self._has_measured = False
        self._logged_step = 0
        self._rule_with_length: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # it keeps nothing between runs

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if "DeepSpeed" in type(trainer.strategy).__name__:
            raise refusals.partial_gradient("DeepSpeed")
        if not pl_module.automatic_optimization:
            raise ValueError(
                "ProbeCallback serves automatic optimization. In a manual step, call "
                "acss.measure(opt, closure) and then opt.step()."
            )
        if "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise ValueError(
                "ProbeCallback cannot replay a training_step that takes dataloader_iter"
            )
        if not isinstance(optimizer := trainer.optimizers[0], FusedOptimizer):
            raise TypeError(
                f"ProbeCallback needs an acss optimizer, not {type(optimizer).__name__}"
            )
        self._logged_step, self._rule_with_length = trainer.global_step, None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._wrappers.close()
        # No hook comes late enough to record a batch: another may still edit it, or draw numbers.
        wrapped: list[tuple[Any, str, Callable[..., Any]]] = []
        wrapped += [(trainer.strategy, "training_step", self._training_step)]
        wrapped += [(trainer.strategy, "batch_to_device", self._transfer)]
        # And other callbacks may edit the gradient before ours would see it.
        wrapped += [(trainer.precision_plugin, "post_backward", self._post_backward)]
        for monitor in (each for each in trainer.callbacks if isinstance(each, _MONITORS)):
            hooks = ("on_train_batch_start", "on_train_epoch_start")
            wrapped += [(monitor, hook, self._showing_the_rate) for hook in hooks]
        for owner, name, wrapper in wrapped:
            self._wrappers.enter_context(_wrapping(owner, name, partial(wrapper, trainer)))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._wrappers.close()
            self._forget_micro_batches()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._forget_micro_batches()  # as Lightning does those of an epoch that was cut short

    def _forget_micro_batches(self) -> None:
        if self._recorder is not None:
            self._recorder.reset()
        self._recorder, self._micro_batch = None, _MicroBatch()

    def _record(self, trainer: Any, run: Callable[[], Any], make_replay: Callable[[], Any]) -> Any:
        """The optimizer is looked up each time, since callbacks replace it."""
        optimizer = trainer.optimizers[0]
        if not isinstance(optimizer, FusedOptimizer) or optimizer.step_size is None:
            self._forget_micro_batches()
            return run()
        if finds_its_own_rate(optimizer) and optimizer.step_size is not self._rule_with_length:
            tell_run_length(optimizer, trainer.estimated_stepping_batches)
            self._rule_with_length = optimizer.step_size
        if (
            recorder := recorder_of(optimizer)
        ) is not self._recorder and self._recorder is not None:
            self._recorder.reset()
        self._recorder = recorder
        no_sync = getattr(trainer.strategy, "block_backward_sync", nullcontext)
        return recorder.record(run, make_replay, trainer.model, no_sync=no_sync)

    def _transfer(self, trainer: Any, transfer: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """`on_after_batch_transfer` may have weights, and is then a part of the forward pass."""
        if trainer.training and self not in trainer.callbacks:  # the Tuner drops them all
            trainer.callbacks = [*trainer.callbacks, self]
        run, micro_batch = partial(transfer, batch, *args, **kwargs), self._micro_batch
        owners = (trainer.lightning_module, trainer.datamodule)
        hooks = (owner.on_after_batch_transfer for owner in owners if owner is not None)
        if not trainer.training or all(hook.__module__.endswith(".core.hooks") for hook in hooks):
            return run()

        def replay(kept: Any) -> None:
            if micro_batch.is_transformed_with_gradient:
                micro_batch.replayed_batch = transfer(copy_batch(kept), *args, **kwargs)

        result = self._record(trainer, run, lambda: partial(replay, copy_batch(batch)))
        micro_batch.is_transformed_with_gradient = _has_graph(result)
        return result

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        count = batch_idx + 1
        is_last = trainer.is_last_batch or count == trainer.num_training_batches
        self._ends_step = is_last or count % trainer.accumulate_grad_batches == 0
        self._has_measured = False

    def _training_step(self, trainer: Any, step: Callable[..., Any], *args: Any) -> Any:
        def make_replay() -> Callable[[], Tensor | None]:
            return partial(self._replay, trainer, step, copy_batch(args), self._micro_batch)

        output = self._record(trainer, partial(step, *args), make_replay)
        if (loss := _loss_of(output, trainer)) is None:  # no backward pass will follow
            self._after_micro_batch(trainer)
        elif self._recorder is not None:
            self._recorder.add_loss(loss)
        return output

    def _replay(
        self, trainer: Any, step: Any, args: Any, micro_batch: _MicroBatch
    ) -> Tensor | None:
        module, plugin = trainer.lightning_module, trainer.precision_plugin
        args = copy_batch(args)
        if micro_batch.is_transformed_with_gradient:
            args, micro_batch.replayed_batch = (micro_batch.replayed_batch, *args[1:]), None
        with _wrapping(module, "log", _ignore):
            if (loss := _loss_of(step(*args), trainer)) is None:
                return None
            scaler = getattr(plugin, "scaler", None)
            plugin.backward(
                loss if scaler is None else scaler.scale(loss), module, trainer.optimizers[0]
            )
            # Edits between micro-batches are a part of g. Those after the last count as clipping.
            if micro_batch.hooks_edit_gradients:
                for callback in trainer.callbacks:
                    callback.on_after_backward(trainer, module)
                module.on_after_backward()
        return loss.detach()

    def _post_backward(self, trainer: Any, run_hooks: Any, *args: Any, **kwargs: Any) -> Any:
        self._after_micro_batch(trainer)
        return run_hooks(*args, **kwargs)

    def _after_micro_batch(self, trainer: Any) -> None:
        if (recorder := self._recorder) is None or recorder.loss is None:
            return
        if self._ends_step:
            self._has_measured = True
            recorder.measure(
                getattr(trainer.precision_plugin, "scaler", None), accepts_new_tensors=True
            )
        elif recorder.probes:
            self._after_backward = _fingerprints(trainer)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        """For weight averaging's last epoch, Lightning skips the backward pass but not the step."""
        rule = getattr(optimizer, "step_size", None)
        if self._recorder is not None and not self._has_measured:
            self._forget_micro_batches()
            if rule is not None and (rule.probes or rule.reads_loss):
                optimizer.zero_grad()  # the gradients are an earlier step's

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if (before := self._after_backward) is not None:
            self._micro_batch.hooks_edit_gradients = before[1:] != _fingerprints(trainer)[1:]
        self._micro_batch, self._after_backward = _MicroBatch(), None
        step, optimizer = trainer.global_step, trainer.optimizers[0]
        has_stepped, self._logged_step = step > self._logged_step, step
        # Logging costs more than a small model's step, so it is done only for a logger to read.
        is_due = has_stepped and trainer.log_every_n_steps and step % trainer.log_every_n_steps == 0
        if is_due and isinstance(optimizer, FusedOptimizer):
            pl_module.log_dict(figures_to_log(optimizer), batch_size=1)

    @staticmethod
    def _showing_the_rate(trainer: Any, hook: Any, *args: Any, **kwargs: Any) -> None:
        """LearningRateMonitor reads the groups' `lr`, which some rules use only for its shape."""
        optimizer = trainer.optimizers[0]
        if not finds_its_own_rate(optimizer):
            hook(*args, **kwargs)
            return
        groups = optimizer.param_groups
        lrs = [group["lr"] for group in groups]
        for group, lr in zip(groups, lrs, strict=True):
            group["lr"] = optimizer.stats.lr * (lr / lrs[0] if lrs[0] else 1)
        try:
            hook(*args, **kwargs)
        finally:
            for group, lr in zip(groups, lrs, strict=True):
                group["lr"] = lr


def _fingerprints(trainer: Any) -> Fingerprints:
    params = [param for group in trainer.optimizers[0].param_groups for param in group["params"]]
    return Fingerprints.of(params, [param.grad for param in params])


def _loss_of(output: Any, trainer: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss / trainer.accumulate_grad_batches if isinstance(loss, Tensor) else None
