"""csrc/storage.h in Triton. bfloat16 moves as int16, so the interpreter rounds as a GPU does."""

import triton
import triton.language as tl

from acss_kernels.backends.triton.image import BFLOAT16, FLOAT16, FLOAT32, FLOAT64


@triton.jit
def _pointers(
    address: tl.tensor,
    first: tl.tensor,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    if KIND == FLOAT32:
        base = address.to(tl.pointer_type(tl.float32)) + first
    elif KIND == FLOAT64:
        base = address.to(tl.pointer_type(tl.float64)) + first
    elif KIND == FLOAT16:
        base = address.to(tl.pointer_type(tl.float16)) + first
    else:
        base = address.to(tl.pointer_type(tl.int16)) + first
    if WHOLE:
        # Unchecked: the host has verified the row's alignment.
        base = tl.multiple_of(base, 16)
    return base + tl.arange(0, BLOCK)


@triton.jit
def _mask(
    address: tl.tensor, left: tl.tensor, BLOCK: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """A WHOLE block's is uniform, which allows 128-bit access."""
    # Compared as vectors: Triton 3.9's interpreter gives a broadcast scalar mask the wrong dtype.
    if WHOLE:
        mask = tl.zeros((BLOCK,), tl.int64) + address != 0
    else:
        mask = tl.arange(0, BLOCK) < tl.where(address != 0, left, 0)
    return mask


@triton.jit
def load(
    address: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """Zeros for an absent operand."""
    mask = _mask(address, left, BLOCK, WHOLE)
    return tl.load(_pointers(address, first, KIND, BLOCK, WHOLE), mask=mask, other=0)


@triton.jit
def store(
    address: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    values: tl.tensor,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    mask = _mask(address, left, BLOCK, WHOLE)
    tl.store(_pointers(address, first, KIND, BLOCK, WHOLE), values, mask=mask)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def widen(raw: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == BFLOAT16:
        raw = (raw.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif KIND == FLOAT16:
        raw = raw.to(tl.float32)
    return raw


@triton.jit
def narrow(x: tl.tensor, dither: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == BFLOAT16:
        x = (tl.where(x == x, _bits(x) + dither, 0x7FC00000) >> 16).to(tl.int16)
    elif KIND == FLOAT16:
        x = x.to(tl.float16)
    return x


@triton.jit
def join(raw: tl.tensor, low: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    high = widen(raw, KIND)
    joined = (_bits(high) + low.to(tl.int32)).to(tl.float32, bitcast=True)
    if KIND == FLOAT16:
        joined = tl.where(tl.abs(high) < 2.0**-14, high + low.to(tl.float32) * 2.0**-37, joined)
    else:
        joined = tl.where(high == 0, high, joined)
    return tl.where(is_finite(high), joined, high)


@triton.jit
def low_bits(x: tl.tensor, raw: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    high = widen(raw, KIND)
    low = _bits(x) - _bits(high)
    if KIND == FLOAT16:
        is_subnormal = tl.abs(high) < 2.0**-14
        low = tl.where(
            is_subnormal, (tl.where(is_subnormal, x - high, 0) * 2.0**37).to(tl.int32), low
        )
    return low.to(tl.int16)
