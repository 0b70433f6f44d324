"""The sums, in a fixed order and without atomics. The decide kernel adds the programs' parts."""

import triton
import triton.language as tl

from acss_kernels.triton import layout
from acss_kernels.triton.codecs import load, widen
from acss_kernels.triton.layout import COLUMN, FORMAT, FORMATS, LAUNCH, ROW, T


@triton.jit
def _pack_sums(g: T, probe_g: T, KIND: tl.constexpr) -> tl.tuple:
    """The float64 sums of each row of packs, by way of float32 as in csrc/cuda/kernels.cuh."""
    square = 1.0
    if FORMAT.float64 != KIND:
        largest = tl.max(tl.maximum(tl.abs(g), tl.abs(probe_g)), 1)
        bits = largest.to(tl.int32, bitcast=True) & 0x7F800000
        exponent = tl.minimum(tl.maximum(bits, 0x00800000), 0x7E800000)
        scale = (0x7F000000 - exponent).to(tl.float32, bitcast=True)[:, None]
        g, probe_g = g * scale, probe_g * scale
        unit = exponent.to(tl.float32, bitcast=True).to(tl.float64)
        square = unit * unit
    change = g - probe_g
    a = tl.sum(g * g, 1).to(tl.float64) * square
    b = tl.sum(change * change, 1).to(tl.float64) * square
    return a, b, tl.sum(g * change, 1).to(tl.float64) * square


@triton.jit
def _sum_blocks(
    row: T, first: T, left: T, KIND: tl.constexpr, PACKS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    BLOCK: tl.constexpr = PACKS * WIDTH
    grad, probe_grad = tl.load(row + COLUMN.grad), tl.load(row + COLUMN.probe_grad)
    a = tl.zeros((PACKS,), tl.float64)
    b = tl.zeros((PACKS,), tl.float64)
    c = tl.zeros((PACKS,), tl.float64)
    while left > 0:
        g = widen(load(grad, first, left, KIND, BLOCK, WIDTH > 1), KIND)
        probe_g = widen(load(probe_grad, first, left, KIND, BLOCK, WIDTH > 1), KIND)
        more = _pack_sums(tl.reshape(g, (PACKS, WIDTH)), tl.reshape(probe_g, (PACKS, WIDTH)), KIND)
        a, b, c = a + more[0], b + more[1], c + more[2]
        first += BLOCK
        left -= BLOCK
    return a, b, c


@triton.jit
def _sum_span(
    row: T, begin: T, count: T, KIND: tl.constexpr, PACKS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Each thread's sums: of whole blocks in 16-byte packs, and of the rest singly."""
    BLOCK: tl.constexpr = PACKS * WIDTH
    whole = tl.where(tl.load(row + ROW.aligned) != 0, count // BLOCK * BLOCK, 0)
    a, b, c = _sum_blocks(row, begin + whole, count - whole, KIND, PACKS, 1)
    if whole > 0:
        more = _sum_blocks(row, begin, whole, KIND, PACKS, WIDTH)
        a, b, c = a + more[0], b + more[1], c + more[2]
    return a, b, c


@triton.jit(do_not_specialize=["first_chunk", "end_chunk"])
def reduce_kernel(
    launch: T, first_chunk: tl.int64, end_chunk: tl.int64, PACKS: tl.constexpr, LAYOUT: tl.constexpr
) -> None:
    r, chunk, end = layout.own_run(launch, first_chunk, end_chunk)
    while chunk < end:
        row = layout.row_at(launch, r)
        begin, count = layout.span_in(row, chunk, end)
        kind = layout.format_in(row, FORMATS.grad)
        if kind == FORMAT.float32:
            a, b, c = _sum_span(row, begin, count, FORMAT.float32, PACKS, 4)
        elif kind == FORMAT.float64:
            a, b, c = _sum_span(row, begin, count, FORMAT.float64, PACKS, 2)
        elif kind == FORMAT.bfloat16:
            a, b, c = _sum_span(row, begin, count, FORMAT.bfloat16, PACKS, 8)
        else:
            a, b, c = _sum_span(row, begin, count, FORMAT.float16, PACKS, 8)
        paired = tl.load(launch + LAUNCH.paired) != 0
        partial = layout.reals_at(launch + LAUNCH.partials) + 3 * (tl.program_id(0) + r)
        tl.store(partial, tl.sum(a))
        tl.store(partial + 1, tl.where(paired, tl.sum(b), 0))
        tl.store(partial + 2, tl.where(paired, tl.sum(c), 0))
        chunk = layout.end_of(row)
        r += 1
