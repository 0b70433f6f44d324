"""Works out which rows of a table a step on a sparse gradient has to touch."""

from typing import Any

from torch import Tensor

from acss.state import State
from acss_kernels.sparse import SparseRows, union
from acss_kernels.torch_private import VERSION


def _momentum(state: State, param: Tensor) -> Any:
    """A code is zero only where its value is."""
    entry = state.get(param, {})
    return entry.get("momentum_buffer", entry.get("momentum_buffer_codes"))


class SparseGradients:
    def __init__(self) -> None:
        # For each table: the rows that may have momentum, and its buffer and version at the time.
        self._moving: dict[Tensor, tuple[Tensor, Any, int | None]] = {}

    def widened(
        self, grad: SparseRows | Tensor, param: Tensor, group: dict[str, Any], state: State
    ) -> SparseRows | Tensor:
        """The gradient with a row, of zeros if need be, for each row that the update will move."""
        if not isinstance(grad, SparseRows):
            return grad
        if group["weight_decay"]:  # which moves every row
            return grad.to_dense()
        if not group.get("momentum"):
            return grad
        buffer = _momentum(state, param)
        rows, known_buffer, version = self._moving.get(param, (grad.index, None, None))
        if buffer is None:
            rows = grad.index
        elif buffer is not known_buffer or getattr(buffer, VERSION) != version:
            moves = buffer.to_dense().reshape(len(buffer), -1).any(1)
            rows = moves.nonzero()[:, 0].to(grad.index.device)
        rows = union(rows, grad.index)
        self._moving[param] = rows, buffer, getattr(buffer, VERSION, None)
        return grad.spread_over(rows)

    def note_update(self, state: State) -> None:
        """So that our own edit of a momentum buffer is not taken for somebody else's."""
        for param, (rows, _, _) in self._moving.items():
            buffer = _momentum(state, param)
            if param.grad is not None:
                is_sparse = param.grad.is_sparse  # a dense gradient may have set any row moving
                self._moving[param] = (
                    rows,
                    buffer,
                    getattr(buffer, VERSION, None) if is_sparse else -1,
                )
