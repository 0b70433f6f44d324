"""The slow path, for operands that kernels cannot take as they are: it passes copies instead."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from acss_kernels.launch import Operands
from acss_kernels.layout import COUNTERS, GRADIENTS, Column, Problem
from acss_kernels.misfits import Misfit, expected_dtype
from acss_kernels.state import dense_strides


class Copy(NamedTuple):
    row: int
    column: int
    original: Tensor
    staged: Tensor
    rows: Tensor | None = None  # if only these rows of the original were copied

    def write_back(self) -> None:
        if self.rows is None:
            self.original.detach().copy_(self.staged)
        else:
            self.original.detach().index_copy_(0, self.rows, self.staged)


def gather_sparse_rows(operands: Operands, rows: Sequence[int]) -> list[Copy]:
    """Replaces each operand of these rows by the part that its sparse gradient touches."""
    copies = []
    for row in rows:
        grad, shape = operands.columns[Column.GRAD][row], operands.columns[Column.PARAM][row].shape
        for column, entries in enumerate(operands.columns):
            entry = None if entries is None else entries[row]
            if not isinstance(entry, Tensor) or entry.is_sparse:
                continue
            if entry.shape == shape or (column == Column.SCALES and entry.shape[:1] == shape[:1]):
                entries[row] = entry.detach().index_select(0, grad.index.to(entry.device))
                copies.append(Copy(row, column, entry, entries[row], grad.index))
        operands.columns[Column.GRAD][row] = grad.values
    return copies


def stage(operands: Operands, misfits: Sequence[Misfit], converts_gradients: bool) -> list[Copy]:
    """Replaces the misfits that a copy can mend. The other operands must be like a row's leading
    one, so a row whose lead is among them takes a second pass."""
    with_bad_lead = {row for row, column, _ in misfits if column == operands.lead_column(row)}
    copies = []
    for row, column, problem in misfits:
        if row in with_bad_lead and column != operands.lead_column(row):
            continue
        staged = _mended(operands, row, column, problem, converts_gradients)
        if staged is not None:
            copies.append(Copy(row, column, operands.columns[column][row], staged))
            operands.columns[column][row] = staged
    return copies


def _mended(
    operands: Operands, row: int, column: int, problem: int, converts_gradients: bool
) -> Tensor | None:
    tensor = operands.columns[column][row]
    if problem == Problem.LAYOUT:
        lead = tensor if column in COUNTERS else operands.lead(row)
        return tensor.new_empty_strided(tensor.shape, dense_strides(lead)).copy_(tensor.detach())
    if column not in GRADIENTS or not isinstance(tensor, Tensor):
        return None
    if problem == Problem.UNREADABLE and tensor.layout != torch.strided:
        return tensor.detach().to_dense() if operands.rule.takes_sparse else None
    if problem == Problem.FORMAT and converts_gradients:
        dtype = expected_dtype(operands, row, column)
        return tensor.detach().to(dtype) if dtype and torch.can_cast(tensor.dtype, dtype) else None
    return None
