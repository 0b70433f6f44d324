"""Allocates the update rules' state, and the copy of the weights."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from acss_kernels.launch import Group
from acss_kernels.layout import COUNTERS, Column, column_dtype, storage_for
from acss_kernels.native import extension
from acss_kernels.rules import Settings, UpdateRule, rule_named

_CACHE_LINE = 64  # bytes; streaming stores need tensors that start on one
_HUGE_PAGE = 2 << 20


def dense_strides(like: Tensor) -> tuple[int, ...]:
    """The strides of a gapless tensor whose dimensions lie in the same order."""
    return like.stride() if like.is_contiguous() else torch.empty_like(like, device="meta").stride()


def _advised(tensor: Tensor) -> Tensor:
    """Touching fresh memory a small page at a time costs several sweeps over it."""
    if tensor.nbytes > _HUGE_PAGE and tensor.is_cpu and type(tensor) is Tensor:
        extension.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def state_dtypes(rule: UpdateRule, settings: Settings, param: Tensor) -> dict[int, torch.dtype]:
    """The dtype of each state column that a step on this parameter uses."""
    options = rule.options(settings)
    group = Group(0, 0.0, options, rule.state_format(options))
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
    any parameter has 16 bits.
    """
    spec = rule_named(rule)
    completed = spec.completed(settings)
    dtypes = [state_dtypes(spec, completed, param) for param in params]
    return [
        empty_state(param, column, own[column]).fill_(spec.initial_value(column, completed))
        if column in own
        else empty_state(param.new_empty(0), Column.LOW_BITS, torch.int16)
        for column in spec.keys
        if any(column in own for own in dtypes)
        for param, own in zip(params, dtypes, strict=True)
    ]
