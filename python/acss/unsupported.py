"""Errors for uses that cannot give the right step, each naming the fix."""

import sys
from collections.abc import Iterable
from types import FrameType

from torch import Tensor

_ZERO = "ZeroRedundancyOptimizer"
_CALLERS = {"torch.distributed.optim.zero_redundancy_optimizer": _ZERO, "deepspeed": "DeepSpeed"}


def refusal(name: str) -> NotImplementedError:
    return NotImplementedError(
        f"{name} shows each rank's optimizer only a part of the gradient, so a step-size rule "
        "cannot take its norm. Use FSDP2 (fully_shard) or DDP, or pass step_size=None."
    )


def refuse_wrapping_callers() -> None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        for prefix, name in _CALLERS.items():
            if module == prefix or module.startswith(prefix + "."):
                raise refusal(name)
        frame = frame.f_back


def refuse_wrapper(optimizer: object) -> None:
    if type(optimizer).__name__ == _ZERO:
        raise refusal(_ZERO)


def refuse_wrapped_params(params: Iterable[Tensor]) -> None:
    # DeepSpeed swaps the parameters for its own partitions, and is the caller of the next step.
    refuse_wrapping_callers()
    for param in params:
        marks = vars(param)
        if marks.get("_fsdp_flattened") or marks.get("_is_flat_param"):
            raise refusal("FSDP1 (FullyShardedDataParallel)")
        if "ds_id" in marks:
            raise refusal("DeepSpeed")


def unmeasured_gradients(step_size: object) -> RuntimeError:
    return RuntimeError(
        f"{step_size} evaluates the gradient again, so step() cannot use gradients that it has not "
        "measured. Call opt.step(closure), or acss.measure(opt, closure) before opt.step(). Under "
        "Lightning add acss.lightning.ProbeCallback(); with Hugging Face use "
        "acss.transformers.Trainer. step_size=None gives the plain optimizer."
    )


def outside_gradients() -> RuntimeError:
    return RuntimeError(
        "Gradients were computed outside the closure, and a probe cannot replay them. To "
        "accumulate, loop inside it:\n"
        "    def closure():\n"
        "        for batch in micro_batches:\n"
        "            loss_fn(batch).backward()\n"
        "To discard them, call opt.zero_grad() first. With a GradScaler, use "
        "acss.measure(opt, closure, scaler) and then scaler.step(opt)."
    )
