"""The kernel that updates, probes or restores: csrc/update.h in Triton."""

import triton
import triton.language as tl

from acss_kernels.triton import layout
from acss_kernels.triton.codecs import fits, is_finite, join, load, low_bits, narrow, store, widen
from acss_kernels.triton.layout import ACTION, COLUMN, FORMAT, LAUNCH, ROW, ROW_STEP, T


@triton.jit
def _update_blocks(
    launch: T,
    r: T,
    first: T,
    left: T,
    DIRECTION: tl.constexpr,
    STATES: tl.constexpr,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    REAL: tl.constexpr = tl.float64 if FORMAT.float64 == WEIGHT else tl.float32
    IS_HALF: tl.constexpr = FORMAT.bfloat16 <= WEIGHT
    row = layout.row_at(launch, r)
    step = layout.reals_at(launch + LAUNCH.row_steps) + r * ROW_STEP.words
    prescale = tl.load(step + ROW_STEP.prescale).to(REAL)
    gain, lr = tl.load(step + ROW_STEP.gain).to(REAL), tl.load(step + ROW_STEP.lr).to(REAL)
    weight_decay = tl.load(step + ROW_STEP.weight_decay).to(REAL)
    shrink = tl.load(step + ROW_STEP.shrink).to(REAL)
    dither = tl.load(step + ROW_STEP.dither).to(tl.int32)
    k = [tl.load(step + ROW_STEP.coefficients + i).to(REAL) for i in (0, 1, 2, 3, 4, 5, 6, 7)]

    # Operands with a null address are left out.
    moves = tl.load(step + ROW_STEP.moves) != 0
    is_probe = tl.load(launch + LAUNCH.action) == ACTION.probe
    from_saved, commits = tl.load(launch + LAUNCH.from_saved) != 0, moves & (is_probe == 0)
    param, saved = tl.load(row + COLUMN.param), tl.load(row + COLUMN.saved)
    source = tl.where(from_saved, saved, param)
    copy = tl.where(is_probe & (from_saved == 0), saved, 0)
    grad, low = tl.load(row + COLUMN.grad), tl.load(row + COLUMN.low_bits)
    at0, at1 = tl.load(row + COLUMN.state0), tl.load(row + COLUMN.state1)
    at2 = tl.load(row + COLUMN.state2)
    while left > 0:
        raw = load(source, first, left, WEIGHT, BLOCK, WHOLE)
        given = widen(load(grad, first, left, GRAD, BLOCK, WHOLE), GRAD)
        w = (
            join(raw, load(low, first, left, FORMAT.int16, BLOCK, WHOLE), WEIGHT)
            if IS_HALF
            else raw
        )
        s0 = widen(load(at0, first, left, STATE, BLOCK, WHOLE), STATE)
        s1 = widen(load(at1, first, left, STATE, BLOCK, WHOLE), STATE) if STATES > 1 else s0
        s2 = widen(load(at2, first, left, STATE, BLOCK, WHOLE), STATE) if STATES > 2 else s0
        store(copy, first, left, raw, WEIGHT, BLOCK, WHOLE)
        g = given * prescale * gain
        g = tl.where(weight_decay != 0, g + weight_decay * w, g)
        direction, s0, s1, s2 = DIRECTION(g, s0, s1, s2, k)
        moved = shrink * w - lr * direction
        fallback = tl.where(is_probe, w, tl.where(is_finite(given), w, moved))
        moved = tl.where(fits(moved, WEIGHT), moved, fallback)
        narrowed = narrow(moved, 0x8000, WEIGHT)
        store(param, first, left, tl.where(moves, narrowed, raw), WEIGHT, BLOCK, WHOLE)
        if commits:
            if IS_HALF:
                store(
                    low, first, left, low_bits(moved, narrowed, WEIGHT), FORMAT.int16, BLOCK, WHOLE
                )
            store(at0, first, left, narrow(s0, dither, STATE), STATE, BLOCK, WHOLE)
            if STATES > 1:
                store(at1, first, left, narrow(s1, dither, STATE), STATE, BLOCK, WHOLE)
            if STATES > 2:
                store(at2, first, left, narrow(s2, dither, STATE), STATE, BLOCK, WHOLE)
        first += BLOCK
        left -= BLOCK


@triton.jit(do_not_specialize=["first_chunk", "end_chunk"])
def update_kernel(
    launch: T,
    first_chunk: tl.int64,
    end_chunk: tl.int64,
    DIRECTION: tl.constexpr,
    STATES: tl.constexpr,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    r, chunk, end = layout.own_run(launch, first_chunk, end_chunk)
    while chunk < end:
        row = layout.row_at(launch, r)
        begin, count = layout.span_in(row, chunk, end)
        count = tl.where(tl.load(row + COLUMN.grad) != 0, count, 0)
        whole = tl.where(tl.load(row + ROW.aligned) != 0, count // BLOCK * BLOCK, 0)
        if whole > 0:
            _update_blocks(
                launch, r, begin, whole, DIRECTION, STATES, WEIGHT, GRAD, STATE, BLOCK, True
            )
        if whole < count:
            rest = count - whole
            _update_blocks(
                launch, r, begin + whole, rest, DIRECTION, STATES, WEIGHT, GRAD, STATE, 256, False
            )
        chunk = layout.end_of(row)
        r += 1
