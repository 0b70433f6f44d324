"""Allocates state as views of flat buffers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from acss_kernels.native import extension
from acss_kernels.rules import Settings, UpdateRule, rule_named
from acss_kernels.table import CARRY, HALF_DTYPES, LOW_BITS, STATE0, STEP, column_dtype

_ALIGNMENT = 64  # bytes: a cache line, which streaming stores need


def dense_strides(like: Tensor) -> tuple[int, ...]:
    """The strides of a gapless tensor whose dimensions lie in the same order."""
    return like.stride() if like.is_contiguous() else torch.empty_like(like, device="meta").stride()


def has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    dimensions = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return not tensor.numel() or all(size == 1 or own == other for size, own, other in dimensions)


def flat_views(params: Sequence[Tensor], column: int, fill: float | None = None) -> list[Tensor]:
    """The column's tensor for each parameter, cut from one buffer per device and dtype."""
    views: list[Any] = [None] * len(params)
    buckets = defaultdict(list)
    for index, param in enumerate(params):
        buckets[param.device, param.dtype].append(index)
    # Buffers made under inference_mode could not be written outside it.
    with torch.inference_mode(False):
        for (device, param_dtype), indices in buckets.items():
            dtype = column_dtype(column, param_dtype)
            if column in (STEP, CARRY):
                cut: Sequence[Tensor] = _buffer(len(indices), dtype, device, fill).unbind()
            else:
                cut = _cut([params[index] for index in indices], dtype, device, fill)
            for index, view in zip(indices, cut, strict=True):
                views[index] = view
    return views


def _cut(
    params: list[Tensor], dtype: torch.dtype, device: torch.device, fill: float | None
) -> list[Tensor]:
    unit = _ALIGNMENT // dtype.itemsize
    offsets = [0]
    for param in params:
        offsets.append(offsets[-1] + -(-param.numel() // unit) * unit)
    buffer = _buffer(offsets.pop(), dtype, device, fill)
    return [
        buffer.as_strided(param.shape, dense_strides(param), offset)
        for param, offset in zip(params, offsets, strict=True)
    ]


def _buffer(size: int, dtype: torch.dtype, device: torch.device, fill: float | None) -> Tensor:
    buffer = torch.empty(size, dtype=dtype, device=device)
    advise_huge_pages(buffer.untyped_storage())
    if fill is not None:
        buffer.fill_(complex(fill, fill) if dtype.is_complex else fill)
    return buffer


def advise_huge_pages(storage: torch.UntypedStorage) -> None:
    """Touching fresh memory a small page at a time costs several sweeps over it."""
    if storage.device.type == "cpu":
        extension.advise_huge_pages(storage.data_ptr(), storage.nbytes())


def initial_value(rule: UpdateRule, column: int, settings: Settings) -> float:
    if column == STATE0 and rule.initial_value:
        return settings[rule.initial_value]
    return 1 if column == CARRY else 0


def new_state(rule: str, params: Sequence[Tensor], **settings: Any) -> list[Tensor]:
    """The ops' `state` argument, for the keyword arguments of the rule's torch.optim class.

    It holds one tensor per parameter for each state key in turn, ending with the low bits if
    any parameter has 16 bits.
    """
    spec = rule_named(rule)
    checked = spec.checked_settings(settings)
    used = spec.used_columns(spec.options(checked))
    columns = [column for column in spec.keys if used >> column & 1 and column != LOW_BITS]
    wanted = [(p, c, initial_value(spec, c, checked)) for c in columns for p in params]
    if any(param.dtype in HALF_DTYPES for param in params):
        wanted += [(p if p.dtype in HALF_DTYPES else p.new_empty(0), LOW_BITS, 0) for p in params]
    # A buffer each: Inductor copies views that share one, and in torch 2.11 copies them back wrong.
    return [flat_views([param], column, fill)[0] for param, column, fill in wanted]
