"""The kernel that updates, probes or restores: csrc/update.h in Triton."""

import triton
import triton.language as tl

from acss_kernels.triton import blocks, layout
from acss_kernels.triton.codecs import (
    coarsened,
    fits,
    is_finite,
    join,
    load,
    low_bits,
    narrow,
    store,
    widen,
)
from acss_kernels.triton.layout import ACTION, COLUMN, FORMAT, LAUNCH, ROW, ROW_STEP, T


@triton.jit
def _load_state(
    address: T,
    span: tl.tuple,
    SLOT: tl.constexpr,
    SQUARES: tl.constexpr,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> T:
    """`span` is the first element, how many are left, their scales, and which of those exist."""
    raw = load(address, span[0], span[1], STATE, BLOCK, WHOLE)
    if FORMAT.int8 == STATE:
        scales = tl.load(span[2] + SLOT, mask=span[3], other=0)
        values = blocks.decode(raw, scales, SQUARES >> SLOT & 1)
    else:
        values = widen(raw, STATE)
    return values


@triton.jit
def _store_state(
    address: T,
    span: tl.tuple,
    values: T,
    dither: T,
    SLOT: tl.constexpr,
    SQUARES: tl.constexpr,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    if FORMAT.int8 == STATE:
        if not WHOLE:  # the lanes beyond a line's end can hold 0/0
            values = tl.where(tl.arange(0, BLOCK) < span[1], values, 0)
        raw, scales = blocks.encode(values, dither, SQUARES >> SLOT & 1)
        tl.debug_barrier()  # every thread has read the old scales
        if address != 0:
            tl.store(span[2] + SLOT, scales, mask=span[3])
    else:
        raw = narrow(values, dither, STATE)
    store(address, span[0], span[1], raw, STATE, BLOCK, WHOLE)


@triton.jit
def _update_blocks(
    launch: T,
    r: T,
    begin: T,
    count: T,
    DIRECTION: tl.constexpr,
    STATES: tl.constexpr,
    SQUARES: tl.constexpr,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    REAL: tl.constexpr = tl.float64 if FORMAT.float64 == WEIGHT else tl.float32
    IS_HALF: tl.constexpr = FORMAT.bfloat16 <= WEIGHT
    IS_CODED: tl.constexpr = FORMAT.int8 == STATE
    LOW: tl.constexpr = FORMAT.int8 if IS_CODED else FORMAT.int16
    DROPPED: tl.constexpr = (8 if FORMAT.bfloat16 == WEIGHT else 6) if IS_CODED else 0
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
    zero = tl.zeros((BLOCK,), REAL)
    # With 8-bit state the loop counts blocks of 64, and takes those that start within the span.
    at, end, line = begin, begin + count, tl.load(row + ROW.line)
    if IS_CODED:
        at, end = blocks.blocks_before(at, line), blocks.blocks_before(end, line)
    while at < end:
        if IS_CODED:
            own, scales = at + tl.arange(0, BLOCK // blocks.SIZE), tl.load(row + COLUMN.scales)
            if WHOLE:
                first, left = at * blocks.SIZE, count
            else:
                per_line = (line + blocks.SIZE - 1) // blocks.SIZE
                in_line, lane = own % per_line * blocks.SIZE, (own - at) * blocks.SIZE
                first = blocks.for_each_element(own // per_line * line + in_line - lane)
                left = blocks.for_each_element(tl.where(own < end, line - in_line + lane, 0))
            exist = own < tl.where(scales != 0, end, 0)
            span = first, left, scales.to(tl.pointer_type(tl.int16)) + own * STATES, exist
        else:
            first, left = at, (end - at).to(tl.int32)
            span = first, left, first, left  # of which the last two are not read
        raw = load(source, first, left, WEIGHT, BLOCK, WHOLE)
        given = widen(load(grad, first, left, GRAD, BLOCK, WHOLE), GRAD)
        if IS_HALF:
            w = join(raw, load(low, first, left, LOW, BLOCK, WHOLE).to(tl.int16) << DROPPED, WEIGHT)
        else:
            w = raw
        s0 = _load_state(at0, span, 0, SQUARES, STATE, BLOCK, WHOLE).to(REAL)
        s1 = _load_state(at1, span, 1, SQUARES, STATE, BLOCK, WHOLE).to(REAL) if STATES > 1 else s0
        s2 = (
            _load_state(at2, span, 2, SQUARES, STATE, BLOCK, WHOLE).to(REAL) if STATES > 2 else zero
        )
        store(copy, first, left, raw, WEIGHT, BLOCK, WHOLE)
        g = given * prescale * gain
        g = tl.where(weight_decay != 0, g + weight_decay * w, g)
        direction, s0, s1, s2 = DIRECTION(g, s0, s1, s2, k)
        moved = shrink * w - lr * direction
        fallback = tl.where(is_probe, w, tl.where(is_finite(given), w, moved))
        moved = tl.where(fits(moved, WEIGHT), moved, fallback)
        if IS_HALF and IS_CODED:
            moved = coarsened(moved, dither, DROPPED, WEIGHT)
        narrowed = narrow(moved, 0x8000, WEIGHT)
        store(param, first, left, tl.where(moves, narrowed, raw), WEIGHT, BLOCK, WHOLE)
        if commits:
            if IS_HALF:
                rest = low_bits(moved, narrowed, WEIGHT) >> DROPPED
                store(low, first, left, rest.to(tl.int8) if IS_CODED else rest, LOW, BLOCK, WHOLE)
            _store_state(at0, span, s0, dither, 0, SQUARES, STATE, BLOCK, WHOLE)
            if STATES > 1:
                _store_state(at1, span, s1, dither, 1, SQUARES, STATE, BLOCK, WHOLE)
            if STATES > 2:
                _store_state(at2, span, s2, dither, 2, SQUARES, STATE, BLOCK, WHOLE)
        at += BLOCK // blocks.SIZE if IS_CODED else BLOCK


@triton.jit(do_not_specialize=["first_chunk", "end_chunk"])
def update_kernel(
    launch: T,
    first_chunk: tl.int64,
    end_chunk: tl.int64,
    DIRECTION: tl.constexpr,
    STATES: tl.constexpr,
    SQUARES: tl.constexpr,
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
        if FORMAT.int8 == STATE:
            whole = tl.where(tl.load(row + ROW.line) % blocks.SIZE == 0, whole, 0)
        if whole > 0:
            _update_blocks(
                launch,
                r,
                begin,
                whole,
                DIRECTION,
                STATES,
                SQUARES,
                WEIGHT,
                GRAD,
                STATE,
                BLOCK,
                True,
            )
        if whole < count:
            rest = count - whole
            _update_blocks(
                launch,
                r,
                begin + whole,
                rest,
                DIRECTION,
                STATES,
                SQUARES,
                WEIGHT,
                GRAD,
                STATE,
                256,
                False,
            )
        chunk = layout.end_of(row)
        r += 1
