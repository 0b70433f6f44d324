"""The copy of the weights that a probe takes, and that the update starts from."""

from typing import Any

from torch import Tensor

from acss import refusals
from acss.distributed import local_part
from acss_kernels.state import flat_copies


def _layout(param: Tensor) -> tuple[object, ...]:
    return param.dtype, param.device, param.stride()


class SavedWeights:
    def __init__(self, count: int) -> None:
        self.copies: list[Any] = [None] * count
        self._layouts: list[object] = [None] * count

    def allocate(self, params: list[Tensor], rows: list[int]) -> None:
        for row in rows:
            self.copies[row], self._layouts[row] = None, _layout(params[row])
        for row, copy in zip(rows, flat_copies([params[row] for row in rows]), strict=True):
            self.copies[row] = copy

    def release(self) -> None:
        self.copies = [None] * len(self.copies)

    def is_outdated(self, row: int, param: Tensor) -> bool:
        """Whether the parameter has been converted since the last probe, as by `model.to()`."""
        return self._layouts[row] not in (None, _layout(local_part(param)))


def refuse_shared_memory(params: list[Tensor]) -> None:
    # Every CUDA tensor calls itself shared.
    if any(isinstance(p, Tensor) and p.is_cpu and p.untyped_storage().is_shared() for p in params):
        raise refusals.shared_weights()
