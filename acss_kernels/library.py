"""Registers the kernels as `torch.ops.acss`. docs/ops.md describes the arguments."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from acss_kernels import ops
from acss_kernels.rules import SGD, UpdateRule, rule_named
from acss_kernels.table import (
    COLUMN_NAMES,
    GRAD,
    LOW_BITS,
    PARAM,
    PROBE,
    PROBE_GRAD,
    SAVED,
    WEIGHT_COLUMNS,
    Launch,
    Operands,
    Ratio,
    make_group,
    scalar_device,
)

Tensors = list[Tensor]
_library = torch.library.Library("acss", "DEF")
_increment_versions = torch.autograd.graph.increment_version


def _op(schema: str, returns_sums: bool = False) -> Callable[[Callable[..., Any]], None]:
    def register(function: Callable[..., Any]) -> None:
        def fake(first: Tensors, *args: Any, **kwargs: Any) -> Tensor | None:
            tensors = [t for a in (first, *args) for t in (a if isinstance(a, list) else [a])]
            # This also serves as the Meta kernel, where a real tensor would silently go unwritten.
            if any(type(t) in (Tensor, torch.nn.Parameter) for t in tensors):
                return function(first, *args, **kwargs)
            if not returns_sums:
                return None
            device = scalar_device(first[0].device)
            return first[0].new_empty((len(first) + 1, 3), dtype=torch.float64, device=device)

        name = _library.define(f"{schema} -> {'Tensor' if returns_sums else '()'}")
        _library.impl(name, function, "CompositeExplicitAutograd")
        # Not differentiable: results never require grad, though parameters do.
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"acss::{name}", fake, lib=_library)

    return register


def _columns(lists: dict[int, Tensors]) -> list[Any]:
    """The lists by column. `saved` and `probe_grads` may be left empty."""
    columns: list[Any] = [None] * len(COLUMN_NAMES)
    lead = min(lists)
    for column, tensors in lists.items():
        if len(tensors) == len(lists[lead]):
            columns[column] = tensors
        elif tensors or column == GRAD:
            name, lead_name = COLUMN_NAMES[column], COLUMN_NAMES[lead]
            raise ValueError(
                f"{name} has {len(tensors)} tensors, but {lead_name} has {len(lists[lead])}"
            )
    return columns


@cache
def _option_count(rule: str) -> int:
    spec = rule_named(rule)
    return len(spec.options(spec.defaults))


def _operands(
    lists: dict[int, Tensors], state: Tensors, rule: UpdateRule, lr: Tensor, options: list[float]
) -> Operands:
    if len(options) != _option_count(rule.name) or not all(map(math.isfinite, options)):
        raise ValueError(f"options must come from acss_kernels.rule_options({rule.name!r}, ...)")
    columns, count, used = _columns(lists), len(lists[PARAM]), rule.used_columns(options)
    state_columns = [column for column in rule.keys if used >> column & 1]
    if len(state) != count * len(state_columns):
        state_columns.remove(LOW_BITS)
    if len(state) != count * len(state_columns):
        raise ValueError(
            f"state has {len(state)} tensors, but these options need {len(state_columns)} for each "
            f"of {count} params: make it with acss_kernels.new_state"
        )
    for at, column in enumerate(state_columns):
        columns[column] = state[at * count : (at + 1) * count]
    return Operands(columns, [make_group(count, used, lr, options)], None, rule.takes_sparse)


def _ratio(r_max: float, normalize: bool, per_tensor: bool) -> Ratio:
    if not 0 < r_max < math.inf:
        raise ValueError(f"r_max must be positive and finite, not {r_max}")
    return Ratio(r_max, normalize, per_tensor)


def _plain(name: str, tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    if tensor.is_meta or tensor.layout != torch.strided or not tensor.is_floating_point():
        raise TypeError(f"{name} must be a dense floating-point tensor with data")
    # A private copy cannot overlap anything that the kernel writes.
    return tensor.detach().clone()


@_op(
    "probe(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] saved, Tensor lr, "
    "bool maximize=False, str? backend=None)"
)
def _probe(
    params: Tensors,
    grads: Tensors,
    saved: Tensors,
    lr: Tensor,
    maximize: bool = False,
    backend: str | None = None,
) -> None:
    columns = _columns({PARAM: params, GRAD: grads, SAVED: saved})
    if columns[SAVED] is None:
        raise ValueError("saved needs a tensor for each of params")
    group = make_group(len(params), WEIGHT_COLUMNS, lr, (-1.0 if maximize else 1.0,))
    ops.apply(Operands(columns, [group]), Launch(SGD.index, PROBE), backend)
    _increment_versions(params + saved)


@_op("sums(Tensor[] grads, Tensor[] probe_grads, str? backend=None)", returns_sums=True)
def _sums(grads: Tensors, probe_grads: Tensors, backend: str | None = None) -> Tensor:
    return ops.sums(grads, _columns({GRAD: grads, PROBE_GRAD: probe_grads})[PROBE_GRAD], backend)


@_op(
    "update(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] state, Tensor[] saved, str rule, "
    "Tensor lr, float[] options, Tensor? sums=None, float? r_max=None, bool normalize=True, "
    "bool per_tensor=False, Tensor? grad_scale=None, str? backend=None)"
)
def _update(
    params: Tensors,
    grads: Tensors,
    state: Tensors,
    saved: Tensors,
    rule: str,
    lr: Tensor,
    options: list[float],
    sums: Tensor | None = None,
    r_max: float | None = None,
    normalize: bool = True,
    per_tensor: bool = False,
    grad_scale: Tensor | None = None,
    backend: str | None = None,
) -> None:
    spec = rule_named(rule)
    operands = _operands({PARAM: params, GRAD: grads, SAVED: saved}, state, spec, lr, options)
    launch = Launch(spec.index, from_saved=bool(saved), paired=True)
    launch.sums, launch.grad_scale = _plain("sums", sums), _plain("grad_scale", grad_scale)
    if r_max is not None:
        launch.ratio = _ratio(r_max, normalize, per_tensor)
        if sums is None:
            raise ValueError("r_max needs sums")
    shapes = [(len(params) + 1, 3)] + ([] if per_tensor else [(1, 3)])
    if sums is not None and sums.shape not in shapes:
        raise ValueError(f"sums has shape {tuple(sums.shape)}; expected one of {shapes}")
    if grad_scale is not None and grad_scale.numel() != 1:
        raise ValueError(f"grad_scale must have one element, not shape {tuple(grad_scale.shape)}")
    ops.apply(operands, launch, backend)
    _increment_versions(params + state)


@_op(
    "step(Tensor(a!)[] params, Tensor[] grads, Tensor[] probe_grads, Tensor(b!)[] state, "
    "Tensor[] saved, str rule, Tensor lr, float[] options, float r_max=10.0, "
    "bool normalize=True, bool per_tensor=False, str? backend=None)",
    returns_sums=True,
)
def _step(
    params: Tensors,
    grads: Tensors,
    probe_grads: Tensors,
    state: Tensors,
    saved: Tensors,
    rule: str,
    lr: Tensor,
    options: list[float],
    r_max: float = 10.0,
    normalize: bool = True,
    per_tensor: bool = False,
    backend: str | None = None,
) -> Tensor:
    spec = rule_named(rule)
    lists = {PARAM: params, GRAD: grads, PROBE_GRAD: probe_grads, SAVED: saved}
    launch = Launch(spec.index, from_saved=bool(saved), paired=bool(probe_grads))
    launch.ratio = _ratio(r_max, normalize, per_tensor)
    result = ops.fused(_operands(lists, state, spec, lr, options), launch, backend)
    _increment_versions(params + state)
    return result
