"""The optimizer classes. Each takes its namesake's arguments and checks, but not its step."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from acss.optimizer import FusedOptimizer, StepSizeArgument
from acss_kernels import rules


def _arguments(given: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from its `locals()`."""
    return {name: value for name, value in given.items() if name not in ("self", "__class__")}


class SGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD` (HeavyBall and NAG too), with the keywords of `FusedOptimizer`."""

    update_rule = rules.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        step_size: StepSizeArgument = "default",
        state_dtype: torch.dtype | None = None,
        backend: str | None = None,
        restore: Iterable[object] = (),
    ) -> None:
        super().__init__(**_arguments(locals()))


class Adagrad(FusedOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, with the keywords of `FusedOptimizer`."""

    update_rule = rules.ADAGRAD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        step_size: StepSizeArgument = "default",
        state_dtype: torch.dtype | None = None,
        backend: str | None = None,
        restore: Iterable[object] = (),
    ) -> None:
        super().__init__(**_arguments(locals()))


class RMSprop(FusedOptimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, with the keywords of `FusedOptimizer`."""

    update_rule = rules.RMSPROP

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        step_size: StepSizeArgument = "default",
        state_dtype: torch.dtype | None = None,
        backend: str | None = None,
        restore: Iterable[object] = (),
    ) -> None:
        super().__init__(**_arguments(locals()))


class Adadelta(FusedOptimizer, torch.optim.Adadelta):
    """`torch.optim.Adadelta`, with the keywords of `FusedOptimizer`."""

    update_rule = rules.ADADELTA

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        step_size: StepSizeArgument = "default",
        state_dtype: torch.dtype | None = None,
        backend: str | None = None,
        restore: Iterable[object] = (),
    ) -> None:
        super().__init__(**_arguments(locals()))


class Adam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` (AMSGrad too), with the keywords of `FusedOptimizer`."""

    update_rule = rules.ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        step_size: StepSizeArgument = "default",
        state_dtype: torch.dtype | None = None,
        backend: str | None = None,
        restore: Iterable[object] = (),
    ) -> None:
        super().__init__(**_arguments(locals()))


class AdamW(FusedOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW`, with the keywords of `FusedOptimizer`."""

    update_rule = rules.ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        step_size: StepSizeArgument = "default",
        state_dtype: torch.dtype | None = None,
        backend: str | None = None,
        restore: Iterable[object] = (),
    ) -> None:
        super().__init__(**_arguments(locals()))


class NAdam(FusedOptimizer, torch.optim.NAdam):
    """`torch.optim.NAdam` (NAdamW too), with the keywords of `FusedOptimizer`."""

    update_rule = rules.NADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.002,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 0.004,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        step_size: StepSizeArgument = "default",
        state_dtype: torch.dtype | None = None,
        backend: str | None = None,
        restore: Iterable[object] = (),
    ) -> None:
        super().__init__(**_arguments(locals()))
