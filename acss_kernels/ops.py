"""Checks operands, binds them to a backend on each device, and runs the kernels.

`torch.ops.acss` and the optimizers are both built on `sums`, `apply` and `fused`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acss_kernels.backends import Backend, select_backend
from acss_kernels.native import extension
from acss_kernels.overlap import overlap_error
from acss_kernels.staging import stage
from acss_kernels.table import (
    CPU,
    DTYPES,
    GRAD,
    PROBE_GRAD,
    Group,
    Launch,
    Operands,
    scalar_device,
)


class _Part(NamedTuple):
    """The checked operands on one device. Rows keep their numbers; other devices' are blank."""

    backend: Backend
    device: torch.device
    operands: Operands
    table: Any
    write_backs: Sequence[tuple[Tensor, Tensor]]

    def run(self, launch: Launch, sums: bool, apply: bool) -> None:
        self.backend.run(self.operands, self.table, launch, self.device, sums, apply)
        for original, copy in self.write_backs:
            original.copy_(copy)


def sums(grads: list[Any], probe_grads: list[Any] | None, backend: str | None) -> Tensor:
    """float64 (Σg², Σ(g − g′)², Σg(g − g′)) per row, then their total. None counts as zero."""
    operands = Operands([None, grads, probe_grads, *[None] * 7], [Group(len(grads), 0, ())])
    return _sum(_bind(operands, 0, backend), probe_grads is not None)


def apply(operands: Operands, launch: Launch, backend: str | None) -> None:
    """Updates, probes or restores the weights, as `launch.mode` says."""
    _apply(_bind(operands, launch.written, backend), launch)


def fused(operands: Operands, launch: Launch, backend: str | None) -> Tensor:
    """The sums and the update that depends on them, in one call. Returns the sums."""
    parts = _bind(operands, launch.written, backend)
    if len(parts) == 1 and len(operands):
        launch.sums = _new_sums(parts[0])
        parts[0].run(_placed(launch, parts[0].device), sums=True, apply=True)
    else:
        launch.sums = _sum(parts, launch.paired)
        _apply(parts, launch)
    return launch.sums


def _new_sums(part: _Part) -> Tensor:
    shape = (len(part.operands) + 1, 3)
    return torch.empty(shape, dtype=torch.float64, device=scalar_device(part.device))


def _sum(parts: list[_Part], paired: bool) -> Tensor:
    results = [_new_sums(part) for part in parts]
    if not len(parts[0].operands):
        return results[0].zero_()
    for part, result in zip(parts, results, strict=True):
        part._replace(write_backs=()).run(Launch(paired=paired, sums=result), True, False)
    for result in results[1:]:
        results[0] += result.to(results[0].device)
    return results[0]


def _apply(parts: list[_Part], launch: Launch) -> None:
    if not len(parts[0].operands):
        return
    for part in parts:
        part.run(_placed(launch, part.device), sums=False, apply=True)
        launch = launch if len(parts) == 1 else replace(launch, stats=None)


def _placed(launch: Launch, device: torch.device) -> Launch:
    """The launch with its scalars on the device whose kernel will read them."""
    device = scalar_device(device)
    if launch.stats is not None and launch.stats.device != device:
        launch.stats.data = launch.stats.to(device)
    for name in ("sums", "grad_scale", "lr_scale"):
        tensor = getattr(launch, name)
        if tensor is not None and (
            tensor.device != device or tensor.dtype != torch.float64 or not tensor.is_contiguous()
        ):
            moved: Any = {name: tensor.to(device, torch.float64).contiguous()}
            launch = replace(launch, **moved)
    return launch


def _bind(operands: Operands, written: int, backend_name: str | None) -> list[_Part]:
    """Everything that can be refused is refused here, before any device's kernel runs."""
    leads = (operands.lead(row) for row in range(len(operands)))
    lead = next((lead for lead in leads if lead is not None), None)
    device = CPU if lead is None else lead.device
    backend = select_backend(None if lead is None else backend_name, device)
    if any(group.lr_factor is not None for group in operands.groups):
        operands = replace(operands, groups=[_with_lr_on(g, device) for g in operands.groups])

    table = extension.Table(operands.columns, operands.groups) if backend.needs_pointers else None
    write_backs: Sequence[tuple[Tensor, Tensor]] = ()
    if table is None or table.mixed_devices or table.irregular:
        if len(by_device := _split_by_device(operands)) > 1:
            return [part for each in by_device for part in _bind(each, written, backend_name)]
        rows = range(len(operands)) if table is None else table.irregular
        if operands.repair:
            operands.repair(operands, rows)
            if table is not None:
                table = extension.Table(operands.columns, operands.groups)
                rows = table.irregular
        if rows:
            operands, write_backs = stage(operands, rows, written, backend.needs_pointers)
            if table is not None:
                table = extension.Table(operands.columns, operands.groups)
                if table.irregular:
                    raise ValueError(
                        f"the memory of entry {table.irregular[0]} cannot be addressed"
                    )
    if table is not None and written and (overlap := table.find_overlap(written)):
        raise overlap_error(*overlap)
    return [_Part(backend, device, operands, table, write_backs)]


def _with_lr_on(group: Group, device: torch.device) -> Group:
    if group.lr_factor is None:
        return group
    dtype = torch.float32 if group.lr_factor.dtype == torch.float32 else torch.float64
    lr = group.lr_factor.to(scalar_device(device), dtype)
    return group._replace(lr_factor=lr, lr_address=lr.data_ptr(), lr_dtype=DTYPES.index(dtype))


def _split_by_device(operands: Operands) -> list[Operands]:
    leads = map(operands.lead, range(len(operands)))
    devices = [None if lead is None else lead.device for lead in leads]
    distinct = [device for device in dict.fromkeys(devices) if device is not None]
    if len(distinct) < 2:
        return [operands]
    parts = []
    for device in distinct:
        columns = list(operands.columns)
        for column in (GRAD, PROBE_GRAD):
            if columns[column] is not None:
                pairs = zip(columns[column], devices, strict=True)
                columns[column] = [tensor if at == device else None for tensor, at in pairs]
        parts.append(replace(operands, columns=columns))
    return parts
