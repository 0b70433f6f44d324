"""What a call to the kernels consists of: its operands, and what to do with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from acss_kernels.layout import NO_FORMAT, Action, Column
from acss_kernels.native import extension
from acss_kernels.rules import UpdateRule

COLUMN_COUNT = len(Column)
_ARGUMENT_NAMES = {
    Column.PARAM: "params",
    Column.GRAD: "grads",
    Column.PROBE_GRAD: "probe_grads",
    Column.SAVED: "saved",
    Column.SCALES: "state (scales)",
    Column.STEP: "state (step)",
    Column.MU_PRODUCT: "state (mu_product)",
}


def argument_name(column: int) -> str:
    """As error messages call it."""
    return _ARGUMENT_NAMES.get(column, "state")


class Group(NamedTuple):
    """A run of rows with the same options."""

    size: int
    lr: float = 0.0
    options: tuple[float, ...] = ()
    state_format: int = NO_FORMAT
    lr_tensor: Tensor | None = None  # multiplies `lr` without leaving the device

    def state_columns(self, rule: UpdateRule, storage: int) -> list[int]:
        used = extension.update_columns(rule.index, self, storage)
        return [column for column in rule.keys if used >> column & 1]


def make_group(
    size: int, lr: float | Tensor, options: tuple[float, ...], state_format: int = NO_FORMAT
) -> Group:
    if isinstance(lr, Tensor):
        if lr.numel() != 1:
            raise ValueError(f"lr must have one element, not shape {tuple(lr.shape)}")
        if not lr.is_cpu:
            return Group(size, 1.0, options, state_format, lr.detach())
        lr = lr.item()
    if lr - lr != 0:
        raise ValueError(f"lr must be finite, not {lr}")
    return Group(size, lr, options, state_format)


@dataclass(slots=True)
class Operands:
    rule: UpdateRule
    columns: list[Any]  # for each Column, None or a list with a tensor or None for each row
    groups: list[Group]
    sparse_rows: Sequence[int] = ()  # where the gradient is a `SparseRows`

    def lead_column(self, row: int) -> int | None:
        """The operand that the row's others must be like. A row without gradients has none."""
        params, grads, probe_grads = self.columns[: Column.SAVED]
        if grads[row] is not None:
            return Column.GRAD if params is None else Column.PARAM
        return None if probe_grads is None or probe_grads[row] is None else Column.PROBE_GRAD

    def lead(self, row: int) -> Any:
        column = self.lead_column(row)
        return None if column is None else self.columns[column][row]

    def group_of(self, row: int) -> Group:
        for group in self.groups:
            if (row := row - group.size) < 0:
                break
        return group

    def editable(self) -> "Operands":
        columns = [None if column is None else list(column) for column in self.columns]
        return Operands(self.rule, columns, self.groups)


READ_SCALARS = ("sums", "measured", "grad_scale", "lr_scale")
WRITTEN_SCALARS = ("curvature", "probe_length", "status")


@dataclass(slots=True)
class Launch:
    """Its tensors are float64. A non-finite sum or scale skips the step.

    Sums have a row of (Σg², Σ(g − g′)², Σg(g − g′)) for each tensor and then their total, or the
    total alone.
    """

    action: int = Action.UPDATE
    from_saved: bool = False  # the weights are in SAVED, and PARAM holds a probe's point
    reduces: bool = False  # takes the sums first, and leaves them in `sums`
    sums: Tensor | None = None
    grad_scale: Tensor | None = None
    lr_scale: Tensor | None = None
    max_norm: float = 0.0  # clips g as clip_grad_norm_ does; 0 for no clipping

    # With an `r_max`, g is scaled by min(r_max, ‖g‖/‖g − g′‖), and by 1/‖g‖ if `normalize`.
    r_max: float = 0.0
    normalize: bool = False
    per_tensor: bool = False
    # The sums that the ratio comes from. A launch that reduces a g′ uses its own.
    measured: Tensor | None = None
    # 1/(lr·r), for each row of the sums if `per_tensor`. Written if `measured`, and else read.
    curvature: Tensor | None = None
    # A probe is stretched to this length, as a learning rate. The update that follows scales the
    # change back, and steers the length to where ‖g − g′‖/‖g‖ is `visible_change`.
    probe_length: Tensor | None = None
    visible_change: float = 0.0

    status: Tensor | None = None  # gets a Status record
    decides: bool = True  # False if the sums are all that is wanted

    # The plan fills these in.
    rule: int = 0
    paired: bool = False
    total_row: int = 0

    def writes(self, column: int) -> bool:
        if not self.decides or column in (Column.GRAD, Column.PROBE_GRAD):
            return False
        if column == Column.SAVED:
            return self.action == Action.PROBE and not self.from_saved
        return column == Column.PARAM or self.action == Action.UPDATE


@dataclass(slots=True)
class Job:
    """Checked operands on one device, as a backend gets them."""

    operands: Operands
    device: Any
    table: Any  # the native table, which they are bound to
    cache: dict[Any, Any]  # the backend's own, and kept between steps
