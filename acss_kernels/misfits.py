"""Words the errors for operands that the native table has refused."""

import torch
from torch import Tensor

from acss_kernels.launch import Operands, argument_name
from acss_kernels.layout import COUNTERS, Column, Problem, column_dtype, storage_for

Misfit = tuple[int, int, int]  # a row, a Column and a Problem


def expected_dtype(operands: Operands, row: int, column: int) -> torch.dtype | None:
    """None if the row's leading operand has a dtype that no kernel takes."""
    lead = operands.lead(row)
    grad_dtype = getattr(operands.columns[Column.GRAD][row], "dtype", None)
    storage = storage_for(lead.dtype, grad_dtype, operands.group_of(row).state_format)
    return None if storage < 0 else column_dtype(storage, column, lead.is_complex())


def sparse_error(name: str) -> RuntimeError:
    return RuntimeError(f"{name} is sparse: only SGD and Adagrad take sparse gradients")


def explain(operands: Operands, misfit: Misfit) -> Exception:
    row, column, problem = misfit
    lead_column = operands.lead_column(row)
    assert lead_column is not None
    tensor, lead = operands.columns[column][row], operands.columns[lead_column][row]
    name, lead_name = f"{argument_name(column)}[{row}]", f"{argument_name(lead_column)}[{row}]"
    if problem == Problem.UNREADABLE:
        return _explain_unreadable(name, tensor, column)
    if problem == Problem.FREED:
        return freed_error(name)
    if problem == Problem.DEVICE:
        return ValueError(f"{name} is on {tensor.device}, but {lead_name} is on {lead.device}")
    if problem == Problem.FORMAT:
        if dtype := expected_dtype(operands, row, column):
            return TypeError(f"{name} has dtype {tensor.dtype}, but {lead_name} needs {dtype}")
        return TypeError(
            f"{name} has dtype {tensor.dtype}; expected float32, float64, bfloat16, float16, "
            "complex64 or complex128"
        )
    shape = tuple(tensor.shape)
    if column == Column.SCALES:
        return ValueError(f"{name}, of shape {shape}, does not fit {lead_name}")
    if column in COUNTERS:
        return ValueError(f"{name} must have one element, not shape {shape}")
    return ValueError(f"{name} has shape {shape}, but {lead_name} has shape {tuple(lead.shape)}")


def freed_error(name: str) -> ValueError:
    return ValueError(f"the storage of {name} has been freed or shrunk")


def _explain_unreadable(name: str, tensor: object, column: int) -> Exception:
    if not isinstance(tensor, Tensor):
        return TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_meta:
        return ValueError(f"{name} is a meta tensor, which has no data")
    if tensor.is_nested or tensor.is_mkldnn or tensor.is_quantized:
        return TypeError(f"{name} is a nested, mkldnn or quantized tensor, which is not supported")
    if tensor.layout != torch.strided:
        if column in (Column.GRAD, Column.PROBE_GRAD):
            return sparse_error(name)
        return TypeError(f"{name} is sparse; only gradients may be")
    return TypeError(f"{name} is a {type(tensor).__name__}, which needs backend='reference'")
