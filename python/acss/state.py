"""Keeps `optimizer.state` in the form that the kernels take, whatever was done to it meanwhile."""

from collections.abc import Collection, Container, Iterable
from typing import Any

import torch
from torch import Tensor

from acss.distributed import distribute_like, is_dtensor, local_part, placed_like
from acss.parameters import Parameters
from acss_kernels.layout import COUNTERS, Column
from acss_kernels.native import extension
from acss_kernels.rules import UpdateRule
from acss_kernels.state import empty_state, state_dtypes

State = dict[Tensor, dict[str, Any]]


class StateStore:
    def __init__(self, rule: UpdateRule) -> None:
        self.rule = rule
        # torch.optim.SGD has no step count. Its momentum starts with the first step, though, and
        # whether that one was skipped is known only on the device.
        self.hidden_steps: dict[Tensor, Tensor] = {}
        self._hidden_column: list[Tensor | None] | None = None

    def fill(
        self, columns: list[Any], wanted: Collection[int], state: State, parameters: Parameters
    ) -> None:
        """Looks the tensors up afresh, so that edits to `state` count."""
        keys = self.rule.keys
        found = extension.state_columns(state, parameters.tensors, [keys[c] for c in wanted])
        for column, tensors in zip(wanted, found, strict=True):
            columns[column] = tensors if column in COUNTERS else parameters.local(tensors)
        if not self.hidden_steps or Column.STEP not in wanted:
            return
        if self._hidden_column is None:
            self._hidden_column = list(map(self.hidden_steps.get, parameters.tensors))
        shown, hidden = columns[Column.STEP], self._hidden_column
        if extension.where_present(shown, shown):
            hidden = [h if s is None else s for s, h in zip(shown, hidden, strict=True)]
        columns[Column.STEP] = hidden

    def keep_only(self, parameters: Parameters) -> None:
        counts = self.hidden_steps.items()
        self.hidden_steps = {p: count for p, count in counts if id(p) in parameters.by_id}
        self._hidden_column = None

    @torch.no_grad()
    def conform(
        self, state: State, param: Tensor, group: dict[str, Any], unfit: Container[int]
    ) -> None:
        """Makes these columns' tensors anew, with the values that they had if they existed."""
        entry, dtypes = state[param], state_dtypes(self.rule, group, param)
        if (
            Column.LOW_BITS not in dtypes
            or getattr(entry.get("low_bits"), "dtype", 0) != torch.int16
        ):
            entry.pop("low_bits", None)  # torch.optim's loader casts them, which destroys them
        if not self.rule.shows_step and Column.STEP in dtypes:
            self._conform_momentum_count(entry, param, dtypes)
            del dtypes[Column.STEP]
        for column, dtype in dtypes.items():
            key = self.rule.keys[column]
            if column in unfit or entry.get(key) is None:
                value = entry.get(key)
                value = self.rule.initial_value(column, group) if value is None else value
                entry[key] = _converted(value, param, column, dtype)

    def start_afresh(self, state: State, param: Tensor, group: dict[str, Any]) -> None:
        state.pop(param, None)
        self.conform(state, param, group, unfit=())

    def _conform_momentum_count(
        self, entry: dict[str, Any], param: Tensor, dtypes: dict[int, Any]
    ) -> None:
        count, self._hidden_column = self.hidden_steps.pop(param, entry.pop("step", 1)), None
        if entry.get(self.rule.keys[Column.STATE0]) is None:
            count = 0
        counter = _converted(count, param, Column.STEP, dtypes[Column.STEP])
        if dtypes[Column.STATE0] == torch.bfloat16:
            entry["step"] = counter  # it seeds the state's rounding, so a checkpoint needs it
        else:
            self.hidden_steps[param] = counter

    def check_shapes(self, entry: dict[str, Any], param: Tensor, columns: Iterable[int]) -> None:
        for column in columns:
            key = self.rule.keys[column]
            if (value := entry.get(key)) is None:
                continue
            if column in COUNTERS:
                if not (
                    value.numel() == 1
                    if isinstance(value, Tensor)
                    else isinstance(value, int | float)
                ):
                    raise ValueError(f"the state {key!r} must be one number, not {value!r}")
            elif not isinstance(value, Tensor) or value.shape != param.shape:
                found = (
                    f"shape {tuple(value.shape)}"
                    if isinstance(value, Tensor)
                    else repr(type(value))
                )
                raise ValueError(
                    f"the state {key!r} of a parameter of shape {tuple(param.shape)} has {found}"
                )
            elif _is_freed(local_part(value)):
                raise ValueError(f"the storage of the state {key!r} has been freed or shrunk")


def _is_freed(tensor: Tensor) -> bool:
    return extension.is_plain(tensor) and not tensor.is_meta and not extension.has_memory(tensor)


def _converted(value: Any, param: Any, column: int, dtype: torch.dtype) -> Tensor:
    tensor = empty_state(local_part(param), column, dtype)
    if not isinstance(value, Tensor):
        tensor.fill_(complex(value, value) if tensor.is_complex() else value)
    elif column in COUNTERS:
        tensor.copy_(local_part(value).reshape(()))
    else:
        if is_dtensor(param) and not is_dtensor(value):
            from torch.distributed.tensor import distribute_tensor

            value = distribute_tensor(
                value, param.device_mesh, param.placements, src_data_rank=None
            )
        value = local_part(placed_like(value, param))
        tensor.copy_(value.to_dense() if value.is_sparse else value)
    return tensor if column in COUNTERS else distribute_like(tensor, param)
