"""The same step in stock PyTorch, each way written to be as fast as it can be."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

R_MAX, RHO = 10.0, 0.05
Closure = Callable[[], Any]


def stock(name: str, groups: Any, mode: str, **options: Any) -> torch.optim.Optimizer:
    """`mode` is "loop", "foreach" or "fused"."""
    flags = {"fused": True} if mode == "fused" else {"foreach": mode == "foreach"}
    return getattr(torch.optim, name)(groups, **options, **flags)


def fastest_modes(name: str, device: torch.device) -> list[str]:
    is_fused = name in ("SGD", "Adam", "AdamW") or (name == "Adagrad" and device.type == "cpu")
    return ["fused"] * is_fused + ["foreach"] + ["loop"] * (device.type == "cpu")


def _scale(norm: Tensor, change: Tensor) -> Tensor:
    return (norm / change).clamp(max=R_MAX) / norm


class EagerAcss:
    """ACSS around a torch.optim optimizer, one tensor at a time."""

    def __init__(self, optimizer: torch.optim.Optimizer, buffers: Sequence[Tensor] = ()) -> None:
        self.optimizer = optimizer
        self.params = [param for group in optimizer.param_groups for param in group["params"]]
        self.buffers = sorted(buffers, key=lambda buffer: str(buffer.dtype))
        self.kept = [buffer.clone() for buffer in self.buffers]
        self.probing = False

    @property
    def lr(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def zero_grad(self) -> None:
        for param in self.params:
            param.grad = None

    def evaluate(self, closure: Closure, probing: bool) -> tuple[Any, list[Any]]:
        self.zero_grad()
        self.probing = probing
        with torch.enable_grad():
            loss = closure()
        return loss, [param.grad for param in self.params]

    @torch.no_grad()
    def step(self, closure: Closure) -> Any:
        loss, grads = self.evaluate(closure, probing=False)
        self.probe(grads)
        self.copy(self.kept, self.buffers)  # or norm layers would count the probe's batch too
        probe_grads = self.evaluate(closure, probing=True)[1]
        self.copy(self.buffers, self.kept)
        self.update(grads, probe_grads)
        return loss

    def copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    def probe(self, grads: list[Tensor]) -> None:
        self.saved = [param.clone() for param in self.params]
        for param, grad in zip(self.params, grads, strict=True):
            param.add_(grad, alpha=-self.lr)

    def update(self, grads: list[Tensor], probe_grads: list[Tensor]) -> None:
        norms = torch.stack([grad.norm() for grad in grads])
        changes = torch.stack([(g - h).norm() for g, h in zip(grads, probe_grads, strict=True)])
        scale = _scale(norms.norm(), changes.norm())
        for param, saved, grad in zip(self.params, self.saved, grads, strict=True):
            param.copy_(saved)
            param.grad = grad.mul_(scale)
        self.saved = []
        self.optimizer.step()


class ForeachAcss(EagerAcss):
    """No allocations, in-place foreach ops, and the scale folded into a fused optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer, buffers: Sequence[Tensor] = ()) -> None:
        super().__init__(optimizer, buffers)
        self.saved = [torch.empty_like(param) for param in self.params]
        # On a GPU, a list with several dtypes would be copied one tensor at a time.
        dtypes = [buffer.dtype for buffer in self.buffers]
        self.runs = [slice(dtypes.index(t), dtypes.index(t) + dtypes.count(t)) for t in set(dtypes)]

    def copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        for run in self.runs:
            torch._foreach_copy_(targets[run], sources[run])

    def probe(self, grads: list[Tensor]) -> None:
        torch._foreach_copy_(self.saved, self.params)
        torch._foreach_add_(self.params, grads, alpha=-self.lr)

    def update(self, grads: list[Tensor], probe_grads: list[Tensor]) -> None:
        torch._foreach_sub_(probe_grads, grads)
        scale = _scale(total_norm(grads), total_norm(probe_grads))
        torch._foreach_copy_(self.params, self.saved)
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = grad
        scaled_step(self.optimizer, grads, scale)


class ForeachSam(ForeachAcss):
    """SAM with a copy of the weights, since subtracting the move again would not restore them."""

    def probe(self, grads: list[Tensor]) -> None:
        torch._foreach_copy_(self.saved, self.params)
        scale = RHO / (total_norm(grads) + 1e-12)
        if scale.is_cpu:  # it can be read without waiting, which spares a sweep that scales g
            torch._foreach_add_(self.params, grads, alpha=scale.item())
        else:
            torch._foreach_mul_(grads, scale)
            torch._foreach_add_(self.params, grads)

    def update(self, grads: list[Tensor], probe_grads: list[Tensor]) -> None:
        torch._foreach_copy_(self.params, self.saved)
        self.optimizer.step()


def total_norm(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors)).norm()


def scaled_step(optimizer: Any, grads: list[Tensor], scale: Tensor) -> None:
    if optimizer.defaults.get("fused"):
        optimizer.grad_scale = scale.float().reciprocal()
    else:
        torch._foreach_mul_(grads, scale)
    optimizer.step()


class CompiledAcss(ForeachAcss):
    """Plain SGD or AdamW as two compiled functions, one on each side of the second evaluation."""

    def __init__(self, optimizer: torch.optim.Optimizer, buffers: Sequence[Tensor] = ()) -> None:
        super().__init__(optimizer, buffers)
        is_adam = isinstance(optimizer, torch.optim.AdamW)
        self.weights = [param.detach() for param in self.params]
        self.moments = [(torch.zeros_like(w), torch.zeros_like(w)) for w in self.weights if is_adam]
        self.count = torch.zeros((), device=self.weights[0].device)
        torch.compiler.reset()
        self.probe = torch.compile(self._probe, fullgraph=True, dynamic=False)  # type: ignore[method-assign]
        self.update = torch.compile(self._update, fullgraph=True, dynamic=False)  # type: ignore[method-assign]
        self.settings = dict(optimizer.defaults)

    def _probe(self, grads: list[Tensor]) -> None:
        for weight, saved, grad in zip(self.weights, self.saved, grads, strict=True):
            saved.copy_(weight)
            weight.sub_(self.settings["lr"] * grad)

    def _update(self, grads: list[Tensor], probe_grads: list[Tensor]) -> None:
        a = torch.stack([grad.square().sum() for grad in grads]).sum()
        b = torch.stack(
            [(g - h).square().sum() for g, h in zip(grads, probe_grads, strict=True)]
        ).sum()
        scale, lr = _scale(a.sqrt(), b.sqrt()), self.settings["lr"]
        if not self.moments:
            for weight, saved, grad in zip(self.weights, self.saved, grads, strict=True):
                weight.copy_(saved - lr * scale * grad)
            return
        beta1, beta2 = self.settings["betas"]
        self.count += 1
        rate, unbias = lr / (1 - beta1**self.count), (1 - beta2**self.count).rsqrt()
        shrink = 1 - lr * self.settings["weight_decay"]
        for weight, saved, grad, (m, v) in zip(
            self.weights, self.saved, grads, self.moments, strict=True
        ):
            m.lerp_(scale * grad, 1 - beta1)
            v.lerp_((scale * grad).square(), 1 - beta2)
            weight.copy_(shrink * saved - rate * m / (v.sqrt() * unbias + self.settings["eps"]))
