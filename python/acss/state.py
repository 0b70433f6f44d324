"""Keeps `optimizer.state` in the form that the kernels take, whatever was done to it meanwhile."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice, repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

from acss.distributed import distribute_like, local_part, placed_like
from acss.roster import Roster
from acss_kernels.rules import UpdateRule
from acss_kernels.state import dense_strides, flat_views, has_strides, initial_value
from acss_kernels.table import (
    CARRY,
    GRAD,
    HALF_DTYPES,
    LOW_BITS,
    STATE0,
    STEP,
    Operands,
    column_dtype,
)

State = dict[Tensor, dict[str, Any]]
_NO_STATE: dict[str, Any] = {}


class StateStore:
    def __init__(self, rule: UpdateRule, hidden_steps: dict[Tensor, Tensor] | None = None) -> None:
        self.rule = rule
        # torch.optim.SGD has no step count, but whether the first step was skipped is known only
        # on the device. 16-bit parameters show theirs, since the state's dither depends on it.
        self.hidden_steps = hidden_steps or {}

    def hides(self, column: int, param: Tensor) -> bool:
        return column == STEP and not self.rule.counts_steps and param.dtype not in HALF_DTYPES

    def fill(self, columns: list[Any], state: State, roster: Roster, used: int) -> None:
        """Looks the tensors up afresh, so that edits to `state` count."""
        entries = _look_up(state, roster.params, repeat(_NO_STATE))
        for column, key in self.rule.keys.items():
            if not used >> column & 1:
                continue
            if column == STEP and self.hidden_steps:
                shown = map(dict.get, entries, repeat(key))
                columns[column] = _look_up(self.hidden_steps, roster.params, shown)
            else:
                tensors = list(map(dict.get, entries, repeat(key)))
                columns[column] = tensors if column in (STEP, CARRY) else roster.local(tensors)

    def repair(
        self,
        operands: Operands,
        rows: Sequence[int],
        state: State,
        roster: Roster,
        groups: Sequence[dict[str, Any]],
    ) -> None:
        """Creates the state that these rows lack, and converts what no longer fits them."""
        rows = [row for row in rows if operands.columns[GRAD][row] is not None]
        group_of = roster.group_of_row
        wanted = [
            (roster.params[row], groups[group_of[row]], operands.groups[group_of[row]].used)
            for row in rows
        ]
        if self.conform(state, wanted):
            used = sum(1 << c for c, entries in enumerate(operands.columns) if entries is not None)
            fresh: list[Any] = [None] * len(operands.columns)
            self.fill(fresh, state, roster, used)
            for column, entries in enumerate(fresh):
                if entries is not None:
                    operands.columns[column][:] = entries

    def recreate(self, state: State, groups: Sequence[dict[str, Any]]) -> None:
        """Moves state that a namesake's constructor made into flat buffers."""
        state.clear()
        self.conform(state, self.everything(groups))

    def everything(self, groups: Sequence[dict[str, Any]]) -> list[tuple[Tensor, Any, int]]:
        masks = [self.rule.used_columns(self.rule.options(group)) for group in groups]
        return [(p, g, used) for g, used in zip(groups, masks, strict=True) for p in g["params"]]

    def conform(
        self, state: State, wanted: Sequence[tuple[Tensor, Any, int]], copy_all: bool = False
    ) -> bool:
        """Gives each (parameter, group, used columns) its tensors. Returns whether any changed."""
        work = defaultdict(list)
        for param, group, used in wanted:
            entry = state.get(param, _NO_STATE)
            for column, key in self.rule.keys.items():
                if not used >> column & 1 or (
                    column == LOW_BITS and param.dtype not in HALF_DTYPES
                ):
                    continue
                value = entry.get(key)
                if column == STEP and not self.rule.counts_steps:
                    value = self._momentum_steps(param, entry)
                elif column == LOW_BITS and getattr(value, "dtype", None) != torch.int16:
                    value = None  # torch.optim's loader casts them, which destroys them
                if value is not None:
                    _check_shape(key, value, column, param)
                is_misplaced = column == STEP and (key in entry) == self.hides(column, param)
                if copy_all or is_misplaced or not _fits(value, column, param):
                    fill = initial_value(self.rule, column, group)
                    work[column].append((param, fill if value is None else value))
        for column, items in work.items():
            self._allocate(state, column, items)
        return bool(work)

    def _momentum_steps(self, param: Tensor, entry: dict[str, Any]) -> Any:
        if entry.get(self.rule.keys[STATE0]) is None:
            return None
        return self.hidden_steps.get(param, entry.get("step", 1))

    @torch.no_grad()
    def _allocate(self, state: State, column: int, items: list[tuple[Tensor, Any]]) -> None:
        key, first = self.rule.keys[column], items[0][1]
        is_uniform = all(not isinstance(value, Tensor) and value == first for _, value in items)
        views = flat_views([local_part(p) for p, _ in items], column, first if is_uniform else None)
        for (param, value), view in zip(items, views, strict=True):
            if isinstance(value, Tensor):
                value = _local_value(value, column, param)
                view.copy_(value.to_dense() if value.is_sparse else value.reshape(view.shape))
            elif not is_uniform:
                view.fill_(complex(value, value) if view.is_complex() else value)
            if self.hides(column, param):
                self.hidden_steps[param] = view
                state[param].pop(key, None)
            else:
                state[param][key] = (
                    view if column in (STEP, CARRY) else distribute_like(view, param)
                )
                if column == STEP:
                    self.hidden_steps.pop(param, None)


def _look_up(table: dict[Tensor, Any], params: list[Tensor], defaults: Iterable[Any]) -> list[Any]:
    # Hashing a tensor runs Python code, and a table mostly has every parameter, in order.
    if len(table) == len(params) and all(map(is_, table, params)):
        return list(table.values())
    return list(map(table.get, params, defaults)) if table else list(islice(defaults, len(params)))


def _local_value(value: Tensor, column: int, param: Any) -> Tensor:
    if (
        column not in (STEP, CARRY)
        and local_part(param) is not param
        and local_part(value) is value
    ):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)
    return local_part(placed_like(value, param))


def _check_shape(key: str, value: Any, column: int, param: Tensor) -> None:
    if column in (STEP, CARRY):
        if not (
            value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)
        ):
            raise ValueError(f"the state {key!r} must be one number, not {value!r}")
    elif not isinstance(value, Tensor) or value.shape != param.shape:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(
            f"the state {key!r} of a parameter of shape {tuple(param.shape)} has {found}"
        )


def _fits(value: Any, column: int, param: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.is_sparse:
        return False
    local, like = local_part(value), local_part(param)
    if local.device != like.device or local.dtype != column_dtype(column, like.dtype):
        return False
    return column in (STEP, CARRY) or (
        local.shape == like.shape and has_strides(local, dense_strides(like))
    )
