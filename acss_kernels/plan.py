"""A plan checks operands, binds them to a backend on each device, and runs the kernels.

The optimizers and `torch.ops.acss` are both built on it. It outlives a step, but reads every
operand afresh for each call, and redoes only the checks whose addresses have changed.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from acss_kernels.backends import Backend
from acss_kernels.launch import (
    COLUMN_COUNT,
    READ_SCALARS,
    WRITTEN_SCALARS,
    Group,
    Job,
    Launch,
    Operands,
)
from acss_kernels.layout import CPU, GRADIENTS, Column, scalar_device
from acss_kernels.misfits import Misfit, explain
from acss_kernels.native import extension
from acss_kernels.overlap import check_exact_overlap, overlap_error
from acss_kernels.reference.describe import describe
from acss_kernels.rules import SGD
from acss_kernels.staging import Copy, gather_sparse_rows, stage


@dataclass(slots=True)
class _Part:
    """The operands on one device. Rows keep their numbers, and other devices' rows are blank."""

    backend: Backend
    job: Job
    copies: Sequence[Copy] = ()
    misfits: Sequence[Misfit] = ()

    @property
    def scalar_device(self) -> torch.device:
        return scalar_device(self.job.device)

    def run(self, launch: Launch) -> None:
        self.backend.run(self.job, launch)
        for copy in self.copies:
            if launch.writes(copy.column):
                copy.write_back()


class Binding:
    """Operands that a plan has read. It is good until the plan's next `bind`."""

    __slots__ = ("_operands", "_parts")

    def __init__(self, operands: Operands, parts: list[_Part]) -> None:
        self._operands, self._parts = operands, parts

    @property
    def is_regular(self) -> bool:
        """Whether the kernels can take every operand as it is."""
        return len(self._parts) == 1 and not (self._parts[0].misfits or self._parts[0].copies)

    def unfit_cells(self, columns: Container[int]) -> list[tuple[int, int]]:
        """The (row, column) of these columns' missing or unfit tensors, for their owner to replace.

        If the operands would be refused anyway, it raises instead.
        """
        cells = set()
        for part in self._parts:
            for misfit in part.misfits:
                if misfit[1] not in columns:
                    raise explain(part.job.operands, misfit)
                cells.add(misfit[:2])
            for copy in part.copies:
                if copy.column in columns and copy.rows is None:
                    cells.add((copy.row, copy.column))
        return sorted(cells)

    def run(self, launch: Launch) -> Tensor | None:
        """Everything that can be refused is refused before any kernel runs. Returns the sums."""
        for part in self._parts:
            if part.misfits:
                raise explain(part.job.operands, part.misfits[0])
            if launch.decides:
                self._check_overlap(part)
        launch.rule = self._operands.rule.index
        launch.paired = self._operands.columns[Column.PROBE_GRAD] is not None
        first, rows = self._parts[0], len(self._operands.columns[Column.GRAD])
        if not rows:
            return torch.zeros(1, 3, dtype=torch.float64, device=CPU)
        if launch.reduces:
            launch.sums = torch.empty(rows + 1, 3, dtype=torch.float64, device=first.scalar_device)
            launch.measured = launch.sums if launch.paired else launch.measured
        if launch.sums is not None:
            launch.total_row = launch.sums.shape[0] - 1
        if launch.per_tensor:
            for each in (launch.sums, launch.measured, launch.curvature):
                if each is not None and len(each) != rows + 1:
                    raise ValueError(
                        "per_tensor needs a row for each tensor, and one for the total"
                    )
        if len(self._parts) > 1:
            self._run_on_several_devices(launch)
        else:
            _place(launch, first.scalar_device)
            first.run(launch)
        return launch.sums

    def _check_overlap(self, part: _Part) -> None:
        if any(copy.column not in GRADIENTS and copy.rows is None for copy in part.copies):
            check_exact_overlap(self._operands)
        if overlap := part.job.table.find_overlap():
            raise overlap_error(*overlap)

    def _run_on_several_devices(self, launch: Launch) -> None:
        if launch.reduces:
            assert launch.sums is not None
            launch.sums.zero_()
            for part in self._parts:
                own = torch.empty_like(launch.sums, device=part.scalar_device)
                shape: Any = {k: getattr(launch, k) for k in ("paired", "total_row")}
                part.run(Launch(reduces=True, decides=False, sums=own, **shape))
                launch.sums += own.to(launch.sums.device)
        if not launch.decides:
            return
        # Each device decides alike, from its own copy of the scalars. The first keeps the records,
        # so it goes last.
        for part in reversed(self._parts):
            own_launch = replace(launch, reduces=False)
            for name in WRITTEN_SCALARS if part is not self._parts[0] else ():
                if (tensor := getattr(launch, name)) is not None:
                    setattr(own_launch, name, tensor.clone())
            _place(own_launch, part.scalar_device)
            part.run(own_launch)


def _place(launch: Launch, device: torch.device) -> None:
    """Puts the launch's scalars on the device whose kernel will read them."""
    for name in READ_SCALARS:
        tensor = getattr(launch, name)
        if tensor is not None and not (
            tensor.dtype is torch.float64 and tensor.device == device and tensor.is_contiguous()
        ):
            setattr(launch, name, tensor.to(device).double().contiguous())
    for name in WRITTEN_SCALARS:
        if (tensor := getattr(launch, name)) is not None and tensor.device != device:
            tensor.data = tensor.to(device)


class Plan:
    def __init__(
        self, choose_backend: Callable[[torch.device], Backend], converts_gradients: bool = False
    ) -> None:
        """With `converts_gradients`, one whose dtype no kernel takes is cast, and not refused."""
        self._choose_backend, self._converts_gradients = choose_backend, converts_gradients
        self._tables: dict[torch.device, tuple[Backend, Any, dict[Any, Any]]] = {}

    def sums(self, grads: list[Any], probe_grads: list[Any] | None = None) -> Tensor:
        """A row of (Σg², Σ(g − g′)², Σg(g − g′)) for each tensor, then their total."""
        columns: list[Any] = [None] * COLUMN_COUNT
        columns[Column.GRAD], columns[Column.PROBE_GRAD] = grads, probe_grads
        binding = self.bind(Operands(SGD, columns, [Group(len(grads))]))
        sums = binding.run(Launch(reduces=True, decides=False))
        assert sums is not None
        return sums

    def bind(self, operands: Operands) -> Binding:
        part = self._bind_part(operands, _device_of(operands))
        if not part.job.table.spans_devices:
            return Binding(operands, [part])
        by_device = _split_by_device(operands).items()
        return Binding(operands, [self._bind_part(own, device) for device, own in by_device])

    def _bind_part(self, operands: Operands, device: torch.device) -> _Part:
        if (kept := self._tables.get(device)) is None:
            kept = self._tables[device] = self._choose_backend(device), extension.Table(), {}
        backend, table, cache = kept
        job = Job(operands, device, table, cache)
        part = _Part(backend, job)
        if any(group.lr_tensor is not None for group in operands.groups):
            decides_on = part.scalar_device if backend.reads_memory else CPU
            groups = [_with_lr_on(group, decides_on) for group in operands.groups]
            job.operands = replace(operands, groups=groups)
        if operands.sparse_rows:
            job.operands = job.operands.editable()
            part.copies = gather_sparse_rows(job.operands, operands.sparse_rows)
        while True:
            columns = job.operands.columns
            part.misfits = table.bind(
                operands.rule.index,
                columns if backend.reads_memory else describe(columns),
                job.operands.groups,
            )
            if not part.misfits or table.spans_devices:
                return part
            job.operands = job.operands.editable()
            if not (copies := stage(job.operands, part.misfits, self._converts_gradients)):
                return part
            # A copy of a copy is written back first.
            part.copies = [*copies, *part.copies]


def _row_device(operands: Operands, row: int) -> torch.device | None:
    lead = operands.lead(row)
    return None if lead is None else getattr(lead, "device", CPU)


def _device_of(operands: Operands) -> torch.device:
    """Of the first row that has a gradient, or else of the first parameter."""
    for row in range(len(operands.columns[Column.GRAD])):
        if (device := _row_device(operands, row)) is not None:
            return device
    params = operands.columns[Column.PARAM]
    return params[0].device if params else CPU


def _with_lr_on(group: Group, device: torch.device) -> Group:
    if (lr := group.lr_tensor) is None:
        return group
    dtype = torch.float32 if lr.dtype == torch.float32 else torch.float64
    return group._replace(lr_tensor=lr.to(device).to(dtype))


def _split_by_device(operands: Operands) -> dict[torch.device, Operands]:
    devices = [_row_device(operands, row) for row in range(len(operands.columns[Column.GRAD]))]
    parts = {}
    for device in dict.fromkeys(filter(None, devices)):
        columns = list(operands.columns)
        for column in GRADIENTS:
            if columns[column] is not None:
                pairs = zip(columns[column], devices, strict=True)
                columns[column] = [tensor if at == device else None for tensor, at in pairs]
        sparse_rows = [row for row in operands.sparse_rows if devices[row] == device]
        parts[device] = Operands(operands.rule, columns, operands.groups, sparse_rows)
    return parts
