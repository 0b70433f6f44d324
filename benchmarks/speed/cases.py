"""One cell of a speed table: its tensors, our step, its peers and its floor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import acss
import acss_kernels
from benchmarks.optimizers import OPTIMIZERS
from benchmarks.speed import peers
from benchmarks.speed.shapes import MODELS, SHAPES, element_count
from benchmarks.speed.timing import Timed

STEP_SIZES = {
    "Curvature": acss.Curvature(),
    "None": None,
    "Normalized": acss.Normalized(),
    "Clipped": acss.Clipped(1.0),
    "Polyak": acss.Polyak(max_step=1e-3),
    "StronglyAdapted": acss.StronglyAdapted(),
    "AutoLR": acss.AutoLR(),
    "SharpnessAware": acss.SharpnessAware(),
    "Curvature, auto": acss.Curvature(probe_every="auto"),
}
LR = 1e-3


@dataclass(frozen=True)
class Case:
    shapes: str
    optimizer: str = "AdamW"
    step_size: str = "Curvature"
    dtype: torch.dtype = torch.float32
    interface: str = "closure"  # or "measure", "step", "op", "checkpoint"
    variation: str = ""  # or "groups", "channels-last", "fresh"
    device: str = "cpu"
    state_dtype: torch.dtype | None = None

    @property
    def elements(self) -> int:
        return element_count(self.shapes)

    @property
    def floor_bytes(self) -> float:
        """What the step must read and write, at the least."""
        word, state_dtype = self.dtype.itemsize, self.state_dtype
        low_bits = 0 if word > 2 else 1 if state_dtype == torch.int8 else 2
        kept = OPTIMIZERS[self.optimizer][2] * (state_dtype or self.dtype).itemsize + low_bits
        # In words, beside the update's three: the sums, and a probe's four.
        words = {"None": 0, "Curvature": 2 + 4, "StronglyAdapted": 3 + 4, "SharpnessAware": 1 + 4}
        extra = words.get(self.step_size, 1)
        if self.interface == "measure" and extra > 1:
            extra += 2 if self.step_size == "SharpnessAware" else 3  # the weights are restored
        moved = 0 if self.interface == "checkpoint" else (3 + extra) * word
        return (moved + 2 * kept) * self.elements

    def module(self) -> nn.Module:
        if self.shapes in MODELS:
            with torch.device(self.device):
                module = MODELS[self.shapes].build()
        else:
            pattern = torch.randn(1 << 16, generator=torch.Generator().manual_seed(0))
            sizes = [(shape, math.prod(shape)) for shape in SHAPES[self.shapes]]
            values = (pattern[:n].repeat(n // len(pattern) + 1)[:n].reshape(s) for s, n in sizes)
            module = nn.ParameterList(each.clone() for each in values)
        if self.variation == "channels-last":
            module = module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return module.to(self.device, self.dtype)

    @staticmethod
    def tensors(module: nn.Module) -> tuple[list[Any], list[Tensor], list[Tensor]]:
        """Parameters, g and g′. g′ = g/2 is a root for every rule that searches."""
        params = list(module.parameters())
        grads = [param.detach() * 0.01 + 1e-4 for param in params]
        return params, grads, [grad / 2 for grad in grads]

    def _groups(self, params: list[Tensor]) -> list[dict[str, Any]]:
        # At most 500 groups: torch.optim's constructor takes quadratic time over them.
        size = max(2, len(params) // 500) if self.variation == "groups" else len(params)
        return [{"params": params[at : at + size]} for at in range(0, len(params), size)]

    def _timed(
        self, make: Callable[[Any, nn.Module], Any], step: Callable[[Any, Timed], Any]
    ) -> Timed:
        params, grads, probe_grads = self.tensors(module := self.module())
        optimizer, loss = make(self._groups(params), module), torch.ones((), device=self.device)
        if self.step_size == "Curvature, auto":  # far above the cap, as at the paper's rate
            probe_grads = [grad * 0.999 for grad in grads]
        example = MODELS[self.shapes].example.to(self.device) if self.shapes in MODELS else None
        # As with newly allocated gradients, the addresses differ from the last step's.
        spares = [[g.clone() for g in grads], grads] if self.variation == "fresh" else None

        def closure() -> Tensor:
            if example is not None:
                with torch.no_grad():
                    module(example.to(self.dtype) if example.is_floating_point() else example)
            ready = probe_grads if getattr(optimizer, "probing", False) else grads
            if spares and ready is grads:
                spares.reverse()
                ready = spares[0]
            for param, grad in zip(params, ready, strict=True):
                param.grad = grad
            return loss

        optimizer.step(closure)
        # The first step has shown what the model changes, which every later probe puts back.
        example = None
        if self.interface == "checkpoint":
            return lambda: _save_and_load(optimizer)
        return lambda: step(optimizer, closure)

    def ours(self, backend: str | None = None) -> Timed:
        name, options, _ = OPTIMIZERS[self.optimizer]
        options = options | {"lr": LR, "step_size": STEP_SIZES[self.step_size], "backend": backend}
        options["state_dtype"] = self.state_dtype
        if self.interface == "op":
            return self._op(backend)
        steps = {
            "measure": lambda opt, closure: (acss.measure(opt, closure), opt.step()),
            "step": lambda opt, closure: opt.step(),
        }
        step = steps.get(self.interface, lambda opt, closure: opt.step(closure))
        timed = self._timed(lambda groups, _: getattr(acss, name)(groups, **options), step)
        if self.steps_per_call == 1:
            return timed
        # Their first 500 steps do more, which this leaves in the figure for large models.
        for _ in range(500 if self.elements < 5e6 else 0):
            timed()
        return lambda: [timed() for _ in range(self.steps_per_call)]

    @property
    def steps_per_call(self) -> int:
        """These rules do more on some steps than on others."""
        is_uneven = self.step_size in ("AutoLR", "Curvature, auto")
        return 16 if is_uneven and self.interface != "checkpoint" else 1

    def _op(self, backend: str | None) -> Timed:
        name, options, _ = OPTIMIZERS[self.optimizer]
        if name == "AdamW":
            options = {"weight_decay": 0.01, "decoupled_weight_decay": True}
        rule, lr = getattr(acss, name).update_rule.name, torch.tensor(LR)
        params, grads, probe_grads = self.tensors(self.module())
        state = acss_kernels.new_state(rule, params, state_dtype=self.state_dtype, **options)
        values = acss_kernels.rule_options(rule, **options)
        if self.step_size == "None":
            return lambda: torch.ops.acss.update(
                params, grads, state, [], rule, lr, values, backend=backend
            )
        saved = [torch.empty_like(param) for param in params]

        def step() -> None:
            torch.ops.acss.probe(params, grads, saved, lr, backend=backend)
            torch.ops.acss.step(
                params, grads, probe_grads, state, saved, rule, lr, values, backend=backend
            )

        return step

    def peer(self, mode: str, wrapper: type[peers.EagerAcss] = peers.ForeachAcss) -> Timed:
        """Stock PyTorch's version. AutoLR's peer is the plain optimizer; Polyak's normalizes."""
        name, options, _ = OPTIMIZERS[self.optimizer]
        rule = STEP_SIZES[self.step_size]
        probes = rule is not None and rule.probes and self.interface != "checkpoint"
        if self.step_size == "SharpnessAware":
            wrapper = peers.ForeachSam

        def make(groups: Any, module: nn.Module) -> Any:
            optimizer = peers.stock(name, groups, mode, lr=LR, **options)
            return wrapper(optimizer, list(module.buffers())) if probes else optimizer

        def step(optimizer: Any, closure: Timed) -> None:
            if probes:
                optimizer.step(closure)
                return
            if self.interface not in ("step", "op"):
                closure()
            if self.step_size not in ("None", "AutoLR"):
                params = [param for group in optimizer.param_groups for param in group["params"]]
                if self.step_size != "Clipped":
                    grads = [param.grad for param in params]
                    peers.scaled_step(optimizer, grads, 1 / peers.total_norm(grads))
                    return
                torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            optimizer.step()

        return self._timed(make, step)


def _save_and_load(optimizer: torch.optim.Optimizer) -> None:
    saved = optimizer.state_dict()
    if not isinstance(optimizer, acss.FusedOptimizer):  # torch.optim would share the tensors
        state = saved["state"].items()
        saved["state"] = {i: {key: value.clone() for key, value in s.items()} for i, s in state}
    optimizer.load_state_dict(saved)
