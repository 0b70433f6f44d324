"""Refuses operands that share memory with one that is written, for any strides."""

from typing import NamedTuple

import torch
from torch import Tensor

from acss_kernels.launch import Operands, argument_name
from acss_kernels.layout import GRADIENTS
from acss_kernels.reference.describe import Addresses


class _Extent(NamedTuple):
    begin: int
    end: int
    is_written: bool
    column: int
    row: int
    tensor: Tensor


def overlap_error(column: int, row: int, other_column: int, other_row: int) -> ValueError:
    first, second = f"{argument_name(column)}[{row}]", f"{argument_name(other_column)}[{other_row}]"
    if (column, row) == (other_column, other_row):
        return ValueError(f"elements of {first} share memory with each other, and it is written")
    return ValueError(f"{first} and {second} share memory, and one of them is written")


def check_exact_overlap(operands: Operands) -> None:
    """For operands that were copied. The native table sees the copies, and not the originals."""
    extents, addresses = [], Addresses()
    for column, entries in enumerate(operands.columns):
        for row, tensor in enumerate(entries or ()):
            is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
            if is_dense and tensor.numel() and operands.lead_column(row) is not None:
                reach = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
                begin = addresses.of(tensor)
                end = begin + (reach + 1) * tensor.element_size()
                extents.append(_Extent(begin, end, column not in GRADIENTS, column, row, tensor))
    open_extents: list[_Extent] = []
    for extent in sorted(extents, key=lambda extent: extent.begin):
        if extent.is_written and _overlaps_itself(extent):
            raise overlap_error(extent.column, extent.row, extent.column, extent.row)
        open_extents = [other for other in open_extents if other.end > extent.begin]
        for other in open_extents:
            if (extent.is_written or other.is_written) and _interleaved_overlap(other, extent):
                raise overlap_error(other.column, other.row, extent.column, extent.row)
        open_extents.append(extent)


def _overlaps_itself(extent: _Extent) -> bool:
    tensor, reach = extent.tensor, 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            marks = torch.zeros(extent.end - extent.begin, dtype=torch.bool, device="cpu")
            _bytes_of(extent, marks, extent.begin).fill_(True)
            return int(marks.sum()) < tensor.numel() * tensor.element_size()
        reach += (size - 1) * stride
    return False


def _interleaved_overlap(first: _Extent, second: _Extent) -> bool:
    """Ranges can cross without sharing a byte, as those of buffer[::2] and buffer[1::2] do."""
    marks = torch.zeros(max(first.end, second.end) - first.begin, dtype=torch.bool, device="cpu")
    _bytes_of(first, marks, first.begin).fill_(True)
    return bool(_bytes_of(second, marks, first.begin).any())


def _bytes_of(extent: _Extent, marks: Tensor, origin: int) -> Tensor:
    width = extent.tensor.element_size()
    strides = [stride * width for stride in extent.tensor.stride()]
    return marks.as_strided((*extent.tensor.shape, width), (*strides, 1), extent.begin - origin)
