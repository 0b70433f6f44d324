"""The slow path for rows that kernels cannot take as they are: refuse them, or pass copies."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from acss_kernels.overlap import check_exact_overlap
from acss_kernels.state import dense_strides, has_strides
from acss_kernels.table import (
    CARRY,
    COLUMN_NAMES,
    DTYPES,
    GRAD,
    PARAM,
    PROBE_GRAD,
    STEP,
    Operands,
    column_dtype,
)

_SUPPORTED = (*DTYPES, torch.complex64, torch.complex128)
WriteBacks = list[tuple[Tensor, Tensor]]


def stage(
    operands: Operands, rows: Sequence[int], written: int, needs_pointers: bool
) -> tuple[Operands, WriteBacks]:
    """Operands whose given rows are real, dense and alike, and the copies to write back."""
    staged = replace(operands, columns=[c and list(c) for c in operands.columns])
    write_backs: WriteBacks = []
    groups = operands.row_groups()
    for row in rows:
        cells = list(operands.cells(row, groups[row]))
        if not cells:
            continue
        lead_column, lead = cells[0]
        for column, tensor in cells:
            name = f"{COLUMN_NAMES[column]}[{row}]"
            _check_kind(name, tensor, column, operands.takes_sparse, needs_pointers)
            _check_match(name, tensor, column, f"{COLUMN_NAMES[lead_column]}[{row}]", lead)
        strides = dense_strides(lead if lead.layout == torch.strided else lead.to_dense())
        for column, tensor in cells:
            original = tensor.detach()
            if needs_pointers and type(original) is not Tensor:
                original = original.as_subclass(Tensor)
            ready = original if column in (STEP, CARRY) else _laid_out(original, strides)
            if ready is not original and written >> column & 1:
                write_backs.append((original, ready))
            staged.columns[column][row] = torch.view_as_real(ready) if ready.is_complex() else ready
    # The native table sees only the copies, and so not what their originals overlap.
    if write_backs or not needs_pointers:
        check_exact_overlap(operands, written)
    return staged, write_backs


def _laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    is_plain = not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
    if is_plain and has_strides(tensor, strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _check_kind(
    name: str, tensor: object, column: int, takes_sparse: bool, needs_pointers: bool
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_meta:
        raise ValueError(f"{name} is a meta tensor, which has no data")
    if tensor.is_nested or tensor.is_mkldnn:
        raise TypeError(f"{name} is a nested or mkldnn tensor, which is not supported")
    if column in (PARAM, GRAD, PROBE_GRAD) and tensor.dtype not in _SUPPORTED:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected one of {_SUPPORTED}")
    if tensor.layout != torch.strided:
        if column not in (GRAD, PROBE_GRAD):
            raise TypeError(f"{name} is sparse; only gradients may be")
        if not takes_sparse:
            raise RuntimeError(f"{name} is sparse: only SGD and Adagrad take sparse gradients")
    elif type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        if needs_pointers:
            kind = type(tensor).__name__
            raise TypeError(f"{name} is a {kind}, which only backend='reference' can take")
    elif tensor.numel() and not tensor._is_zerotensor() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"the storage of {name} has been freed")


def _check_match(name: str, tensor: Tensor, column: int, lead_name: str, lead: Tensor) -> None:
    if tensor.device != lead.device:
        raise ValueError(f"{name} is on {tensor.device}, but {lead_name} is on {lead.device}")
    if tensor.dtype != (dtype := column_dtype(column, lead.dtype)):
        raise TypeError(f"{name} has dtype {tensor.dtype}, but {lead_name} needs {dtype}")
    if column in (STEP, CARRY):
        if tensor.numel() != 1:
            raise ValueError(f"{name} must have one element, not shape {tuple(tensor.shape)}")
    elif tensor.shape != lead.shape:
        shape, expected = tuple(tensor.shape), tuple(lead.shape)
        raise ValueError(f"{name} has shape {shape}, but {lead_name} has shape {expected}")
