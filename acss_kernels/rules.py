"""Each update rule's options and state, in the order in which the kernels read them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from acss_kernels.native import extension
from acss_kernels.table import CARRY, LOW_BITS, SLOTS, STEP, WEIGHT_COLUMNS, mask

Settings = Mapping[str, Any]
COMMON_OPTIONS = 3  # the sign, then weight decay added to g, then weight decay applied to w


@dataclass(frozen=True)
class UpdateRule:
    name: str
    namesake: type[torch.optim.Optimizer]
    read_options: Callable[[Settings], tuple[Any, ...]]
    # State keys, each with the index of the option that turns it on (None: always on).
    slots: dict[str, int | None]
    carry: str | None = None
    # Without this, steps are counted only to start the first slot, and only while it is on.
    counts_steps: bool = True
    initial_value: str | None = None  # the setting that the first slot starts from
    takes_sparse: bool = False

    @cached_property
    def index(self) -> int:
        return extension.RULES.index(self.name)

    @cached_property
    def keys(self) -> dict[int, str]:
        """The state key of each column."""
        carry = {CARRY: self.carry} if self.carry else {}
        slots = dict(zip(SLOTS, self.slots, strict=False))
        return {STEP: "step", **carry, **slots, LOW_BITS: "low_bits"}

    @cached_property
    def defaults(self) -> Settings:
        return self.checked_settings({})

    def checked_settings(self, settings: Settings) -> Settings:
        """The namesake fills in its defaults and refuses what it would refuse."""
        return self.namesake([torch.zeros(0)], **settings).defaults

    def options(self, settings: Settings) -> tuple[float, ...]:
        sign, decay = -1.0 if settings["maximize"] else 1.0, settings["weight_decay"]
        if settings.get("decoupled_weight_decay"):
            return (sign, 0.0, decay, *self.read_options(settings))
        return (sign, decay, 0.0, *self.read_options(settings))

    def used_columns(self, options: Sequence[float]) -> int:
        used, switched = self._column_masks
        for option, columns in switched:
            if options[option]:
                used |= columns
        return used

    @cached_property
    def _column_masks(self) -> tuple[int, list[tuple[int, int]]]:
        always = WEIGHT_COLUMNS | mask(LOW_BITS) | self.counts_steps << STEP
        always |= (self.carry is not None) << CARRY
        switched = []
        for column, switch in zip(SLOTS, self.slots.values(), strict=False):
            if switch is None:
                always |= mask(column)
            else:
                switched.append((COMMON_OPTIONS + switch, mask(column, STEP)))
        return always, switched


SGD = UpdateRule(
    "sgd",
    torch.optim.SGD,
    lambda s: (s["momentum"], s["dampening"], s["nesterov"]),
    {"momentum_buffer": 0},
    counts_steps=False,
    takes_sparse=True,
)
ADAGRAD = UpdateRule(
    "adagrad",
    torch.optim.Adagrad,
    lambda s: (s["lr_decay"], s["eps"]),
    {"sum": None},
    initial_value="initial_accumulator_value",
    takes_sparse=True,
)
RMSPROP = UpdateRule(
    "rmsprop",
    torch.optim.RMSprop,
    lambda s: (s["alpha"], s["eps"], s["momentum"], s["centered"]),
    {"square_avg": None, "momentum_buffer": 2, "grad_avg": 3},
)
ADADELTA = UpdateRule(
    "adadelta",
    torch.optim.Adadelta,
    lambda s: (s["rho"], s["eps"]),
    {"square_avg": None, "acc_delta": None},
)
ADAM = UpdateRule(
    "adam",
    torch.optim.Adam,
    lambda s: (*s["betas"], s["eps"], s["amsgrad"]),
    {"exp_avg": None, "exp_avg_sq": None, "max_exp_avg_sq": 3},
)
NADAM = UpdateRule(
    "nadam",
    torch.optim.NAdam,
    lambda s: (*s["betas"], s["eps"], s["momentum_decay"]),
    {"exp_avg": None, "exp_avg_sq": None},
    carry="mu_product",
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
    return [float(value) for value in spec.options(spec.checked_settings(settings))]
