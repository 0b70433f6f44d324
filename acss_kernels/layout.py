"""The enums and records of csrc/plan.h, under Python's names, and the dtypes of its formats."""

import re
from enum import IntEnum
from typing import Any

import torch

from acss_kernels.native import extension


def field_names(listing: str) -> list[str]:
    return [name.strip() for name in listing.split(",")]


def _enum(name: str) -> Any:
    """`kProbeGrad` and `grad_norm` become `PROBE_GRAD` and `GRAD_NORM`."""
    members = [re.sub(r"^k(?=[A-Z])", "", field) for field in field_names(extension.NAMES[name])]
    return IntEnum(name, [re.sub(r"\B(?=[A-Z])", "_", m).upper() for m in members], start=0)


Column = _enum("Column")
Format = _enum("Format")
Action = _enum("Action")
Phase = _enum("Phase")
Problem = _enum("Problem")
Status = _enum("Status")
RowStep = _enum("RowStep")

SLOTS = (Column.STATE0, Column.STATE1, Column.STATE2)
COUNTERS = (Column.STEP, Column.MU_PRODUCT)
GRADIENTS = (Column.GRAD, Column.PROBE_GRAD)

DTYPES: list[torch.dtype] = [getattr(torch, each.name.lower()) for each in Format]
HALF_DTYPES = (torch.bfloat16, torch.float16)
NO_FORMAT = -1
AS_GIVEN, WIDE = extension.STATE_AS_GIVEN, extension.WIDE_STATE  # csrc/python/table.h explains
CPU = torch.device("cpu")


def format_of(dtype: torch.dtype | None) -> int:
    """A complex number is stored as two of its parts."""
    real = dtype.to_real() if dtype in (torch.complex64, torch.complex128) else dtype
    return DTYPES.index(real) if real in DTYPES else NO_FORMAT


def storage_for(weight: torch.dtype, grad: torch.dtype | None, state_format: int) -> int:
    """An index into csrc/codecs.h's storages, or -1 for weights that none of them can hold."""
    if weight.is_complex and state_format in (Format.BFLOAT16, Format.INT8):
        state_format = Format.FLOAT32
    storage = extension.storage_for(format_of(weight), format_of(grad), state_format)
    if storage < 0:  # the gradient will be converted
        return extension.storage_for(format_of(weight), format_of(weight), state_format)
    return storage


def column_dtype(storage: int, column: int, is_complex: bool = False) -> torch.dtype:
    dtype = DTYPES[extension.STORAGES[storage][column]]
    return dtype.to_complex() if is_complex and column not in COUNTERS else dtype


def scalar_device(device: torch.device) -> torch.device:
    """Where the float64 scalars of a device's tensors live. Not every device has float64."""
    return device if device.type in ("cuda", "meta") else CPU
