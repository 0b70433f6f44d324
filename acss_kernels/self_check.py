"""Runs one small step on a backend, and compares it with the plain-torch backend's on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from acss_kernels import backends
from acss_kernels.backends import Backend
from acss_kernels.launch import COLUMN_COUNT, Group, Launch, Operands
from acss_kernels.layout import AS_GIVEN, CPU, Action, Column
from acss_kernels.plan import Plan
from acss_kernels.rules import ADAM, SGD, rule_options
from acss_kernels.state import new_state

_SIZES = (20_003, 5, 0)  # several blocks and a tail, less than one pack, and nothing


Case = Callable[[Backend, torch.device, torch.dtype], list[Tensor]]


def _wave(frequency: float, size: int) -> Tensor:
    """The inputs are formulas, so that no generator is touched."""
    return (frequency * torch.arange(size, dtype=torch.float32, device=CPU) + 1).sin()


def curvature_step(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """A probe and an Adam update."""

    def waves(frequency: float) -> list[Tensor]:
        return [_wave(frequency, size).to(device, dtype) for size in _SIZES]

    columns: list[Any] = [None] * COLUMN_COUNT
    params = columns[Column.PARAM] = waves(0.1)
    columns[Column.GRAD], columns[Column.SAVED] = waves(0.2), waves(0)
    plan, rows = Plan(lambda _: backend), len(params)
    plan.bind(Operands(SGD, columns, [Group(rows, 0.5, (1.0,))])).run(Launch(Action.PROBE))

    columns[Column.PROBE_GRAD] = [param.clone() for param in params]
    state = new_state("adam", params, amsgrad=True)
    group = Group(rows, 0.5, tuple(rule_options("adam", eps=0.01, amsgrad=True)))
    for at, column in zip(range(0, len(state), rows), ADAM.keys, strict=False):
        columns[column] = state[at : at + rows]
    launch = Launch(from_saved=True, reduces=True, r_max=10.0, normalize=True)
    sums = plan.bind(Operands(ADAM, columns, [group])).run(launch)
    assert sums is not None
    return [tensor.to(CPU) for tensor in (sums, *params, *columns[Column.STATE0])]


def steps_in_8_bits(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Two Adam updates, of which the second reads the state that the first has coded."""
    columns: list[Any] = [None] * COLUMN_COUNT
    # Rows of whole blocks, and rows with a tail.
    params = [torch.zeros(70, width, dtype=dtype, device=device) for width in (64, 67)]
    columns[Column.PARAM], rows = params, len(params)
    state = new_state("adam", params, state_dtype=torch.int8)
    order = Column.STEP, Column.STATE0, Column.STATE1, Column.SCALES, Column.LOW_BITS
    for at, column in enumerate(order):
        columns[column] = state[at * rows : (at + 1) * rows]
    plan, group = Plan(lambda _: backend), Group(rows, 0.5, tuple(rule_options("adam")), AS_GIVEN)
    for frequency in (0.2, 0.3):
        columns[Column.GRAD] = [(_wave(frequency, p.numel()) + 2).to(p).view_as(p) for p in params]
        plan.bind(Operands(ADAM, columns, [group])).run(Launch())
    return [param.to(CPU) for param in params]


def mismatch(
    backend: Backend,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    case: Case = curvature_step,
) -> str | None:
    """What went wrong, or None if the results agree."""
    # A last bit of the arithmetic can tip a rounding to 16 or 8 bits.
    is_coarse = dtype.itemsize == 2 or case is steps_in_8_bits
    tolerance = 0.02 if is_coarse else 100 * torch.finfo(dtype).eps
    with torch.no_grad():
        expected = case(backends.load("reference"), CPU, dtype)
        try:
            found = case(backend, device, dtype)
        except Exception as error:  # a driver or a compiler may raise anything
            return f"it failed on a small case ({type(error).__name__}: {error})"
    for ours, right in zip(found, expected, strict=True):
        if right.numel() and not (ours - right).abs().max() <= tolerance * right.abs().max():
            return "its result on a small case differs from the reference's"
    return None
