"""csrc/codecs.h in plain torch: 16-bit weights with their low bits, and dithered state."""

import torch
from torch import Tensor

_SMALLEST_NORMAL_HALF = 2.0**-14
# Of the low bits, when they take one byte.
DROPPED_BITS = {torch.bfloat16: 8, torch.float16: 6}


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def _round_to_bfloat16(x: Tensor, dither: int) -> Tensor:
    rounded = ((_bits(x) + dither) & -0x10000).view(torch.float32)
    return torch.where(x.isnan(), x, rounded).bfloat16()


def narrow(x: Tensor, dtype: torch.dtype, dither: int = 0x8000) -> Tensor:
    return _round_to_bfloat16(x.float(), dither) if dtype == torch.bfloat16 else x.to(dtype)


def coarsened(x: Tensor, dtype: torch.dtype, dither: int) -> Tensor:
    """Rounded to what a 16-bit weight and one low byte can hold."""
    dropped, size = DROPPED_BITS[dtype], x.abs()
    is_fixed_point = size < (_SMALLEST_NORMAL_HALF if dtype == torch.float16 else 0)
    steps = torch.where(is_fixed_point, (size * 2.0**37).int(), _bits(size))
    rounded = (steps + (dither >> 16 - dropped)) & -(1 << dropped)
    size = torch.where(is_fixed_point, rounded * 2.0**-37, rounded.view(torch.float32))
    return torch.where(x.isnan(), x, size.copysign(x))


def join(weight: Tensor, low_bits: Tensor) -> Tensor:
    if low_bits.dtype == torch.int8:
        low_bits = low_bits.to(torch.int16) << DROPPED_BITS[weight.dtype]
    high = weight.float()
    joined = (_bits(high) + low_bits.int()).view(torch.float32)
    if weight.dtype == torch.float16:
        joined = torch.where(high.abs() < _SMALLEST_NORMAL_HALF, high + low_bits * 2.0**-37, joined)
    else:
        joined = torch.where(high == 0, high, joined)
    return torch.where(high.isfinite(), joined, high)


def low_bits(x: Tensor, weight: Tensor, dtype: torch.dtype = torch.int16) -> Tensor:
    high = weight.float()
    low = _bits(x) - _bits(high)
    if weight.dtype == torch.float16:
        low = torch.where(high.abs() < _SMALLEST_NORMAL_HALF, ((x - high) * 2.0**37).int(), low)
    return (low >> DROPPED_BITS[weight.dtype] if dtype == torch.int8 else low).to(dtype)
