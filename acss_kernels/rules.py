"""What ties each update rule of csrc/rules.h to its torch.optim namesake."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from acss_kernels.layout import NO_FORMAT, SLOTS, WIDE, Column, Format, field_names
from acss_kernels.native import extension

Settings = Mapping[str, Any]  # a parameter group, or a constructor's keyword arguments
_COMMON_OPTIONS = ("sign", "weight_decay", "decoupled_decay")
_STATE_FORMATS = {
    torch.float32: Format.FLOAT32,
    torch.bfloat16: Format.BFLOAT16,
    torch.int8: Format.INT8,
}


@dataclass(frozen=True)
class UpdateRule:
    name: str
    namesake: type[torch.optim.Optimizer]
    read_options: Callable[[Settings], tuple[Any, ...]]  # in the order of the rule's Options
    state_keys: tuple[str, ...]  # in the order of its State
    # How far a steady gradient of a given size moves a weight on a given step, per unit of lr.
    # The size may be a tensor.
    speed: Callable[[Settings, Any, int], Any] = lambda settings, g, step: 1.0
    is_adaptive: bool = True  # whether each element's step is scaled by its own gradients
    shows_step: bool = True  # whether the namesake's state has a "step"
    takes_sparse: bool = False

    @cached_property
    def index(self) -> int:
        return [name for name, *_ in extension.RULES].index(self.name)

    @cached_property
    def option_names(self) -> list[str]:
        return [*_COMMON_OPTIONS, *field_names(extension.RULES[self.index][1])]

    @cached_property
    def keys(self) -> dict[int, str]:
        """The state key of each column that the rule may use."""
        product = {Column.MU_PRODUCT: "mu_product"} if self.name == "nadam" else {}
        slots = dict(zip(SLOTS, self.state_keys, strict=False))
        return {
            Column.STEP: "step",
            **product,
            **slots,
            Column.SCALES: "scales",
            Column.LOW_BITS: "low_bits",
        }

    @cached_property
    def coded_keys(self) -> dict[int, str]:
        """8-bit tensors have keys of their own, so that no other loader takes them for values."""
        slots = SLOTS[: extension.CODED_SLOTS]
        codes = {slot: f"{key}_codes" for slot, key in zip(slots, self.state_keys, strict=False)}
        return codes | {Column.LOW_BITS: "low_byte"}

    def options(self, settings: Settings) -> tuple[float, ...]:
        sign, decay = -1.0 if settings["maximize"] else 1.0, settings["weight_decay"]
        if settings.get("decoupled_weight_decay"):
            return (sign, 0.0, decay, *self.read_options(settings))
        return (sign, decay, 0.0, *self.read_options(settings))

    def state_format(self, settings: Settings) -> int:
        """What the group's `state_dtype` asks for. It raises if that cannot be accurate."""
        dtype, is_centered = settings.get("state_dtype"), settings.get("centered")
        if dtype is None:
            return WIDE if is_centered else NO_FORMAT
        if not isinstance(dtype, torch.dtype) or dtype not in _STATE_FORMATS:
            raise ValueError(
                "state_dtype must be None, torch.float32, torch.bfloat16 or torch.int8, "
                f"not {dtype!r}"
            )
        if is_centered and dtype != torch.float32:
            raise ValueError(
                f"centered=True cannot have state_dtype={dtype}: its variance is the difference of "
                "two averages, which rounding would wipe out"
            )
        if settings.get("amsgrad") and dtype == torch.int8:
            raise ValueError(
                "amsgrad=True cannot have state_dtype=torch.int8: its maximum would keep the "
                "highest rounding error, and shorten every step. torch.bfloat16 works"
            )
        return _STATE_FORMATS[dtype]

    def is_square(self, column: int) -> bool:
        return bool(extension.SQUARES[self.index] >> SLOTS.index(column) & 1)

    def initial_value(self, column: int, settings: Settings) -> float:
        if self.keys[column] == "sum":
            return settings["initial_accumulator_value"]
        return 1 if column == Column.MU_PRODUCT else 0

    def completed(self, settings: Settings) -> Settings:
        """The namesake fills in its defaults, and refuses what it would refuse."""
        own = {key: value for key, value in settings.items() if key != "state_dtype"}
        return {**settings, **self.namesake([torch.zeros(0)], **own).defaults}


def _sgd_speed(s: Settings, g: Any, step: int) -> Any:
    return g * max(1 - s["dampening"], 0.01) * _momentum_gain(s) if s["momentum"] else g


def _momentum_gain(s: Settings) -> float:
    return 1 / max(1 - s["momentum"], 0.001)


def _adagrad_speed(s: Settings, g: Any, step: int) -> Any:
    squares = s["initial_accumulator_value"] + step * g * g
    return g / squares**0.5 / (1 + (step - 1) * s["lr_decay"])


def _rmsprop_speed(s: Settings, g: Any, step: int) -> float:
    return _momentum_gain(s) / max(1 - s["alpha"] ** step, 1e-6) ** 0.5


def _adadelta_speed(s: Settings, g: Any, step: int) -> Any:
    """That of its first step, which later ones stay near."""
    return g * (s["eps"] / ((1 - s["rho"]) * g * g + s["eps"])) ** 0.5


SGD = UpdateRule(
    "sgd",
    torch.optim.SGD,
    lambda s: (s["momentum"], s["dampening"], s["nesterov"]),
    ("momentum_buffer",),
    _sgd_speed,
    is_adaptive=False,
    shows_step=False,
    takes_sparse=True,
)
ADAGRAD = UpdateRule(
    "adagrad",
    torch.optim.Adagrad,
    lambda s: (s["lr_decay"], s["eps"]),
    ("sum",),
    _adagrad_speed,
    takes_sparse=True,
)
RMSPROP = UpdateRule(
    "rmsprop",
    torch.optim.RMSprop,
    lambda s: (s["alpha"], s["eps"], s["momentum"], s["centered"]),
    ("square_avg", "momentum_buffer", "grad_avg"),
    _rmsprop_speed,
)
ADADELTA = UpdateRule(
    "adadelta",
    torch.optim.Adadelta,
    lambda s: (s["rho"], s["eps"]),
    ("square_avg", "acc_delta"),
    _adadelta_speed,
)
ADAM = UpdateRule(
    "adam",
    torch.optim.Adam,
    lambda s: (*s["betas"], s["eps"], s["amsgrad"]),
    ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
)
NADAM = UpdateRule(
    "nadam",
    torch.optim.NAdam,
    lambda s: (*s["betas"], s["eps"], s["momentum_decay"]),
    ("exp_avg", "exp_avg_sq"),
)
RULES = {rule.name: rule for rule in (SGD, ADAGRAD, RMSPROP, ADADELTA, ADAM, NADAM)}


def rule_named(name: str) -> UpdateRule:
    if name not in RULES:
        raise ValueError(f"rule must be one of {', '.join(RULES)}, not {name!r}")
    return RULES[name]


def rule_options(rule: str, **settings: Any) -> list[float]:
    """The ops' `options` argument, from the keyword arguments of the rule's torch.optim class."""
    if "lr" in settings:
        raise ValueError("lr is an argument of the op, not one of its options")
    spec = rule_named(rule)
    return [float(value) for value in spec.options(spec.completed(settings))]
