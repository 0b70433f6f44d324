"""Allocates the update rules' state, and the copy of the weights."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from acss_kernels.launch import Group
from acss_kernels.layout import (
    COUNTERS,
    NO_FORMAT,
    SLOTS,
    Column,
    Format,
    column_dtype,
    storage_for,
)
from acss_kernels.native import extension
from acss_kernels.reference import blocks
from acss_kernels.rules import Settings, UpdateRule, rule_named

_CACHE_LINE = 64  # bytes; streaming stores need tensors that start on one
_HUGE_PAGE = 2 << 20
_FEWEST_CODED = 4096  # elements: a smaller tensor has little memory to save


def dense_strides(like: Tensor) -> tuple[int, ...]:
    """The strides of a gapless tensor whose dimensions lie in the same order."""
    return like.stride() if like.is_contiguous() else torch.empty_like(like, device="meta").stride()


def _advised(tensor: Tensor) -> Tensor:
    """Touching fresh memory a small page at a time costs several sweeps over it."""
    if tensor.nbytes > _HUGE_PAGE and tensor.is_cpu and type(tensor) is Tensor:
        extension.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def scales_shape(rule: UpdateRule, param: Tensor) -> tuple[int, int, int]:
    """Of 8-bit state: its lines, the blocks in each, and the state tensors that share the scales.

    A line is a row, so that rows can be sharded and gathered. Short rows would need too many
    scales, and make one line together, as do rows that do not lie one after another.
    """
    length, shortest = param.shape[1:].numel(), 4 if rule.takes_sparse else 20
    lines = len(param) if length >= shortest and blocks.memory_order(param)[0] == 0 else 1
    length = param.numel() // lines if lines else length
    return lines, -(-length // extension.BLOCK), len(rule.coded_keys) - 1


def state_dtypes(rule: UpdateRule, settings: Settings, param: Tensor) -> dict[int, torch.dtype]:
    """The dtype of each state column that a step on this parameter uses."""
    options, state_format = rule.options(settings), rule.state_format(settings)
    if state_format == Format.INT8 and param.numel() < _FEWEST_CODED and not param.is_complex():
        state_format = NO_FORMAT
    group = Group(0, 0.0, options, state_format)
    grad = param.grad if param.is_leaf else None
    grad_dtype = (
        param.grad_dtype if grad is None and param.is_leaf else getattr(grad, "dtype", None)
    )
    if (storage := storage_for(param.dtype, grad_dtype, group.state_format)) < 0:
        return {}
    columns = group.state_columns(rule, storage)
    return {column: column_dtype(storage, column, param.is_complex()) for column in columns}


def empty_state(param: Tensor, column: int, dtype: torch.dtype) -> Tensor:
    """Each has a storage of its own. Views of a shared one would each be pickled with all of it."""
    # A tensor made under inference_mode could not be written outside it.
    with torch.inference_mode(False):
        if column in COUNTERS:
            return torch.empty((), dtype=dtype, device=param.device)
        return _advised(torch.empty_like(param, dtype=dtype))


def flat_copies(params: Sequence[Tensor]) -> list[Tensor]:
    """An empty tensor like each parameter, cut from one buffer for each device and dtype."""
    copies: list[Any] = [None] * len(params)
    buckets = defaultdict(list)
    for index, param in enumerate(params):
        buckets[param.device, param.dtype].append(index)
    for (device, dtype), indices in buckets.items():
        line = _CACHE_LINE // dtype.itemsize
        starts = [0, *accumulate(-(-params[i].numel() // line) * line for i in indices)]
        with torch.inference_mode(False):
            buffer = _advised(torch.empty(starts[-1], dtype=dtype, device=device))
            for i, start in zip(indices, starts, strict=False):
                copies[i] = buffer.as_strided(params[i].shape, dense_strides(params[i]), start)
    return copies


def new_state(rule: str, params: Sequence[Tensor], **settings: Any) -> list[Tensor]:
    """The ops' `state` argument, for the keyword arguments of the rule's torch.optim class.

    It holds one tensor per parameter for each state key in turn, ending with the low bits if
    any parameter has 16 bits. `state_dtype=` is taken too. With 8 bits, the list ends with the
    scales and then the low bits. A parameter that lacks one of these has an empty tensor there.
    """
    spec = rule_named(rule)
    completed = spec.completed(settings)
    dtypes = [state_dtypes(spec, completed, param) for param in params]
    columns = {column for own in dtypes for column in own}
    if any(torch.int8 in own.values() for own in dtypes):
        columns.add(Column.LOW_BITS)
    entries = [_new_entry(spec, completed, *each) for each in zip(params, dtypes, strict=True)]
    return [
        entry[column] if column in entry else param.new_empty(0, dtype=torch.int16)
        for column in spec.keys
        if column in columns
        for param, entry in zip(params, entries, strict=True)
    ]


def _new_entry(
    rule: UpdateRule, settings: Settings, param: Tensor, dtypes: dict[int, torch.dtype]
) -> dict[int, Tensor]:
    entry = {}
    if Column.SCALES in dtypes:
        values = {slot: rule.initial_value(slot, settings) for slot in SLOTS if slot in dtypes}
        entry = coded_state(rule, param, scales_shape(rule, param), values)
    for column in dtypes.keys() - entry.keys():
        tensor = empty_state(param, column, dtypes[column])
        entry[column] = tensor.fill_(rule.initial_value(column, settings))
    return entry


def coded_state(
    rule: UpdateRule, param: Tensor, shape: Sequence[int], values: Mapping[int, Tensor | float]
) -> dict[int, Tensor]:
    """The codes of each column's values, and their scales, which have this shape."""
    with torch.inference_mode(False):
        scales = torch.zeros(shape, dtype=torch.int16, device=param.device)
    entry = {Column.SCALES: scales}
    for column, value in values.items():
        codes = entry[column] = empty_state(param, column, torch.int8).zero_()
        if param.numel() and (isinstance(value, Tensor) or value):
            whole = torch.as_tensor(value, device=param.device).expand(param.shape)
            new = blocks.encode(whole, shape[0], rule.is_square(column), blocks.memory_order(codes))
            codes.copy_(new[0])
            scales[..., SLOTS.index(column)] = new[1]
    return entry
