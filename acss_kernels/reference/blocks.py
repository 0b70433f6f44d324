"""csrc/blocks.h in plain torch. It also converts between 8-bit state and wider state.

`scales` holds one state tensor's grids, with the shape (lines, blocks in a line). The lines follow
`order`, which lists the tensor's dimensions from the outermost in memory to the innermost.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from acss_kernels.native import extension

_NEAREST = 0x8000
_LARGEST_SIZE = 0x7B800000


def memory_order(tensor: Tensor) -> list[int]:
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def _float(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _as_blocks(tensor: Tensor, order: Sequence[int], lines: int) -> Tensor:
    rows = tensor.permute(*order).reshape(lines, -1)
    return F.pad(rows, (0, -rows.shape[1] % extension.BLOCK)).view(lines, -1, extension.BLOCK)


def _from_blocks(blocks: Tensor, order: Sequence[int], shape: Sequence[int]) -> Tensor:
    rows = blocks.flatten(1)[:, : torch.Size(shape).numel() // len(blocks)]
    return rows.reshape([shape[dim] for dim in order]).movedim(list(range(len(order))), list(order))


def decode(codes: Tensor, scales: Tensor, is_square: bool, order: Sequence[int]) -> Tensor:
    if not codes.numel():
        return codes.float()
    blocks, grids = _as_blocks(codes, order, len(scales)).int(), scales.int()[..., None]
    base = (grids & 0x7F80) << 16
    size = _float(base + ((blocks & (0xFF if is_square else 0x7F)) << (grids & 31))) - _float(base)
    values = size if is_square else torch.where(blocks < 0, -size, size)
    return _from_blocks(values, order, codes.shape)


def encode(
    values: Tensor, lines: int, is_square: bool, order: Sequence[int], dither: int | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales. Without a dither it rounds to nearest."""
    bits = _bits(_as_blocks(values.float(), order, lines))
    size = (bits & 0x7FFFFFFF).clamp(max=_LARGEST_SIZE)
    largest = size.amax(2, keepdim=True) | 0xFFFF
    top, smallest = largest >> 23, ((size - 1) & 0x7FFFFFFF).amin(2, keepdim=True) >> 23
    exponent = torch.minimum(smallest, top)
    exponent = torch.maximum(exponent, top - (60 if is_square else 28))
    if not is_square:
        exponent = torch.where(top - exponent <= 8, exponent + 2, exponent)
    base = exponent.clamp(min=1) << 23
    span, width = _bits(_float(largest) + _float(base)) - base, 8 if is_square else 7
    units = (span + (span >> (width - 1))) >> width | 1 << 11
    shift = (_bits(units.float()) >> 23) - 126

    places = torch.arange(extension.BLOCK, dtype=torch.int32, device=bits.device)
    dithers = 0 * places + _NEAREST if dither is None else (places * 27145 + dither) & 0xFFFF
    offset = dithers << 15 >> (31 - shift)
    codes = (_bits(_float(size) + _float(base)) - base + offset) >> shift
    if is_square:
        codes = torch.maximum(codes, size.clamp(max=1))
    else:
        codes = torch.where(size + (2 << 23) < base, 0, codes) | (bits >> 24 & 0x80)
    scales = (base >> 16 | shift)[..., 0].to(torch.int16)
    return _from_blocks(codes.to(torch.int8), order, values.shape), scales
