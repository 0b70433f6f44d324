"""Sparse gradients as dense rows, so that a step costs what the touched rows cost."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class SparseRows(NamedTuple):
    index: Tensor  # type: ignore[assignment]  # sorted, without repeats
    values: Tensor  # a row for each entry of `index`
    row_count: int  # of the whole tensor

    def spread_over(self, index: Tensor) -> "SparseRows":
        """The same tensor with a row for each entry of `index`, which includes its own."""
        if len(index) == len(self.index):
            return self
        values = self.values.new_zeros(len(index), *self.values.shape[1:])
        values.index_copy_(0, torch.searchsorted(index, self.index), self.values)
        return SparseRows(index, values, self.row_count)

    def to_dense(self) -> Tensor:
        return self.spread_over(torch.arange(self.row_count, device=self.index.device)).values


def union(first: Tensor, second: Tensor) -> Tensor:
    return first if torch.equal(first, second) else torch.cat([first, second]).unique()


def as_rows(grad: Tensor) -> SparseRows | Tensor:
    """An embedding's gradient is sparse in its first dimension alone. Others are made dense."""
    if grad.sparse_dim() != 1:
        return grad.to_dense()
    grad = grad.coalesce()
    return SparseRows(grad.indices()[0], grad.values(), len(grad))


def aligned(grad: Any, probe_grad: Any) -> list[Tensor | None]:
    """g and g′ as dense tensors whose elements correspond. Either may be None or dense."""
    pair = [grad, probe_grad]
    if isinstance(grad, SparseRows) and isinstance(probe_grad, SparseRows):
        index = union(grad.index, probe_grad.index)
        return [each.spread_over(index).values for each in pair]
    is_alone = grad is None or probe_grad is None
    return [
        (each.values if is_alone else each.to_dense()) if isinstance(each, SparseRows) else each
        for each in pair
    ]
