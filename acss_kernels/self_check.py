"""Runs one small step on a backend, and compares it with the plain-torch backend's on the CPU."""

from typing import Any

import torch
from torch import Tensor

from acss_kernels import backends
from acss_kernels.backends import Backend
from acss_kernels.launch import COLUMN_COUNT, Group, Launch, Operands
from acss_kernels.layout import CPU, Action, Column
from acss_kernels.plan import Plan
from acss_kernels.rules import ADAM, SGD, rule_options
from acss_kernels.state import new_state

_SIZES = (20_003, 5, 0)  # several blocks and a tail, less than one pack, and nothing


def _step(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """A probe and an Adam update. The inputs are formulas, so that no generator is touched."""

    def waves(frequency: float) -> list[Tensor]:
        ramps = [torch.arange(size, dtype=torch.float32, device=CPU) for size in _SIZES]
        return [(frequency * ramp + 1).sin().to(device, dtype) for ramp in ramps]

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


def mismatch(
    backend: Backend, device: torch.device, dtype: torch.dtype = torch.float32
) -> str | None:
    """What went wrong, or None if the results agree."""
    tolerance = 100 * torch.finfo(dtype).eps if dtype.itemsize > 2 else 0.02
    with torch.no_grad():
        expected = _step(backends.load("reference"), CPU, dtype)
        try:
            found = _step(backend, device, dtype)
        except Exception as error:  # a driver or a compiler may raise anything
            return f"it failed on a small case ({type(error).__name__}: {error})"
    for ours, right in zip(found, expected, strict=True):
        if right.numel() and not (ours - right).abs().max() <= tolerance * right.abs().max():
            return "its result on a small case differs from the reference's"
    return None
