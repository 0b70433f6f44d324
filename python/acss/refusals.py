"""Errors for uses that cannot give the right step, each naming the fix."""

from collections.abc import Iterable

from torch import Tensor

from acss_kernels.torch_private import is_fsdp1_parameter


def partial_gradient(name: str) -> NotImplementedError:
    return NotImplementedError(
        f"{name} shows each rank's optimizer only a part of the gradient, so a step-size rule "
        "cannot take its norm. Use FSDP2 (fully_shard) or DDP, or pass step_size=None."
    )


def refuse_partitioned(params: Iterable[Tensor]) -> None:
    """These libraries mark the parameters that they have cut up."""
    for param in params:
        if is_fsdp1_parameter(param):
            raise partial_gradient("FSDP1 (FullyShardedDataParallel)")
        if "ds_id" in vars(param) or "_hp_mapping" in vars(param):
            raise partial_gradient("DeepSpeed")


def shared_weights() -> RuntimeError:
    return RuntimeError(
        "The weights are in shared memory, as in Hogwild training. Other processes would see a "
        "probe's weights, and lose the updates that they make during it. Use a rule that does not "
        "probe, such as step_size=None, or give this process its own copy of the model."
    )


def unmeasured_gradients(step_size: object) -> RuntimeError:
    return RuntimeError(
        f"{step_size} evaluates the gradient again, so step() cannot use gradients that it has not "
        "measured. Call opt.step(closure), or acss.measure(opt, closure) before opt.step(). Under "
        "Lightning add acss.lightning.ProbeCallback(); with Hugging Face use "
        "acss.transformers.Trainer. step_size=None gives the plain optimizer."
    )


def discarded_measurement() -> RuntimeError:
    return RuntimeError(
        "The gradient that acss.measure() computed was cleared before step() used it, so nothing "
        "would train. Call zero_grad() before measure() or after step(), not between them."
    )


def edited_after_measuring() -> RuntimeError:
    return RuntimeError(
        "The gradient changed direction between acss.measure() and step(), in a job with several "
        "ranks and no DDP or FSDP2. If it was averaged over the ranks, each has measured another "
        "ratio, and the replicas would drift apart. Move the averaging, or the other edit, into "
        "the closure."
    )


def outside_gradients() -> RuntimeError:
    return RuntimeError(
        "Gradients were computed outside the closure, which did not clear them, and a probe "
        "cannot replay them. To accumulate, loop inside it:\n"
        "    def closure():\n"
        "        for batch in micro_batches:\n"
        "            loss_fn(batch).backward()\n"
        "To discard them, call opt.zero_grad() first. With a GradScaler, use "
        "acss.measure(opt, closure, scaler) and then scaler.step(opt)."
    )


def missing_loss() -> RuntimeError:
    return RuntimeError(
        "This step-size rule needs the loss: pass step() or acss.measure() a closure that returns "
        "it. Under Lightning add acss.lightning.ProbeCallback(); with Hugging Face use "
        "acss.transformers.Trainer."
    )


def no_backward_pass() -> RuntimeError:
    return RuntimeError(
        "The closure returned a loss but ran no backward pass, so there is no gradient. Call "
        "loss.backward() in it."
    )


def does_not_repeat(difference: float | None) -> RuntimeError:
    found = "no gradient" if difference is None else f"a gradient that differs by {difference:.1%}"
    return RuntimeError(
        f"The closure does not repeat: called again at the same weights, it gave {found}. A probe "
        "needs the same function twice, so nothing was updated. The likely causes:\n"
        "- It takes the next batch, or reads a generator or iterator that is then spent. Fetch the "
        "batch outside it, and put micro-batches in a list.\n"
        "- It carries a value, such as a hidden state, in a variable. Keep that in a module's "
        "attribute, or update it after step().\n"
        "- It changes something that cannot be observed, such as a NumPy generator, a dict or a "
        "cache object. Name that when you make the optimizer: restore=[rng, cache].\n"
        "- It draws from a global generator that another thread draws from too. Give one of them "
        "its own."
    )


def cannot_rehearse() -> RuntimeError:
    return RuntimeError(
        "To see what compiled code changes, acss runs the closure without compilation now and "
        "then, and that failed with the error above. Nothing was updated. Name what the closure "
        "changes when you make the optimizer instead: restore=[model]."
    )
