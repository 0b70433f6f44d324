"""The sums kernel: a program per chunk, reducing in a fixed order without float atomics.

The last program to arrive at a row adds that row's partial sums, and the last to finish a row
adds the rows.
"""

import triton
import triton.language as tl

from acss_kernels.backends.triton import image as im
from acss_kernels.backends.triton.storage import load, widen


@triton.jit
def _sum_blocks(
    row: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tuple:
    grad, probe_grad = tl.load(row + im.GRAD), tl.load(row + im.PROBE_GRAD)
    a = tl.zeros((BLOCK,), tl.float64)
    b = tl.zeros((BLOCK,), tl.float64)
    c = tl.zeros((BLOCK,), tl.float64)
    while count > 0:
        g = widen(load(grad, first, count, DTYPE, BLOCK, WHOLE), DTYPE).to(tl.float64)
        change = g - widen(load(probe_grad, first, count, DTYPE, BLOCK, WHOLE), DTYPE).to(
            tl.float64
        )
        a += g * g
        b += change * change
        c += g * change
        first += BLOCK
        count -= BLOCK
    return tl.sum(a), tl.sum(b), tl.sum(c)


@triton.jit
def _gather(parts: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Adds sums that other programs stored, reading past this multiprocessor's cache."""
    lanes = tl.arange(0, 256)
    a = tl.zeros((256,), tl.float64)
    b = tl.zeros((256,), tl.float64)
    c = tl.zeros((256,), tl.float64)
    while count > 0:
        a += tl.load(parts + 3 * lanes, mask=lanes < count, other=0, cache_modifier=".cg")
        b += tl.load(parts + 3 * lanes + 1, mask=lanes < count, other=0, cache_modifier=".cg")
        c += tl.load(parts + 3 * lanes + 2, mask=lanes < count, other=0, cache_modifier=".cg")
        parts += 3 * 256
        count -= 256
    return tl.sum(a), tl.sum(b), tl.sum(c)


@triton.jit
def _put(out: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> None:
    tl.store(out, a)
    tl.store(out + 1, b)
    tl.store(out + 2, c)


@triton.jit(do_not_specialize=["first_chunk"])
def sums_kernel(
    image: tl.tensor, first_chunk: tl.int64, DTYPE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    chunk = first_chunk + tl.program_id(0).to(tl.int64)
    row, counter, begin, count = im.locate(image, chunk)
    whole = tl.where(tl.load(row + im.ALIGNED) != 0, count // BLOCK * BLOCK, 0)
    a, b, c = _sum_blocks(row, begin, whole, DTYPE, BLOCK, True)
    if whole < count:
        tail_a, tail_b, tail_c = _sum_blocks(row, begin + whole, count - whole, DTYPE, 256, False)
        a, b, c = a + tail_a, b + tail_b, c + tail_c
    paired = tl.load(image + im.PAIRED) != 0
    partials, sums = im.reals_at(image + im.PARTIALS), im.reals_at(image + im.SUMS)
    _put(partials + 3 * chunk, a, tl.where(paired, b, 0), tl.where(paired, c, 0))

    chunks, row_count = im.chunk_count(row), tl.load(image + im.ROW_COUNT)
    if im.arrives_last(counter, chunks):
        a, b, c = _gather(partials + 3 * tl.load(row + im.FIRST_CHUNK), chunks)
        _put(sums + 3 * tl.load(row + im.INDEX), a, b, c)
        tl.store(counter, 0)  # the update counts arrivals again
        if im.arrives_last(im.table_counter(image), row_count):
            a, b, c = _gather(sums, row_count)
            _put(sums + 3 * row_count, a, b, c)
