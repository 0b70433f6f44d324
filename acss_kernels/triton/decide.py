"""csrc/decide.h in Triton, for GPUs without the CUDA build. That file has the reasons.

One program does it all, with a lane for each row. Lanes beyond the last row repeat it, and store
nothing.
"""

import triton
import triton.language as tl

from acss_kernels.native import extension
from acss_kernels.triton import layout
from acss_kernels.triton.codecs import is_finite
from acss_kernels.triton.layout import (
    ACTION,
    COLUMN,
    FORMAT,
    FORMATS,
    GROUP,
    LAUNCH,
    ROW,
    ROW_STEP,
    STATUS,
    T,
    real_at,
    reals_at,
)

_LONGEST_PROBE = tl.constexpr(extension.LONGEST_PROBE)
_LANES = tl.constexpr(256)


@triton.jit
def _is_set(word: T) -> T:
    return tl.load(word) != 0


@triton.jit
def _optional(word: T, at: T, other: tl.constexpr) -> T:
    """An entry of the float64 array that the word points to, or `other` if it is null."""
    return tl.load(reals_at(word) + at, mask=tl.load(word) + at * 0 != 0, other=other)


@triton.jit
def _read_real(address: T, kind: T) -> T:
    """A float32 or a float64, or 1 for a null address."""
    is_wide, is_single = kind == FORMAT.float64, kind != FORMAT.float64
    wide = tl.load(address.to(tl.pointer_type(tl.float64)), (address != 0) & is_wide, other=1)
    single = tl.load(address.to(tl.pointer_type(tl.float32)), (address != 0) & is_single, other=1)
    return wide * single.to(tl.float64)


@triton.jit
def _group_at(launch: T, index: T) -> T:
    return launch + LAUNCH.words + index * GROUP.words


@triton.jit
def _learning_rate(group: T) -> T:
    factor = _read_real(tl.load(group + GROUP.lr_tensor), tl.load(group + GROUP.lr_format))
    return real_at(group + GROUP.lr) * factor


@triton.jit
def _total_sums(launch: T) -> None:
    row_count, sums = tl.load(launch + LAUNCH.row_count), reals_at(launch + LAUNCH.sums)
    length = layout.run_length(tl.load(launch + LAUNCH.chunk_count))
    partials, which = reals_at(launch + LAUNCH.partials), tl.arange(0, 4)
    total, first = tl.zeros((4,), tl.float64), row_count * 0
    while first < row_count:
        lanes = first + tl.arange(0, 16)
        r = tl.minimum(lanes, row_count - 1)
        row = layout.row_at(launch, r)
        block = tl.load(row + ROW.first_chunk) // length
        last = tl.where(lanes < row_count, (layout.end_of(row) - 1) // length, -1)
        own = tl.zeros((16, 32, 4), tl.float64)  # rows, blocks, and the three sums
        while tl.max(last - block) >= 0:
            blocks = block[:, None, None] + tl.arange(0, 32)[None, :, None]
            at = 3 * (blocks + r[:, None, None]) + which[None, None, :]
            is_own = (blocks <= last[:, None, None]) & (which[None, None, :] < 3)
            own += tl.load(partials + at, mask=is_own, other=0)
            block += 32
        of_rows = tl.sum(own, 1)
        place = 3 * tl.load(row + ROW.index)[:, None] + which[None, :]
        tl.store(sums + place, of_rows, mask=(lanes[:, None] < row_count) & (which[None, :] < 3))
        total += tl.sum(of_rows, 0)
        first += 16
    tl.store(sums + 3 * tl.load(launch + LAUNCH.total_row) + which, total, mask=which < 3)


@triton.jit
def _read_sums(launch: T, row: T, highest_lr: T, stretch: T) -> tl.tuple:
    """‖g‖, ‖g − g′‖, the ratio and the gain."""
    a, r_max = _optional(launch + LAUNCH.sums, 3 * row, 0), real_at(launch + LAUNCH.r_max)
    own = row * tl.load(launch + LAUNCH.per_tensor)
    measured_a = _optional(launch + LAUNCH.measured, 3 * own, 0)
    measured_b = _optional(launch + LAUNCH.measured, 3 * own + 1, 0)
    held = _optional(launch + LAUNCH.curvature, own, 0)
    norm, change = tl.sqrt(a), tl.sqrt(measured_b) / stretch
    if _is_set(launch + LAUNCH.measured):
        change *= tl.where(measured_a == 0, 1, tl.sqrt(a / measured_a))
    else:
        change = tl.where(is_finite(held), norm * held * highest_lr, 0)
    cap = tl.where(r_max != 0, r_max, float("inf"))
    ratio = tl.where((change > 0) & (norm / change < cap), norm / change, cap)
    # `row * 0` spreads a scalar over the lanes.
    divisor = tl.where(tl.load(launch + LAUNCH.normalize) + row * 0 != 0, norm, 1)
    gain = tl.where(r_max + row * 0 != 0, tl.where(a == 0, 0, ratio / divisor), 1)
    return norm, change, ratio, gain


@triton.jit
def _hold_curvature(launch: T, at: T, reading: tl.tuple, highest_lr: T, wanted: T) -> None:
    if _is_set(launch + LAUNCH.curvature) & _is_set(launch + LAUNCH.measured):
        curvature = reading[1] / reading[0] / highest_lr
        place = reals_at(launch + LAUNCH.curvature) + at
        tl.store(place, curvature, mask=wanted & is_finite(curvature))


@triton.jit
def _steer_probe_length(launch: T, used_length: T) -> None:
    if _is_set(launch + LAUNCH.probe_length) & _is_set(launch + LAUNCH.measured):
        total_row = tl.load(launch + LAUNCH.total_row) * tl.load(launch + LAUNCH.per_tensor)
        measured = reals_at(launch + LAUNCH.measured) + 3 * total_row
        a, b = tl.load(measured), tl.load(measured + 1)
        shortfall = real_at(launch + LAUNCH.visible_change) * tl.sqrt(a / b)
        factor = tl.sqrt(tl.minimum(tl.where(shortfall > 1 / 16, shortfall, 1 / 16), 16))
        length = tl.minimum(used_length * factor, _LONGEST_PROBE)
        is_known = (a > 0) & is_finite(a) & (used_length != 0)
        tl.store(reals_at(launch + LAUNCH.probe_length), length, mask=is_known)


@triton.jit
def _record_status(launch: T, total: tl.tuple, skips: T, grad_scale: T, lr_scale: T) -> None:
    norm, change, ratio, gain = total
    status, r_max = reals_at(launch + LAUNCH.status), real_at(launch + LAUNCH.r_max)
    has_sums = _is_set(launch + LAUNCH.sums)
    has_change = has_sums & (_is_set(launch + LAUNCH.measured) | _is_set(launch + LAUNCH.curvature))
    has_ratio = has_change & (skips == 0)
    skipped, streak = tl.load(status + STATUS.skipped), tl.load(status + STATUS.skip_streak)
    capped = tl.load(status + STATUS.capped)
    tl.debug_barrier()  # every thread has read the counts before any writes them
    tl.store(status + STATUS.skipped, skipped + 1, mask=skips)
    tl.store(status + STATUS.skip_streak, tl.where(skips, streak + 1, 0))
    tl.store(status + STATUS.lr, _learning_rate(launch + LAUNCH.words) * lr_scale)
    tl.store(status + STATUS.grad_norm, norm, mask=has_sums)
    tl.store(status + STATUS.fed_norm, norm * gain * grad_scale, mask=has_sums)
    tl.store(status + STATUS.grad_change, change, mask=has_change)
    tl.store(status + STATUS.ratio, ratio, mask=has_ratio)
    tl.store(status + STATUS.capped, capped + 1, mask=has_ratio & (r_max != 0) & (ratio == r_max))


@triton.jit
def _prepare_rows(
    launch: T, r: T, is_real: T, gain: T, lr_scale: T, may_move: T, PREPARE: tl.constexpr
) -> None:
    row = layout.row_at(launch, r)
    group = _group_at(launch, tl.load(row + ROW.group))
    step_at, product_at = tl.load(row + COLUMN.step), tl.load(row + COLUMN.mu_product)
    product_format = layout.format_in(row, FORMATS.mu_product)
    count = _read_real(step_at, r * 0 + FORMAT.float32) + 1
    coefficients, product = PREPARE(
        group + GROUP.options, count, _read_real(product_at, product_format)
    )
    gain *= real_at(group + GROUP.sign)
    moves = may_move & _is_set(row + COLUMN.grad) & is_finite(gain)
    prescale = tl.where(tl.abs(gain) > 2.0**100, 2.0**64, 1.0)
    prescale = tl.where(tl.abs(gain) < 2.0**-100, 2.0**-64, prescale).to(tl.float64)
    lr = _learning_rate(group) * lr_scale
    dither = (count.to(tl.int64) * 40503) & 0xFFFF

    out = reals_at(launch + LAUNCH.row_steps) + r * ROW_STEP.words
    tl.store(out + ROW_STEP.moves, moves.to(tl.float64), is_real)
    tl.store(out + ROW_STEP.prescale, prescale, is_real)
    tl.store(out + ROW_STEP.gain, gain / prescale, is_real)
    tl.store(out + ROW_STEP.weight_decay, real_at(group + GROUP.weight_decay), is_real)
    tl.store(out + ROW_STEP.shrink, 1 - lr * real_at(group + GROUP.decoupled_decay), is_real)
    tl.store(out + ROW_STEP.lr, lr, is_real)
    tl.store(out + ROW_STEP.dither, dither.to(tl.float64), is_real)
    for i in tl.static_range(len(coefficients)):
        tl.store(out + ROW_STEP.coefficients + i, coefficients[i], is_real)

    if tl.load(launch + LAUNCH.action) == ACTION.update:
        state_format = layout.format_in(row, FORMATS.state0)
        is_dithered = (state_format == FORMAT.bfloat16) | (state_format == FORMAT.int8)
        count = tl.where(is_dithered & (count > 2.0**24), count - 2.0**16, count)
        advances = is_real & moves
        tl.store(step_at.to(tl.pointer_type(tl.float32)), count, advances & (step_at != 0))
        advances &= product_at != 0
        is_wide, is_single = product_format == FORMAT.float64, product_format != FORMAT.float64
        tl.store(product_at.to(tl.pointer_type(tl.float64)), product, advances & is_wide)
        tl.store(product_at.to(tl.pointer_type(tl.float32)), product, advances & is_single)


@triton.jit
def _decide(launch: T, PREPARE: tl.constexpr) -> None:
    action, total_row = tl.load(launch + LAUNCH.action), tl.load(launch + LAUNCH.total_row)
    zero, group_count = total_row * 0, tl.load(launch + LAUNCH.group_count)
    highest_lr, first = zero.to(tl.float64), zero
    while first < group_count:
        groups = _group_at(launch, tl.minimum(first + tl.arange(0, _LANES), group_count - 1))
        highest_lr = tl.maximum(highest_lr, tl.max(tl.abs(_learning_rate(groups))))
        first += _LANES
    length = _optional(launch + LAUNCH.probe_length, zero, 0)
    stretch = tl.where((highest_lr > 0) & (length > highest_lr), length / highest_lr, 1)
    grad_scale = _optional(launch + LAUNCH.grad_scale, zero, 1)
    lr_scale = _optional(launch + LAUNCH.lr_scale, zero, 1)
    lr_scale *= tl.where(action == ACTION.probe, stretch, 1)

    total = _read_sums(launch, total_row, highest_lr, stretch)
    norm, change, _, gain = total
    given_b = _optional(launch + LAUNCH.sums, 3 * total_row + 1, 0)
    skips = is_finite(norm + change + gain + given_b + grad_scale + lr_scale) == 0
    max_norm = real_at(launch + LAUNCH.max_norm)
    if max_norm != 0:
        grad_scale *= tl.minimum(max_norm / (norm + tl.full((), 1e-6, tl.float64)), 1)

    tl.debug_barrier()  # the held curvature and the probe's length have been read
    per_tensor = tl.load(launch + LAUNCH.per_tensor)
    if action == ACTION.update:
        _hold_curvature(launch, total_row * per_tensor, total, highest_lr, skips == 0)
        _steer_probe_length(launch, stretch * highest_lr)
        if _is_set(launch + LAUNCH.status):
            _record_status(launch, total, skips, grad_scale, lr_scale)

    row_count, first = tl.load(launch + LAUNCH.row_count), zero
    while first < row_count:
        lanes = first + tl.arange(0, _LANES)
        r, is_real = tl.minimum(lanes, row_count - 1), lanes < row_count
        is_taken = lanes * 0 + skips == 0
        gains = gain + tl.zeros((_LANES,), tl.float64)
        if per_tensor != 0:
            index = tl.load(layout.row_at(launch, r) + ROW.index)
            own = _read_sums(launch, index, highest_lr, stretch)
            _hold_curvature(launch, index, own, highest_lr, is_real & is_taken)
            gains = own[3]
        may_move = is_taken & (lanes * 0 + action != ACTION.restore)
        _prepare_rows(launch, r, is_real, gains * grad_scale, lr_scale, may_move, PREPARE)
        first += _LANES


@triton.jit(do_not_specialize=["first_chunk", "end_chunk"])
def decide_kernel(
    launch: T,
    first_chunk: tl.int64,
    end_chunk: tl.int64,
    PREPARE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    if _is_set(launch + LAUNCH.reduces):
        _total_sums(launch)
    tl.debug_barrier()
    if _is_set(launch + LAUNCH.decides):
        _decide(launch, PREPARE)
