"""csrc/codecs.h in Triton. bfloat16 moves as int16, so the interpreter rounds as a GPU does."""

import triton
import triton.language as tl

from acss_kernels.triton.layout import FORMAT, T


@triton.jit
def _pointers(
    address: T,
    first: T,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> T:
    if FORMAT.float32 == KIND:
        base = address.to(tl.pointer_type(tl.float32)) + first
    elif FORMAT.float64 == KIND:
        base = address.to(tl.pointer_type(tl.float64)) + first
    elif FORMAT.float16 == KIND:
        base = address.to(tl.pointer_type(tl.float16)) + first
    elif FORMAT.int8 == KIND:
        base = address.to(tl.pointer_type(tl.int8)) + first
    else:
        base = address.to(tl.pointer_type(tl.int16)) + first
    if WHOLE:
        # Unchecked: the host has verified the row's alignment.
        base = tl.multiple_of(base, 16)
    return base + tl.arange(0, BLOCK)


@triton.jit
def _mask(address: T, left: T, BLOCK: tl.constexpr, WHOLE: tl.constexpr) -> T:
    """A WHOLE block's is uniform, which allows 128-bit access."""
    # Compared as vectors: Triton 3.9's interpreter gives a broadcast scalar mask the wrong dtype.
    if WHOLE:
        mask = tl.zeros((BLOCK,), tl.int64) + address != 0
    else:
        mask = tl.arange(0, BLOCK) < left * (address != 0).to(tl.int32)
    return mask


@triton.jit
def load(
    address: T,
    first: T,
    left: T,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> T:
    """Zeros for an absent operand."""
    mask = _mask(address, left, BLOCK, WHOLE)
    return tl.load(_pointers(address, first, KIND, BLOCK, WHOLE), mask=mask, other=0)


@triton.jit
def store(
    address: T,
    first: T,
    left: T,
    values: T,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    mask = _mask(address, left, BLOCK, WHOLE)
    tl.store(_pointers(address, first, KIND, BLOCK, WHOLE), values, mask=mask)


@triton.jit
def is_finite(x: T) -> T:
    return tl.abs(x) < float("inf")


@triton.jit
def fits(x: T, KIND: tl.constexpr) -> T:
    """Whether a weight can hold it."""
    if FORMAT.float16 == KIND:
        result = tl.abs(x) <= 65504.0
    elif FORMAT.bfloat16 == KIND:
        result = tl.abs(x) <= 255 * 2.0**120
    else:
        result = is_finite(x)
    return result


@triton.jit
def _bits(x: T) -> T:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def widen(raw: T, KIND: tl.constexpr) -> T:
    if FORMAT.bfloat16 == KIND:
        raw = (raw.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif FORMAT.float16 == KIND:
        raw = raw.to(tl.float32)
    return raw


@triton.jit
def narrow(x: T, dither: T, KIND: tl.constexpr) -> T:
    if FORMAT.bfloat16 == KIND:
        x = x.to(tl.float32)
        x = (tl.where(x == x, _bits(x) + dither, 0x7FC00000) >> 16).to(tl.int16)
    elif FORMAT.float16 == KIND:
        x = x.to(tl.float16)
    elif FORMAT.float32 == KIND:
        x = x.to(tl.float32)
    return x


@triton.jit
def coarsened(x: T, dither: T, DROPPED: tl.constexpr, KIND: tl.constexpr) -> T:
    """Rounded to what a 16-bit weight and one low byte can hold."""
    size = tl.abs(x)
    is_fixed_point = size < (2.0**-14 if FORMAT.float16 == KIND else 0.0)
    fixed_point = (tl.where(is_fixed_point, size, 0) * 2.0**37).to(tl.int32)
    steps = tl.where(is_fixed_point, fixed_point, _bits(size))
    rounded = (steps + (dither >> 16 - DROPPED)) >> DROPPED << DROPPED
    rounded = tl.where(is_fixed_point, _bits(rounded.to(tl.float32) * 2.0**-37), rounded)
    return tl.where(x == x, (rounded | _bits(x) >> 31 << 31).to(tl.float32, bitcast=True), x)


@triton.jit
def join(raw: T, low: T, KIND: tl.constexpr) -> T:
    high = widen(raw, KIND)
    joined = (_bits(high) + low.to(tl.int32)).to(tl.float32, bitcast=True)
    if FORMAT.float16 == KIND:
        joined = tl.where(tl.abs(high) < 2.0**-14, high + low.to(tl.float32) * 2.0**-37, joined)
    else:
        joined = tl.where(high == 0, high, joined)
    return tl.where(is_finite(high), joined, high)


@triton.jit
def low_bits(x: T, raw: T, KIND: tl.constexpr) -> T:
    high = widen(raw, KIND)
    low = _bits(x) - _bits(high)
    if FORMAT.float16 == KIND:
        is_subnormal = tl.abs(high) < 2.0**-14
        low = tl.where(
            is_subnormal, (tl.where(is_subnormal, x - high, 0) * 2.0**37).to(tl.int32), low
        )
    return low.to(tl.int16)
