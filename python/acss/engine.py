"""Hands an optimizer's tensors to the kernels: the sums, a probe's move, and the update."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acss.coded_state import has_rows
from acss.parameters import Grads, Parameters
from acss.probe.weights import SavedWeights, refuse_shared_memory
from acss.sample import Sample
from acss.sparse_gradients import SparseGradients
from acss.state import State, StateStore
from acss.stats import StatsBuffer
from acss_kernels import sparse
from acss_kernels.launch import COLUMN_COUNT, Launch, Operands, make_group
from acss_kernels.layout import AS_GIVEN, Action, Column, Format
from acss_kernels.native import extension
from acss_kernels.plan import Binding, Plan
from acss_kernels.rules import ADADELTA, SGD, UpdateRule
from acss_kernels.selection import select_backend

Rates = Sequence[float | Tensor]  # a learning rate for each group


class Gradient(NamedTuple):
    """One evaluation's gradient, as the kernels take it."""

    local: Grads  # this rank's shards, with `SparseRows` in place of sparse tensors
    sparse_rows: Sequence[int] = ()


class Engine:
    def __init__(self, rule: UpdateRule, backend: str | None) -> None:
        self.rule, self.store, self.stats = rule, StateStore(rule), StatsBuffer()
        self._plan = Plan(partial(select_backend, backend), converts_gradients=True)
        self._groups: list[dict[str, Any]] = []
        self._state: State = {}
        self.list_parameters([])

    def follow(self, groups: list[dict[str, Any]], state: State) -> bool:
        """Call before a step. Returns whether the parameters have changed since the last."""
        self._groups, self._state = groups, state
        return not self.parameters.are_listed_in(groups)

    def list_parameters(self, groups: list[dict[str, Any]]) -> None:
        self.parameters = Parameters(groups)
        self.saved, self._sparse = SavedWeights(len(self.parameters.tensors)), SparseGradients()
        self._element_count: int | None = None
        self._sample: Sample | None = None
        self._conformed: list[int] | None = None
        if groups:
            self.store.keep_only(self.parameters)

    def prepare(self, grads: Grads, will_update: bool = True) -> Gradient:
        parameters = self.parameters
        if extension.all_plain(grads):
            return Gradient(grads)
        local = list(parameters.local(grads))
        for row, grad in enumerate(local):
            if grad is not None and grad.is_sparse and self.rule.takes_sparse:
                param, group = parameters.tensors[row], self._groups[parameters.group_of_row[row]]
                local[row] = sparse.as_rows(grad)
                if group.get("state_dtype") == torch.int8 and not has_rows(self.rule, param):
                    local[row] = grad.to_dense()
                elif will_update:
                    local[row] = self._sparse.widened(local[row], param, group, self._state)
        rows = [row for row, grad in enumerate(local) if isinstance(grad, sparse.SparseRows)]
        return Gradient(local, rows)

    def sums(self, g: Gradient, probe_g: Gradient | None = None) -> Tensor:
        """This rank's: a row for each tensor, and then their total."""
        here, there = g.local, probe_g and probe_g.local
        if rows := {*g.sparse_rows, *(probe_g.sparse_rows if probe_g else ())}:
            here, there = list(here), list(there or [None] * len(here))
            for row in rows:
                here[row], there[row] = sparse.aligned(here[row], there[row])
        return self._plan.sums(here, there if probe_g else None)

    def sample_of(self, rows: Sequence[int], device: torch.device) -> Sample:
        if self._sample is None or self._sample.key != Sample.key_of(self.parameters, rows, device):
            self._sample = Sample(self.parameters, rows, device)
        return self._sample

    def is_zero(self, grads: Grads) -> bool:
        sums = self.sums(self.prepare(grads, will_update=False))
        if self.parameters.is_sharded:
            sums = self.parameters.sharding.all_reduce(sums, per_tensor=False)
        return bool(sums[-1, 0] == 0)

    def run(self, launch: Launch, g: Gradient, lrs: Rates, probe_g: Gradient | None = None) -> None:
        """Runs the update rule."""
        rule, groups = self.rule, []
        sizes, formats = self.parameters.group_sizes, self._state_formats()
        for size, lr, group, state_format in zip(sizes, lrs, self._groups, formats, strict=True):
            groups.append(make_group(size, lr, rule.options(group), state_format))
        columns = self._columns(launch, g)
        columns[Column.PROBE_GRAD] = probe_g and probe_g.local
        self._run(launch, Operands(rule, columns, groups, g.sparse_rows), rule.keys)
        self._sparse.note_update(self._state)

    def move(
        self, launch: Launch, g: Gradient, lrs: Rates, with_low_bits: bool = False
    ) -> Tensor | None:
        """Moves the weights along the gradient for a probe, or back. Returns the launch's sums."""
        groups = [
            make_group(size, lr, (-1.0 if group["maximize"] else 1.0,), AS_GIVEN)
            for size, lr, group in zip(self.parameters.group_sizes, lrs, self._groups, strict=True)
        ]
        if with_low_bits:
            self._state_formats()
        operands = Operands(SGD, self._columns(launch, g), groups, g.sparse_rows)
        return self._run(launch, operands, [Column.LOW_BITS] * with_low_bits)

    def _state_formats(self) -> list[int]:
        """Not every tensor of a group with 8-bit state has it, so there the kernels follow the
        state as it is. When such a group is new, its state is converted here."""
        formats = [self.rule.state_format(group) for group in self._groups]
        self.store.has_codes = Format.INT8 in formats
        if not self.store.has_codes:
            self._conformed = None
            return formats
        if formats != self._conformed:
            for param, group in zip(
                self.parameters.tensors, self.parameters.group_of_row, strict=True
            ):
                if formats[group] == Format.INT8 and self._state.get(param):
                    self.store.conform_if_unlike(self._state, param, self._groups[group])
            self._conformed = formats
        return [AS_GIVEN if each == Format.INT8 else each for each in formats]

    def _columns(self, launch: Launch, g: Gradient) -> list[Any]:
        columns: list[Any] = [None] * COLUMN_COUNT
        columns[Column.PARAM] = self.parameters.local(self.parameters.tensors)
        columns[Column.GRAD] = g.local
        if launch.from_saved or launch.action == Action.PROBE:
            columns[Column.SAVED] = self.saved.copies
        return columns

    def _run(self, launch: Launch, operands: Operands, state: Collection[int]) -> Tensor | None:
        sums = self._bind(operands, state, launch.writes(Column.SAVED)).run(launch)
        torch.autograd.graph.increment_version(
            self.parameters.having(operands.columns[Column.GRAD])
        )
        return sums

    def _bind(self, operands: Operands, state: Collection[int], saves: bool) -> Binding:
        """Creates whatever state is missing, and converts what no longer fits its parameter."""
        if state:
            self.store.fill(operands.columns, state, self._state, self.parameters)
        binding = self._plan.bind(operands)
        if binding.is_regular or not (
            unfit := binding.unfit_cells({Column.SAVED, *self.rule.keys})
        ):
            return binding
        params = operands.columns[Column.PARAM]
        if saves and (rows := [row for row, column in unfit if column == Column.SAVED]):
            refuse_shared_memory(params)
            self.saved.allocate(params, rows)
        of_state = [cell for cell in unfit if cell[1] != Column.SAVED]
        work = [(row, [c for _, c in cells]) for row, cells in groupby(of_state, lambda c: c[0])]
        for row, columns in work:
            param = self.parameters.tensors[row]
            self.store.check_shapes(self._state.get(param, {}), param, columns)
        for row, columns in work:
            group = self._groups[self.parameters.group_of_row[row]]
            self.store.conform(self._state, self.parameters.tensors[row], group, columns)
        if work:
            self.store.fill(operands.columns, state, self._state, self.parameters)
        return self._plan.bind(operands)

    def eps_norm(self) -> float:
        """Of a gradient whose entries are all eps, for the rules that divide by ‖g‖ + eps."""
        if self.rule in (SGD, ADADELTA):
            return 0.0
        if self._element_count is None:
            trained = self.parameters.having(self.parameters.grads())
            self._element_count = sum(param.numel() for param in trained)
        return self._groups[0]["eps"] * math.sqrt(self._element_count)
