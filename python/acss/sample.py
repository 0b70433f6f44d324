"""A few thousand elements, spread evenly over the parameters, that stand for all of them."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acss.distributed import local_indices, reduce_over
from acss.parameters import Parameters
from acss_kernels.sparse import SparseRows

SIZE = 4096
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def _positions(total: int) -> np.ndarray:
    """One in each of `SIZE` equal stretches. A fixed stride could keep to one column of a matrix,
    so the place within a stretch varies."""
    if total <= SIZE:
        return np.arange(total)
    counts = np.arange(SIZE + 1)
    starts = counts * total // SIZE
    return starts[:-1] + (counts[:-1] * _GOLDEN_RATIO % 1 * np.diff(starts)).astype(np.int64)


class Sample:
    """It depends on the parameters' shapes alone, and not on their layout or sharding."""

    def __init__(self, parameters: Parameters, rows: Sequence[int], device: torch.device) -> None:
        self._parameters, self._device = parameters, device
        self.key = self.key_of(parameters, rows, device)
        ends = np.cumsum([parameters.tensors[row].numel() for row in rows])
        positions = _positions(int(ends[-1]))
        owners = np.searchsorted(ends, positions, side="right")
        self.size = len(positions)
        self._indices: dict[int, Tensor] = {}  # for each row, into this rank's flattened shard
        places, shares = [], []
        for owner in np.unique(owners).tolist():
            param, row = parameters.tensors[rows[owner]], rows[owner]
            own = np.flatnonzero(owners == owner)
            indices = local_indices(param, positions[own] - (ends[owner] - param.numel()))
            self._indices[row] = torch.from_numpy(indices[indices >= 0]).to(param.device)
            places.append(own[indices >= 0])
            if parameters.is_sharded:
                shares.append(np.full(len(places[-1]), parameters.sharding.share_of(param)))
        if parameters.is_sharded:
            self._places = torch.from_numpy(np.concatenate(places)).to(device)
            self._shares = torch.from_numpy(np.concatenate(shares)).to(device)

    @staticmethod
    def key_of(parameters: Parameters, rows: Sequence[int], device: torch.device) -> Any:
        return device, [(row, parameters.tensors[row].shape) for row in rows]

    @torch.no_grad()
    def of(self, tensors: Sequence[Any], negated_rows: Container[int] = ()) -> Tensor:
        """In float64, from this rank's shard of a tensor like each parameter. None reads as 0."""
        parts = []
        for row, indices in self._indices.items():
            part = _elements(tensors[row], indices)
            if part.device != self._device:
                part = part.to(self._device, non_blocking=self._device.type == "cuda")
            parts.append(-part if row in negated_rows else part)
        values = torch.cat(parts).double()
        if not self._parameters.is_sharded:
            return values
        whole = values.new_zeros(self.size).index_copy_(0, self._places, values * self._shares)
        return reduce_over(self._parameters.sharding.group, whole)


def _elements(tensor: Any, indices: Tensor) -> Tensor:
    if isinstance(tensor, SparseRows) and len(tensor.index):
        width = tensor.values[0].numel()
        wanted = indices // width
        found = torch.searchsorted(tensor.index, wanted).clamp_(max=len(tensor.index) - 1)
        values = _elements(tensor.values, found * width + indices % width)
        return torch.where(tensor.index[found] == wanted, values, 0)
    if not isinstance(tensor, Tensor):
        return torch.zeros(len(indices), device=indices.device)
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.device != indices.device:
        indices = indices.to(tensor.device)
    if tensor.is_contiguous():
        values = tensor.view(-1).index_select(0, indices)
    else:
        coordinates = []
        for size in reversed(tensor.shape):
            coordinates.append(indices % size)
            indices = indices // size
        values = tensor[tuple(reversed(coordinates))]
    return values.real if values.is_complex() else values
