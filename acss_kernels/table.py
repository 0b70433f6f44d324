"""What a kernel call consists of. The numbering follows csrc/table.h."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

COLUMN_NAMES = (
    *("params", "grads", "probe_grads", "saved", "low_bits"),
    *("state", "state", "state", "state (step)", "state (running product)"),
)
PARAM, GRAD, PROBE_GRAD, SAVED, LOW_BITS, STATE0, STATE1, STATE2, STEP, CARRY = range(10)
SLOTS = (STATE0, STATE1, STATE2)
UPDATE, PROBE, RESTORE = range(3)
STATS = 7
GRAD_NORM, GRAD_CHANGE, RATIO, LR, CAPPED, SKIPPED, SKIP_STREAK = range(STATS)
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
HALF_DTYPES = DTYPES[2:]
CPU = torch.device("cpu")


def mask(*columns: int) -> int:
    return sum(1 << column for column in columns)


WEIGHT_COLUMNS = mask(PARAM, SAVED)
_UPDATED_COLUMNS = mask(PARAM, LOW_BITS, *SLOTS, STEP, CARRY)


def column_dtype(column: int, param_dtype: torch.dtype) -> torch.dtype:
    if column == LOW_BITS:
        return torch.int16
    if column == STEP:
        return torch.float32
    if column == CARRY:
        return torch.promote_types(param_dtype.to_real(), torch.float32)
    return torch.bfloat16 if column in SLOTS and param_dtype == torch.float16 else param_dtype


def scalar_device(device: torch.device) -> torch.device:
    """Where the float64 scalars of a device's tensors live: MPS has no float64."""
    return CPU if device.type == "mps" else device


class Group(NamedTuple):
    """A run of rows with the same options."""

    size: int
    used: int  # mask of the columns that its rule touches
    values: tuple[float, ...]  # lr, then the rule's options
    lr_address: int = 0
    lr_dtype: int = 0
    lr_factor: Tensor | None = None  # multiplies lr without leaving the device


def make_group(size: int, used: int, lr: float | Tensor, options: Sequence[float]) -> Group:
    if isinstance(lr, Tensor):
        if lr.numel() != 1:
            raise ValueError(f"lr must have one element, not shape {tuple(lr.shape)}")
        if not lr.is_cpu:
            return Group(size, used, (1.0, *options), lr_factor=lr.detach())
        lr = float(lr.detach())
    if lr - lr != 0:
        raise ValueError(f"lr must be finite, not {lr}")
    return Group(size, used, (lr, *options))


@dataclass(slots=True)
class Operands:
    """A list (or None) per column, with an entry per row. A row without gradients is left alone."""

    columns: list[Any]
    groups: list[Group]
    # The owner's chance to create or convert its own tensors in the rows that do not fit.
    repair: Callable[["Operands", Sequence[int]], None] | None = None
    takes_sparse: bool = True

    def __len__(self) -> int:
        return len(self.columns[GRAD])

    def lead(self, row: int) -> Tensor | None:
        grad, probe_grads = self.columns[GRAD][row], self.columns[PROBE_GRAD]
        return probe_grads[row] if grad is None and probe_grads else grad

    def row_groups(self) -> list[Group]:
        return [group for group in self.groups for _ in range(group.size)]

    def cells(self, row: int, group: Group) -> Iterator[tuple[int, Any]]:
        """The (column, entry) pairs that a kernel touches in this row."""
        grad = self.columns[GRAD][row]
        for column, entries in enumerate(self.columns):
            if entries is None:
                continue
            if column in (GRAD, PROBE_GRAD):
                touched = entries[row] is not None
            else:
                touched = grad is not None and bool(group.used >> column & 1)
            if touched and (column != LOW_BITS or grad.dtype in HALF_DTYPES):
                yield column, entries[row]


class Ratio(NamedTuple):
    """Scale g by min(r_max, ‖g‖/‖g − g′‖), and by 1/‖g‖ if `normalize`."""

    r_max: float = 0.0  # 0: no ratio
    normalize: bool = False
    per_tensor: bool = False


@dataclass(slots=True)
class Launch:
    rule: int = 0
    mode: int = UPDATE
    from_saved: bool = False  # the weights are in SAVED, and PARAM holds a probe's point
    paired: bool = False  # the sums come from a g′ too
    ratio: Ratio = field(default=Ratio())
    # The tensors are contiguous float64. A non-finite total or factor skips the step.
    sums: Tensor | None = None  # (Σg², Σ(g − g′)², Σg(g − g′)) per row, the total last
    grad_scale: Tensor | None = None
    lr_scale: Tensor | None = None
    stats: Tensor | None = None
    max_norm: float = 0.0  # clips g as clip_grad_norm_ does, and needs sums; 0: no clipping

    @property
    def written(self) -> int:
        return _UPDATED_COLUMNS if self.mode == UPDATE else WEIGHT_COLUMNS


def new_stats(device: torch.device) -> Tensor:
    stats = torch.zeros(STATS, dtype=torch.float64, device=scalar_device(device))
    stats[:CAPPED] = torch.nan
    return stats
