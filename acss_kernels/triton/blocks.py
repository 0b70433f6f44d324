"""csrc/blocks.h in Triton. That file has the reasons. Values are flat, with 64 to each block."""

import triton
import triton.language as tl

from acss_kernels.native import extension
from acss_kernels.triton.layout import T

SIZE = tl.constexpr(extension.BLOCK)


@triton.jit
def blocks_before(at: T, line: T) -> T:
    return at // line * ((line + SIZE - 1) // SIZE) + (at % line + SIZE - 1) // SIZE


@triton.jit
def for_each_element(of_blocks: T) -> T:
    COUNT: tl.constexpr = of_blocks.shape[0]
    return tl.reshape(tl.broadcast_to(of_blocks[:, None], (COUNT, SIZE)), (COUNT * SIZE,))


@triton.jit
def _bits(x: T) -> T:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: T) -> T:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def decode(codes: T, scales: T, IS_SQUARE: tl.constexpr) -> T:
    grids, codes = for_each_element(scales.to(tl.int32)), codes.to(tl.int32)
    base = (grids & 0x7F80) << 16
    size = _float(base + ((codes & (0xFF if IS_SQUARE else 0x7F)) << (grids & 31))) - _float(base)
    return size if IS_SQUARE else tl.where(codes < 0, -size, size)


@triton.jit
def encode(values: T, dither: T, IS_SQUARE: tl.constexpr) -> tl.tuple:
    """The codes and the scales."""
    WIDTH: tl.constexpr = 8 if IS_SQUARE else 7
    bits = _bits(values.to(tl.float32))
    size = tl.minimum(bits & 0x7FFFFFFF, 0x7B800000)
    by_block = tl.reshape(size, (values.shape[0] // SIZE, SIZE))
    largest = tl.max(by_block, 1) | 0xFFFF
    top = largest >> 23
    exponent = tl.minimum(tl.min((by_block - 1) & 0x7FFFFFFF, 1) >> 23, top)
    exponent = tl.maximum(exponent, top - (60 if IS_SQUARE else 28))
    if not IS_SQUARE:
        exponent = tl.where(top - exponent <= 8, exponent + 2, exponent)
    base = tl.maximum(exponent, 1) << 23
    span = _bits(_float(largest) + _float(base)) - base
    units = (span + (span >> (WIDTH - 1))) >> WIDTH | 1 << 11
    shift = (_bits(units.to(tl.float32)) >> 23) - 126
    scales = (base >> 16 | shift).to(tl.int16)

    base, shift = for_each_element(base), for_each_element(shift)
    dither = (tl.arange(0, values.shape[0]) % SIZE * 27145 + dither) & 0xFFFF
    codes = (_bits(_float(size) + _float(base)) - base + (dither << 15 >> (31 - shift))) >> shift
    if IS_SQUARE:
        codes = tl.maximum(codes, tl.minimum(size, 1))
    else:
        codes = tl.where(size + (2 << 23) < base, 0, codes) | (bits >> 24 & 0x80)
    return codes.to(tl.int8), scales
