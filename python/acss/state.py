"""Keeps `optimizer.state` in the form that the kernels take, whatever was done to it meanwhile."""

from collections.abc import Collection, Container, Iterable
from typing import Any

import torch
from torch import Tensor

from acss import coded_state
from acss.distributed import distribute_like, is_dtensor, local_part, placed_like
from acss.parameters import Parameters
from acss_kernels.layout import COUNTERS, SLOTS, Column
from acss_kernels.native import extension
from acss_kernels.rules import UpdateRule
from acss_kernels.state import empty_state, state_dtypes

State = dict[Tensor, dict[str, Any]]
_LARGE = 1 << 19  # elements, from which a tensor gains from the huge pages of `empty_state`


class StateStore:
    def __init__(self, rule: UpdateRule) -> None:
        self.rule = rule
        self.has_codes = False  # whether any group asks for 8-bit state
        # torch.optim.SGD has no step count. Its momentum starts with the first step, though, and
        # whether that one was skipped is known only on the device.
        self.hidden_steps: dict[Tensor, Tensor] = {}
        self._hidden_column: list[Tensor | None] | None = None

    def fill(
        self, columns: list[Any], wanted: Collection[int], state: State, parameters: Parameters
    ) -> None:
        """Looks the tensors up afresh, so that edits to `state` count."""
        keys = self.rule.keys
        found = extension.look_up_state(state, parameters.tensors, [keys[c] for c in wanted])
        for column, tensors in zip(wanted, found, strict=True):
            if self.has_codes and (key := self.rule.coded_keys.get(column)):
                (coded,) = extension.look_up_state(state, parameters.tensors, [key])
                tensors = [c if t is None else t for t, c in zip(tensors, coded, strict=True)]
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

    def _dtypes(self, param: Tensor, group: dict[str, Any]) -> dict[int, torch.dtype]:
        dtypes = state_dtypes(self.rule, group, param)
        if Column.SCALES in dtypes and not coded_state.can_be_coded(self.rule, param):
            return state_dtypes(self.rule, group | {"state_dtype": torch.bfloat16}, param)
        return dtypes

    def _key(self, column: int, dtype: torch.dtype) -> str:
        return (self.rule.coded_keys if dtype == torch.int8 else self.rule.keys)[column]

    @torch.no_grad()
    def conform(
        self, state: State, param: Tensor, group: dict[str, Any], unfit: Container[int]
    ) -> None:
        """Makes these columns' tensors anew, with the values that they had if they existed."""
        entry, dtypes = state[param], self._dtypes(param, group)
        coded_state.resize_low_bits(entry, param, dtypes.get(Column.LOW_BITS))
        if not self.rule.shows_step and Column.STEP in dtypes:
            self._conform_momentum_count(entry, param, dtypes)
            del dtypes[Column.STEP]
        elif not self.rule.shows_step and entry.keys() <= {"step", "low_bits"}:
            entry.pop("step", None)  # it only seeded the rounding of a low byte
        slots = [slot for slot in SLOTS if dtypes.get(slot) == torch.int8]
        if not (slots and coded_state.is_laid_out_for(self.rule, entry, param, slots)):
            if coded_state.slots_in(self.rule, entry):
                unfit = self.rule.keys
            coded_state.decode(self.rule, entry)
            if slots:
                self._encode(entry, param, group, slots)
                dtypes = {c: t for c, t in dtypes.items() if c not in (*slots, Column.SCALES)}
        for column, dtype in dtypes.items():
            key = self._key(column, dtype)
            if column == Column.SCALES:
                entry[key] = _copied_scales(entry[key], param) if column in unfit else entry[key]
            elif column in unfit or getattr(entry.get(key), "dtype", None) != dtype:
                value = entry.get(key)
                value = self.rule.initial_value(column, group) if value is None else value
                entry[key] = _converted(value, param, column, dtype)

    def _encode(
        self, entry: dict[str, Any], param: Tensor, group: dict[str, Any], slots: list[int]
    ) -> None:
        values = {}
        for slot in slots:
            if (value := entry.pop(self.rule.keys[slot], None)) is None:
                values[slot] = self.rule.initial_value(slot, group)
            else:
                values[slot] = local_part(_converted(value, param, slot, torch.float32))
        entry.update(coded_state.encode(self.rule, param, values))

    def conform_if_unlike(self, state: State, param: Tensor, group: dict[str, Any]) -> None:
        entry = state[param]
        wanted = {self._key(c, dtype): dtype for c, dtype in self._dtypes(param, group).items()}
        wanted.pop("step", None)
        if any(getattr(entry.get(key), "dtype", None) != dtype for key, dtype in wanted.items()):
            self.check_shapes(entry, param, self.rule.keys)
            self.conform(state, param, group, unfit=())

    def start_afresh(self, state: State, param: Tensor, group: dict[str, Any]) -> None:
        state.pop(param, None)
        self.conform(state, param, group, unfit=())

    def _conform_momentum_count(
        self, entry: dict[str, Any], param: Tensor, dtypes: dict[int, Any]
    ) -> None:
        keys = self.rule.keys[Column.STATE0], self.rule.coded_keys[Column.STATE0]
        has_momentum = any(entry.get(key) is not None for key in keys)
        count = self.hidden_steps.pop(param, entry.pop("step", int(has_momentum)))
        self._hidden_column = None
        if Column.STATE0 in dtypes and not has_momentum:
            count = 0
        counter = _converted(count, param, Column.STEP, dtypes[Column.STEP])
        if {torch.bfloat16, torch.int8} & set(dtypes.values()):
            entry["step"] = counter  # it seeds the rounding, so a checkpoint needs it
        else:
            self.hidden_steps[param] = counter

    def check_shapes(self, entry: dict[str, Any], param: Tensor, columns: Iterable[int]) -> None:
        keys = [(c, self.rule.keys[c]) for c in columns if c != Column.SCALES]
        for column, key in (*keys, *self.rule.coded_keys.items()):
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
        coded_state.check(self.rule, entry, param)


def _is_freed(tensor: Tensor) -> bool:
    return extension.is_plain(tensor) and not tensor.is_meta and not extension.has_memory(tensor)


def _converted(value: Any, param: Any, column: int, dtype: torch.dtype) -> Tensor:
    if type(value) is Tensor and _can_be_cloned(value, param, column, dtype):
        return value.clone()  # a third of the time, which counts over thousands of small tensors
    tensor = empty_state(local_part(param), column, dtype)
    if not isinstance(value, Tensor):
        tensor.fill_(complex(value, value) if tensor.is_complex() else value)
    elif column in COUNTERS:
        tensor.copy_(local_part(value).reshape(()))
    else:
        value = _own_shard(value, param)
        tensor.copy_(value.to_dense() if value.is_sparse else value)
    return tensor if column in COUNTERS else distribute_like(tensor, param)


def _can_be_cloned(value: Tensor, param: Any, column: int, dtype: torch.dtype) -> bool:
    if value.dtype != dtype or value.device != param.device or torch.is_inference_mode_enabled():
        return False
    if column in COUNTERS:
        return not value.dim()
    is_small = value.layout == torch.strided and value.numel() < _LARGE
    return is_small and value.stride() == param.stride() and not is_dtensor(param)


def _copied_scales(scales: Tensor, param: Tensor) -> Tensor:
    with torch.inference_mode(False):
        own = _own_shard(scales, param).to(local_part(param).device, copy=True).contiguous()
    return distribute_like(own, param, scales.shape)


def _own_shard(value: Tensor, param: Any) -> Tensor:
    if is_dtensor(param) and not is_dtensor(value):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)
    return local_part(placed_like(value, param))
