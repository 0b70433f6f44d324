"""Registers the kernels as `torch.ops.acss`. docs/ops.md describes the arguments."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from acss_kernels.launch import COLUMN_COUNT, Launch, Operands, argument_name, make_group
from acss_kernels.layout import AS_GIVEN, WIDE, Action, Column, Format, scalar_device
from acss_kernels.misfits import freed_error
from acss_kernels.native import extension
from acss_kernels.plan import Plan
from acss_kernels.rules import SGD, rule_named
from acss_kernels.selection import select_backend
from acss_kernels.torch_private import written_arguments

Tensors = list[Tensor]
_library = torch.library.Library("acss", "DEF")
_increment_versions = torch.autograd.graph.increment_version


def _refuse_dynamic_views(written: Tensors) -> None:
    """Inductor gives wrong results for these, with any custom op that writes its arguments."""
    by_storage = defaultdict[torch.UntypedStorage, list[Any]](list)
    for tensor in written:
        by_storage[tensor.untyped_storage()] += [(*tensor.shape, tensor.storage_offset())]
    for views in by_storage.values():
        if len(views) > 1 and any(isinstance(n, torch.SymInt) for view in views for n in view):
            raise ValueError(
                "with dynamic shapes, torch.compile cannot write several views of one buffer. "
                "Give each tensor its own memory, or compile with dynamic=False."
            )


def _op(schema: str, returns_sums: bool = False) -> Callable[[Callable[..., Any]], None]:
    def register(function: Callable[..., Any]) -> None:
        def fake(first: Tensors, *args: Any, **kwargs: Any) -> Tensor | None:
            tensors = [t for a in (first, *args) for t in (a if isinstance(a, list) else [a])]
            # This also serves as the Meta kernel, where a real tensor would silently go unwritten.
            if any(type(t) in (Tensor, torch.nn.Parameter) for t in tensors):
                return function(first, *args, **kwargs)
            given, op = (first, *args), getattr(torch.ops.acss, name).default
            lists = [given[at] for at, _, is_written in written_arguments(op) if is_written]
            _refuse_dynamic_views([tensor for each in lists for tensor in each])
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


@lru_cache(maxsize=32)
def _kept_plan(thread: int, backend: str | None, rows: int, first_shape: Any) -> Plan:
    return Plan(partial(select_backend, backend))


def _plan(tensors: Tensors, backend: str | None) -> Plan:
    """Any plan is right for any operands, but one that has seen them has less to check."""
    first_shape = tensors[0].shape if tensors and not tensors[0].is_nested else None
    return _kept_plan(threading.get_ident(), backend, len(tensors), first_shape)


def _columns(lists: dict[int, Tensors]) -> list[Any]:
    """The lists by column. `saved` and `probe_grads` may be left empty."""
    columns: list[Any] = [None] * COLUMN_COUNT
    lead = min(lists)
    for column, tensors in lists.items():
        if len(tensors) == len(lists[lead]):
            columns[column] = tensors
        elif tensors or column == Column.GRAD:
            raise ValueError(
                f"{argument_name(column)} has {len(tensors)} tensors, but {argument_name(lead)} "
                f"has {len(lists[lead])}"
            )
    return columns


def _operands(
    lists: dict[int, Tensors], state: Tensors, name: str, lr: Tensor, options: list[float]
) -> Operands:
    rule = rule_named(name)
    if len(options) != len(rule.option_names) or not all(map(math.isfinite, options)):
        raise ValueError(f"options must come from acss_kernels.rule_options({name!r}, ...)")
    columns, count = _columns(lists), len(lists[Column.PARAM])
    is_centered = dict(zip(rule.option_names, options, strict=True)).get("centered")
    group = make_group(count, _checked("lr", lr), tuple(options), AS_GIVEN)
    if is_centered:
        is_narrowed = len(state) > count and state[count].dtype == torch.float32
        group = group._replace(state_format=Format.FLOAT32 if is_narrowed else WIDE)
    state_columns = group.state_columns(rule, storage=0)
    if len(state) == count * (len(state_columns) + 1):
        state_columns.append(Column.LOW_BITS)
    elif len(state) == count * (len(state_columns) + 2):  # with 8 bits
        state_columns += [Column.SCALES if state_columns else Column.STEP, Column.LOW_BITS]
    if len(state) != count * len(state_columns):
        raise ValueError(
            f"state has {len(state)} tensors, but these options need {len(state_columns)} for each "
            f"of {count} params: make it with acss_kernels.new_state"
        )
    for at, column in enumerate(state_columns):
        columns[column] = state[at * count : (at + 1) * count]
    return Operands(rule, columns, [group])


def _checked_cap(r_max: float) -> float:
    if not 0 < r_max < math.inf:
        raise ValueError(f"r_max must be positive and finite, not {r_max}")
    return r_max


def _checked(name: str, tensor: Tensor) -> Tensor:
    if tensor.is_meta or tensor.layout != torch.strided or not tensor.is_floating_point():
        raise TypeError(f"{name} must be a dense floating-point tensor with data")
    if not extension.has_memory(tensor):
        raise freed_error(name)
    return tensor


def _private_copy(name: str, tensor: Tensor | None) -> Tensor | None:
    """It cannot overlap anything that the kernel writes."""
    return None if tensor is None else _checked(name, tensor).detach().clone()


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
    columns = _columns({Column.PARAM: params, Column.GRAD: grads, Column.SAVED: saved})
    if columns[Column.SAVED] is None:
        raise ValueError("saved needs a tensor for each of params")
    group = make_group(len(params), _checked("lr", lr), (-1.0 if maximize else 1.0,))
    _plan(params, backend).bind(Operands(SGD, columns, [group])).run(Launch(Action.PROBE))
    _increment_versions(params + saved)


@_op("sums(Tensor[] grads, Tensor[] probe_grads, str? backend=None)", returns_sums=True)
def _sums(grads: Tensors, probe_grads: Tensors, backend: str | None = None) -> Tensor:
    columns = _columns({Column.GRAD: grads, Column.PROBE_GRAD: probe_grads})
    return _plan(grads, backend).sums(grads, columns[Column.PROBE_GRAD])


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
    lists = {Column.PARAM: params, Column.GRAD: grads, Column.SAVED: saved}
    operands = _operands(lists, state, rule, lr, options)
    launch = Launch(from_saved=bool(saved), grad_scale=_private_copy("grad_scale", grad_scale))
    launch.sums = launch.measured = _private_copy("sums", sums)
    if r_max is not None:
        launch.r_max, launch.normalize, launch.per_tensor = (
            _checked_cap(r_max),
            normalize,
            per_tensor,
        )
        if sums is None:
            raise ValueError("r_max needs sums")
    shapes = [(len(params) + 1, 3)] + ([] if per_tensor else [(1, 3)])
    if sums is not None and sums.shape not in shapes:
        raise ValueError(f"sums has shape {tuple(sums.shape)}; expected one of {shapes}")
    if grad_scale is not None and grad_scale.numel() != 1:
        raise ValueError(f"grad_scale must have one element, not shape {tuple(grad_scale.shape)}")
    _plan(params, backend).bind(operands).run(launch)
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
    lists = {Column.PARAM: params, Column.GRAD: grads, Column.SAVED: saved}
    operands = _operands(lists | {Column.PROBE_GRAD: probe_grads}, state, rule, lr, options)
    launch = Launch(from_saved=bool(saved), reduces=True, r_max=_checked_cap(r_max))
    launch.normalize, launch.per_tensor = normalize, per_tensor
    sums = _plan(params, backend).bind(operands).run(launch)
    _increment_versions(params + state)
    assert sums is not None
    return sums
