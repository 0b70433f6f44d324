"""The kernels in plain torch for any device: one tensor at a time, with scalars on the host."""

import math
from typing import Any

import torch
from torch import Tensor

from acss_kernels import table as t
from acss_kernels.backends import reference_rules, reference_storage
from acss_kernels.native import extension
from acss_kernels.table import Group, Launch, Operands

_SLICE = 1 << 22  # elements widened to float64 at a time


@torch.no_grad()
def run(
    operands: Operands, table: Any, launch: Launch, device: torch.device, sums: bool, apply: bool
) -> None:
    groups = operands.row_groups()
    rows = [dict(operands.cells(row, group)) for row, group in enumerate(groups)]
    if sums:
        assert launch.sums is not None
        launch.sums.zero_()
        for cells, out in zip(rows, launch.sums, strict=False):
            _add_sums(cells, launch.paired, out)
        launch.sums[-1] = launch.sums[:-1].sum(0)
    if not apply:
        return
    all_sums = [[0.0] * 3] if launch.sums is None else launch.sums.tolist()
    grad_scale, lr_scale = (
        1.0 if s is None else float(s) for s in (launch.grad_scale, launch.lr_scale)
    )
    is_finite = math.isfinite(all_sums[-1][0] + all_sums[-1][1] + grad_scale + lr_scale)
    if launch.max_norm:
        grad_scale *= min(1, launch.max_norm / (math.sqrt(all_sums[-1][0]) + 1e-6))
    for row, (cells, group) in enumerate(zip(rows, groups, strict=True)):
        if t.GRAD not in cells:
            continue
        if launch.from_saved:
            cells[t.PARAM].copy_(cells[t.SAVED])
        elif launch.mode == t.PROBE:
            cells[t.SAVED].copy_(cells[t.PARAM])
        if is_finite and launch.mode != t.RESTORE:
            a, b, _ = all_sums[row if launch.ratio.per_tensor else -1]
            _advance(cells, group, launch, grad_scale * _gain(a, b, launch.ratio), lr_scale)
    if launch.mode == t.UPDATE and launch.stats is not None:
        _record(launch, launch.stats, all_sums[-1], _lr(operands.groups[0]) * lr_scale, is_finite)


def _add_sums(cells: dict[int, Tensor], paired: bool, out: Tensor) -> None:
    flat = {c: cells[c].reshape(-1) for c in (t.GRAD, t.PROBE_GRAD) if c in cells}
    for at in range(0, max(map(len, flat.values()), default=0), _SLICE):
        wide = {c: x[at : at + _SLICE].to(out.device).double() for c, x in flat.items()}
        g = wide.get(t.GRAD, out.new_zeros(()))
        out[0] += (g * g).sum()
        if paired:
            change = g - wide.get(t.PROBE_GRAD, 0)
            out[1] += (change * change).sum()
            out[2] += (g * change).sum()


def _capped_ratio(a: float, b: float, r_max: float) -> float:
    return min(r_max, math.sqrt(a) / math.sqrt(b)) if b > 0 else r_max


def _gain(a: float, b: float, ratio: t.Ratio) -> float:
    if not ratio.r_max:
        return 1.0
    if a <= 0:
        return 0.0
    return _capped_ratio(a, b, ratio.r_max) / (math.sqrt(a) if ratio.normalize else 1)


def _lr(group: Group) -> float:
    return group.values[0] * (1 if group.lr_factor is None else float(group.lr_factor))


def _advance(
    cells: dict[int, Tensor], group: Group, launch: Launch, gain: float, lr_scale: float
) -> None:
    param, lr = cells[t.PARAM], _lr(group) * lr_scale
    # A plain probe gives only the sign: it is SGD with every other option at zero.
    values = group.values[1:] if len(group.values) > 2 else (group.values[1], 0, 0, 0, 0, 0)
    sign, decay, decoupled, *options = map(float, values)
    real = torch.promote_types(param.dtype, torch.float32)
    w = reference_storage.join(param, cells[t.LOW_BITS]) if t.LOW_BITS in cells else param.to(real)
    # Two factors, because 1/‖g‖ alone can leave float32's range.
    prescale = 2.0**64 if abs(gain) > 2.0**100 else 2.0**-64 if abs(gain) < 2.0**-100 else 1.0
    g = cells[t.GRAD].to(real) * prescale * (sign * gain / prescale)
    if decay:
        g = g + decay * w
    state = [cells[slot].to(real) if slot in cells else w.new_zeros(()) for slot in t.SLOTS]
    step = float(cells[t.STEP]) + 1 if t.STEP in cells else 2
    carry = float(cells.get(t.CARRY, 1))
    rule = getattr(reference_rules, extension.RULES[launch.rule])
    direction, carry = rule(g, state, step, carry, *options)
    moved = (1 - lr * decoupled) * w - lr * direction
    narrowed = reference_storage.narrow(moved, param.dtype)
    if launch.mode == t.PROBE:
        param.copy_(torch.where(moved.isfinite(), narrowed, param))
        return
    param.copy_(narrowed)
    if t.LOW_BITS in cells:
        cells[t.LOW_BITS].copy_(reference_storage.low_bits(moved, narrowed))
    for slot, value in zip(t.SLOTS, state, strict=True):
        if slot in cells:
            if param.dtype in t.HALF_DTYPES:
                value = reference_storage.round_to_bfloat16(value, int(step) * 40503 & 0xFFFF)
            cells[slot].copy_(value)
    for column, count in ((t.STEP, step), (t.CARRY, carry)):
        if column in cells:
            cells[column].fill_(count)


def _record(launch: Launch, stats: Tensor, total: list[float], lr: float, is_finite: bool) -> None:
    stats[t.SKIPPED] += not is_finite
    stats[t.SKIP_STREAK] = 0 if is_finite else stats[t.SKIP_STREAK] + 1
    stats[t.LR] = lr
    if launch.sums is None:
        return
    stats[t.GRAD_NORM] = math.sqrt(total[0])
    if launch.paired:
        stats[t.GRAD_CHANGE] = math.sqrt(total[1])
        if is_finite:
            stats[t.RATIO] = ratio = _capped_ratio(
                total[0], total[1], launch.ratio.r_max or math.inf
            )
            stats[t.CAPPED] += 0 < launch.ratio.r_max == ratio
