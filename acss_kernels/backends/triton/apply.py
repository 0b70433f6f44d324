"""The kernel that updates, probes or restores: csrc/step.h in Triton, a program per chunk."""

from typing import TypeAlias

import triton
import triton.language as tl

from acss_kernels import table
from acss_kernels.backends.triton import image as im
from acss_kernels.backends.triton.storage import (
    is_finite,
    join,
    load,
    low_bits,
    narrow,
    store,
    widen,
)

T: TypeAlias = tl.tensor
RESTORE = tl.constexpr(table.RESTORE)
GRAD_NORM, GRAD_CHANGE, RATIO, LR, CAPPED, SKIPPED, STREAK = map(tl.constexpr, range(table.STATS))


@triton.jit
def _sums_of(image: T, index: T) -> tl.tuple:
    sums, present = im.reals_at(image + im.SUMS) + 3 * index, tl.load(image + im.SUMS) != 0
    return tl.load(sums, mask=present, other=0), tl.load(sums + 1, mask=present, other=0)


@triton.jit
def _factor(word: T) -> T:
    return tl.load(im.reals_at(word), mask=tl.load(word) != 0, other=1)


@triton.jit
def _capped_ratio(a: T, b: T, r_max: T) -> T:
    return tl.where(b > 0, tl.minimum(tl.sqrt(a) / tl.sqrt(b), r_max), r_max)


@triton.jit
def _learning_rate(image: T, group: T) -> T:
    factor = im.scalar_or_one(tl.load(group + im.LR_FACTOR), tl.load(group + im.LR_DTYPE))
    return im.real_at(group + im.LR) * factor * _factor(image + im.LR_SCALE)


@triton.jit
def _gain(image: T, row: T, total_a: T) -> T:
    gain, r_max = _factor(image + im.GRAD_SCALE), im.real_at(image + im.R_MAX)
    max_norm = im.real_at(image + im.MAX_NORM)
    if max_norm != 0:
        gain *= tl.minimum(max_norm / (tl.sqrt(total_a) + tl.full((), 1e-6, tl.float64)), 1)
    if r_max != 0:
        per_tensor = tl.load(image + im.PER_TENSOR) != 0
        a, b = _sums_of(image, tl.load(tl.where(per_tensor, row + im.INDEX, image + im.TOTAL_ROW)))
        norm = tl.where(tl.load(image + im.NORMALIZE) != 0, tl.sqrt(a), 1)
        gain = tl.where(a == 0, 0, gain * _capped_ratio(a, b, r_max) / norm)
    return gain


@triton.jit
def _record_stats(image: T, a: T, b: T, skipped: T) -> None:
    stats, r_max = im.reals_at(image + im.STATS), im.real_at(image + im.R_MAX)
    has_sums = tl.load(image + im.SUMS) != 0
    paired = has_sums & (tl.load(image + im.PAIRED) != 0)
    has_ratio = paired & (skipped == 0)
    ratio = _capped_ratio(a, b, tl.where(r_max != 0, r_max, float("inf")))
    skips, streak, capped = (
        tl.load(stats + SKIPPED),
        tl.load(stats + STREAK),
        tl.load(stats + CAPPED),
    )
    tl.debug_barrier()
    tl.store(stats + SKIPPED, skips + 1, mask=skipped)
    tl.store(stats + STREAK, tl.where(skipped, streak + 1, 0))
    tl.store(stats + LR, _learning_rate(image, image + im.LAUNCH_WORDS))
    tl.store(stats + GRAD_NORM, tl.sqrt(a), mask=has_sums)
    tl.store(stats + GRAD_CHANGE, tl.sqrt(b), mask=paired)
    tl.store(stats + RATIO, ratio, mask=has_ratio)
    tl.store(stats + CAPPED, capped + 1, mask=has_ratio & (r_max != 0) & (ratio == r_max))


@triton.jit
def _apply_blocks(
    row: T,
    first: T,
    left: T,
    from_saved: T,
    skipped: T,
    common: tl.tuple,
    k: tl.tuple,
    dither: T,
    DIRECTION: tl.constexpr,
    STATES: tl.constexpr,
    UPDATES: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    IS_HALF: tl.constexpr = DTYPE >= im.BFLOAT16
    STATE: tl.constexpr = im.BFLOAT16 if IS_HALF else DTYPE
    prescale, gain, decay, shrink, lr = common
    param, grad, saved = tl.load(row + im.PARAM), tl.load(row + im.GRAD), tl.load(row + im.SAVED)
    source, copy = tl.where(from_saved, saved, param), tl.where(from_saved, 0, saved)
    # A skipped step only moves the weights: with null addresses the rest is not touched.
    low = tl.where(skipped, 0, tl.load(row + im.LOW_BITS))
    at0 = tl.where(skipped, 0, tl.load(row + im.STATE0))
    at1 = tl.where(skipped, 0, tl.load(row + im.STATE1))
    at2 = tl.where(skipped, 0, tl.load(row + im.STATE2))
    while left > 0:
        raw = load(source, first, left, DTYPE, BLOCK, WHOLE)
        g = widen(load(grad, first, left, DTYPE, BLOCK, WHOLE), DTYPE) * prescale * gain
        w = join(raw, load(low, first, left, STATE, BLOCK, WHOLE), DTYPE) if IS_HALF else raw
        s0 = widen(load(at0, first, left, STATE, BLOCK, WHOLE), STATE)
        s1 = widen(load(at1, first, left, STATE, BLOCK, WHOLE), STATE) if STATES > 1 else s0
        s2 = widen(load(at2, first, left, STATE, BLOCK, WHOLE), STATE) if STATES > 2 else s0
        direction, s0, s1, s2 = DIRECTION(tl.where(decay != 0, g + decay * w, g), s0, s1, s2, k)
        moved = shrink * w - lr * direction
        narrowed = narrow(moved, 0x8000, DTYPE)
        if UPDATES:
            store(param, first, left, tl.where(skipped, raw, narrowed), DTYPE, BLOCK, WHOLE)
            if IS_HALF:
                store(low, first, left, low_bits(moved, narrowed, DTYPE), STATE, BLOCK, WHOLE)
            store(at0, first, left, narrow(s0, dither, STATE), STATE, BLOCK, WHOLE)
            if STATES > 1:
                store(at1, first, left, narrow(s1, dither, STATE), STATE, BLOCK, WHOLE)
            if STATES > 2:
                store(at2, first, left, narrow(s2, dither, STATE), STATE, BLOCK, WHOLE)
        else:
            store(copy, first, left, raw, DTYPE, BLOCK, WHOLE)
            moves = is_finite(moved) & (skipped == 0)
            store(param, first, left, tl.where(moves, narrowed, raw), DTYPE, BLOCK, WHOLE)
        first += BLOCK
        left -= BLOCK


@triton.jit(do_not_specialize=["first_chunk"])
def apply_kernel(
    image: tl.tensor,
    first_chunk: tl.int64,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    PREPARE: tl.constexpr,
    DIRECTION: tl.constexpr,
    STATES: tl.constexpr,
    UPDATES: tl.constexpr,
) -> None:
    REAL: tl.constexpr = tl.float64 if DTYPE == im.FLOAT64 else tl.float32
    chunk = first_chunk + tl.program_id(0).to(tl.int64)
    a, b = _sums_of(image, tl.load(image + im.TOTAL_ROW))
    everything = a + b + _factor(image + im.GRAD_SCALE) + _factor(image + im.LR_SCALE)
    skipped = (tl.load(image + im.MODE) == RESTORE) | (is_finite(everything) == 0)
    if (chunk == 0) & (tl.load(image + im.STATS) != 0) & UPDATES:
        _record_stats(image, a, b, skipped)
    row, counter, begin, count = im.locate(image, chunk)
    if tl.load(row + im.GRAD) == 0:
        return

    group = image + im.LAUNCH_WORDS + tl.load(row + im.GROUP) * im.GROUP_WORDS
    step_at, carry_at = tl.load(row + im.STEP), tl.load(row + im.CARRY)
    steps, carries = step_at.to(tl.pointer_type(tl.float32)), carry_at.to(tl.pointer_type(REAL))
    step = tl.load(steps, mask=step_at != 0, other=1).to(tl.float64) + 1
    carry = tl.load(carries, mask=carry_at != 0, other=1).to(tl.float64)
    wide, carry = PREPARE(group + im.OPTION, step, carry)
    k = [coefficient.to(REAL) for coefficient in wide]
    if UPDATES:
        # The last program to have read the row's counters may advance them.
        advances = im.arrives_last(counter, im.chunk_count(row)) & (skipped == 0)
        tl.store(steps, step.to(tl.float32), mask=advances & (step_at != 0))
        tl.store(carries, carry.to(REAL), mask=advances & (carry_at != 0))

    lr, gain = _learning_rate(image, group), im.real_at(group + im.SIGN) * _gain(image, row, a)
    prescale = tl.where(tl.abs(gain) > 2.0**100, 2.0**64, 1.0)
    prescale = tl.where(tl.abs(gain) < 2.0**-100, 2.0**-64, prescale).to(tl.float64)
    decay, shrink = im.real_at(group + im.DECAY), 1 - lr * im.real_at(group + im.DECOUPLED)
    common = [value.to(REAL) for value in (prescale, gain / prescale, decay, shrink, lr)]
    dither = ((step.to(tl.int64) * 40503) & 0xFFFF).to(tl.int32)
    from_saved = tl.load(image + im.FROM_SAVED) != 0
    whole = tl.where(tl.load(row + im.ALIGNED) != 0, count // BLOCK * BLOCK, 0)
    _apply_blocks(
        row, begin, whole, from_saved, skipped, common, k, dither,
        DIRECTION, STATES, UPDATES, DTYPE, BLOCK, True,
    )  # fmt: skip
    _apply_blocks(
        row, begin + whole, count - whole, from_saved, skipped, common, k, dither,
        DIRECTION, STATES, UPDATES, DTYPE, 256, False,
    )  # fmt: skip
