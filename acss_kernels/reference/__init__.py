"""The kernels in plain torch, for any device.

Tensors are joined into flat batches, worked on together, and written back with foreach copies. The
decision is the CPU kernels' own, so a call waits for the device a few times, but never per tensor.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from acss_kernels.launch import READ_SCALARS, WRITTEN_SCALARS, Job, Launch
from acss_kernels.layout import (
    COUNTERS,
    CPU,
    SLOTS,
    Action,
    Column,
    RowStep,
    field_names,
    scalar_device,
)
from acss_kernels.native import extension
from acss_kernels.reference import blocks, codecs, rules
from acss_kernels.torch_private import foreach_copy

_BATCH = 1 << 22  # elements; it bounds the temporaries


@torch.no_grad()
def run(job: Job, launch: Launch) -> None:
    if launch.reduces:
        assert launch.sums is not None
        launch.sums.copy_(_reduce(job, launch.paired))
    if not launch.decides:
        return
    summaries = job.table.row_summaries()
    batches = defaultdict(list)
    for row, step in enumerate(_decide(job, launch, [used for _, used in summaries])):
        if summaries[row][1] >> Column.GRAD & 1:
            batches[summaries[row][1], summaries[row][0], *step].append(row)
    for (used, _, *step), rows in batches.items():
        columns = {c: job.operands.columns[c] for c in Column if used >> c & 1}
        for batch in _batches(rows, columns[Column.GRAD]):
            cells = {column: [entries[r] for r in batch] for column, entries in columns.items()}
            _update(cells, step, launch)


def _batches(rows: Sequence[int], tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    batch: list[int] = []
    size = 0
    for row in rows:
        if batch and size + tensors[row].numel() > _BATCH:
            yield batch
            batch, size = [], 0
        batch.append(row)
        size += tensors[row].numel()
    if batch:
        yield batch


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    flat = [_as_real(tensor).reshape(-1) for tensor in tensors]
    return torch.cat(flat) if len(flat) > 1 else flat[0]


def _write(tensors: Sequence[Tensor], flat: Tensor) -> None:
    parts = flat.split([tensor.numel() * (1 + tensor.is_complex()) for tensor in tensors])
    values = [
        torch.complex(*part.view(*like.shape, 2).unbind(-1))
        if like.is_complex()
        else part.view(like.shape)
        for part, like in zip(parts, tensors, strict=True)
    ]
    foreach_copy(list(tensors), values)


def _reduce(job: Job, paired: bool) -> Tensor:
    grads = job.operands.columns[Column.GRAD]
    probe_grads = job.operands.columns[Column.PROBE_GRAD] or [None] * len(grads)
    leads = [h if g is None else g for g, h in zip(grads, probe_grads, strict=True)]
    device = scalar_device(job.device)
    sums = torch.zeros(len(grads) + 1, 3, dtype=torch.float64, device=device)
    by_dtype = defaultdict(list)
    for row, lead in enumerate(leads):
        if lead is not None and lead.numel():
            by_dtype[lead.dtype].append(row)

    def joined(column: Sequence[Tensor | None], batch: list[int]) -> Tensor:
        found = [column[row] for row in batch]
        pairs = zip(found, batch, strict=True)
        return _joined([torch.zeros_like(leads[row]) if t is None else t for t, row in pairs])

    def products(g: Tensor, probe_g: Tensor) -> Tensor:
        g = g.to(device).double()
        change = g - probe_g.to(device).double() if paired else torch.zeros_like(g)
        return torch.stack([g * g, change * change, g * change])

    for batch in (batch for rows in by_dtype.values() for batch in _batches(rows, leads)):
        g = joined(grads, batch)
        probe_g = joined(probe_grads, batch) if paired else g
        if len(batch) == 1:  # which may be far larger than a batch
            slices = zip(g.split(_BATCH), probe_g.split(_BATCH), strict=True)
            sums[batch[0]] = torch.stack([products(*pair).sum(1) for pair in slices]).sum(0)
        else:
            sizes = [leads[row].numel() * (1 + leads[row].is_complex()) for row in batch]
            sums[batch] = torch.stack([p.sum(1) for p in products(g, probe_g).split(sizes, 1)])
    sums[-1] = sums[:-1].sum(0)
    return sums


def _decide(job: Job, launch: Launch, used: list[int]) -> list[list[float]]:
    """A RowStep for each row. The counters are read and advanced together."""
    counters = torch.ones(len(used), len(COUNTERS), dtype=torch.float64, device=CPU)
    found = []
    for at, column in enumerate(COUNTERS):
        rows = [row for row, columns in enumerate(used) if columns >> column & 1]
        if tensors := [job.operands.columns[column][row] for row in rows]:
            values = _joined(tensors)
            counters[rows, at] = values.to(CPU).double()
            found.append((tensors, rows, at, values.dtype))
    words = extension.WORDS["RowStep"]["words"]
    steps = torch.empty(len(used), words, dtype=torch.float64, device=CPU)
    scalars = {name: getattr(launch, name) for name in (*READ_SCALARS, *WRITTEN_SCALARS)}
    on_host = {name: tensor.to(CPU) for name, tensor in scalars.items() if tensor is not None}
    job.table.decide_on_cpu(replace(launch, **on_host), counters, steps)
    for name in on_host.keys() & WRITTEN_SCALARS:
        scalars[name].copy_(on_host[name])
    if launch.action == Action.UPDATE:
        for tensors, rows, at, dtype in found:
            _write(tensors, counters[rows, at].to(dtype).to(job.device))
    return steps.tolist()


def _update(cells: dict[int, list[Tensor]], step: list[float], launch: Launch) -> None:
    params, is_probe = cells[Column.PARAM], launch.action == Action.PROBE
    if launch.writes(Column.SAVED):
        foreach_copy(cells[Column.SAVED], params)
    if not step[RowStep.MOVES]:
        if launch.from_saved:
            foreach_copy(params, cells[Column.SAVED])
        return
    name, _, state_names, coefficient_names = extension.RULES[launch.rule]
    raw = _joined(cells[Column.SAVED if launch.from_saved else Column.PARAM])
    real = torch.promote_types(raw.dtype, torch.float32)
    has_low_bits = Column.LOW_BITS in cells
    w = codecs.join(raw, _joined(cells[Column.LOW_BITS])) if has_low_bits else raw.to(real)
    given = _joined(cells[Column.GRAD]).to(real)
    g = given * step[RowStep.PRESCALE] * step[RowStep.GAIN]
    if step[RowStep.WEIGHT_DECAY]:
        g = g + step[RowStep.WEIGHT_DECAY] * w

    slots = dict(zip(field_names(state_names), SLOTS, strict=False))
    stored = {key: _read_state(cells, slot, launch) for key, slot in slots.items() if slot in cells}
    state = SimpleNamespace(**{key: stored[key].to(real) if key in stored else 0 for key in slots})
    coefficients = dict(zip(field_names(coefficient_names), step[len(RowStep) :], strict=False))
    direction = getattr(rules, name)(g, state, SimpleNamespace(**coefficients))
    moved = step[RowStep.SHRINK] * w - step[RowStep.LR] * direction

    # As in csrc/update.h, a weight that would overflow stays where it is.
    overflows = ~(moved.abs() <= torch.finfo(raw.dtype).max)
    moved = torch.where(overflows if is_probe else overflows & given.isfinite(), w, moved)
    dither = int(step[RowStep.DITHER])
    if has_low_bits and cells[Column.LOW_BITS][0].dtype == torch.int8:
        moved = codecs.coarsened(moved, raw.dtype, dither)
    narrowed = codecs.narrow(moved, raw.dtype)
    _write(params, narrowed)
    if is_probe:
        return
    if has_low_bits:
        low = cells[Column.LOW_BITS]
        _write(low, codecs.low_bits(moved, narrowed, low[0].dtype))
    for key, before in stored.items():
        value = codecs.narrow(getattr(state, key), before.dtype, dither)
        _write_state(cells, slots[key], launch, value, dither)


def _coded_tensors(cells: dict[int, list[Tensor]], slot: int, launch: Launch) -> Iterator[Any]:
    """Each one's codes, its own scales, whether it is a square, and its order in memory."""
    at = SLOTS.index(slot)
    is_square = bool(extension.SQUARES[launch.rule] >> at & 1)
    for codes, scales in zip(cells[slot], cells[Column.SCALES], strict=True):
        yield codes, scales[..., at], is_square, blocks.memory_order(codes)


def _read_state(cells: dict[int, list[Tensor]], slot: int, launch: Launch) -> Tensor:
    if Column.SCALES not in cells:
        return _joined(cells[slot])
    return _joined([blocks.decode(*each) for each in _coded_tensors(cells, slot, launch)])


def _write_state(
    cells: dict[int, list[Tensor]], slot: int, launch: Launch, flat: Tensor, dither: int
) -> None:
    if Column.SCALES not in cells:
        _write(cells[slot], flat)
        return
    parts = flat.split([codes.numel() for codes in cells[slot]])
    for part, (codes, scales, is_square, order) in zip(
        parts, _coded_tensors(cells, slot, launch), strict=True
    ):
        if codes.numel():
            new = blocks.encode(part.view(codes.shape), len(scales), is_square, order, dither)
            codes.copy_(new[0])
            scales.copy_(new[1])
