"""What AutoLR reads from the weights themselves: their size, and whether they are trained."""

import math
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

import torch
from torch import Tensor

from acss.distributed import whole_tensor

# Training makes some rows or columns much larger than others. Their mean squares vary 0.8 to 2
# times as much as chance explains in a fresh matrix, and up to 150 times in a trained one.
_TRAINED_SPREAD = 2.5
_MOST_LINES = 1024  # rows, and columns, that are read from one matrix
_SIZE_OF_ZEROS = 0.003  # only a start: the ceiling then grows with the distance travelled


class Finding(NamedTuple):
    """Of one tensor."""

    elements: int
    is_matrix: bool
    rms: float  # 0 if it says nothing
    is_trained: bool


class Survey(NamedTuple):
    elements: int
    # The median of the matrices' RMS. A mean over the elements would follow a large embedding,
    # which often starts many times larger than the layers that a high rate would harm.
    size: float
    nonzero_share: float  # of the matrices' elements. LoRA starts with half at zero
    trained_share: float  # of the elements in the nonzero ones


@torch.no_grad()
def examine(param: Tensor) -> Finding:
    """It waits for the device, and with a sharded tensor for the other ranks."""
    if not param.numel():
        return Finding(0, False, 0.0, False)
    matrix = whole_tensor(param.detach()).reshape(len(param) if param.dim() > 1 else 1, -1)
    row_step, column_step = (-(-size // _MOST_LINES) for size in matrix.shape)
    squares = matrix[::row_step, ::column_step].abs().cpu().double().square_()
    rms = math.sqrt(squares.mean())
    if not 0 < rms < math.inf:
        return Finding(param.numel(), param.dim() > 1, 0.0, False)
    # An embedding's padding row is zero from the start.
    squares = squares[squares.any(1)][:, squares.any(0)]
    is_trained = min(squares.shape) > 1 and (_is_uneven(squares) or _is_uneven(squares.T))
    return Finding(param.numel(), param.dim() > 1, rms, is_trained)


def _is_uneven(squares: Tensor) -> bool:
    rows, columns = squares.shape
    by_chance = squares.var() / columns
    # The variance of a few rows is itself uncertain.
    return bool(squares.mean(1).var() > (_TRAINED_SPREAD + 20 / (rows - 1)) * by_chance)


def summarize(findings: Sequence[Finding]) -> Survey:
    """Biases and gains count only in a model that has no matrices."""
    elements = sum(each.elements for each in findings)
    counted = [each for each in findings if each.is_matrix] or findings
    nonzero = [each for each in counted if each.rms]
    if not (count := sum(each.elements for each in nonzero)):
        return Survey(elements, _SIZE_OF_ZEROS, 1.0, 0.0)
    return Survey(
        elements,
        size=median_low(each.rms for each in nonzero),
        nonzero_share=count / sum(each.elements for each in counted),
        trained_share=sum(each.elements for each in nonzero if each.is_trained) / count,
    )
