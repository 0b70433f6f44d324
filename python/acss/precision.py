"""Finds out whether autocast rounded a gradient. The closure has left that context by now."""

import heapq
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from acss.distributed import reduce_over
from acss_kernels.table import HALF_DTYPES

_SAMPLED_TENSORS, _SAMPLE, _ENOUGH_VALUES = 8, 1024, 16
_GRAPH_NODES = 4096


def autocast_dtype(
    loss: Any, grads: Sequence[Any], device: torch.device, group: Any
) -> torch.dtype | None:
    """The 16-bit dtype in use, float32 for none, or None if these gradients cannot tell."""
    found = _dtype_in_graph(loss) or _dtype_in_values(grads)
    if group is None:
        return found
    candidates = (*HALF_DTYPES, torch.float32)
    votes = reduce_over(group, torch.tensor([float(found == c) for c in candidates], device=device))
    return next((c for c, vote in zip(candidates, votes.tolist(), strict=True) if vote), None)


def _dtype_in_graph(loss: Any) -> torch.dtype | None:
    nodes = [getattr(loss, "grad_fn", None)]
    seen: set[Any] = set()
    while nodes and len(seen) < _GRAPH_NODES:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            for metadata in node._input_metadata:
                if metadata.dtype in HALF_DTYPES:
                    return metadata.dtype
            nodes += [following for following, _ in node.next_functions]
    return None


def _dtype_in_values(grads: Sequence[Any]) -> torch.dtype | None:
    """For compiled or detached losses: 16-bit results, and short sums of them, end in zero bits."""
    dense = [g for g in grads if g is not None and g.dtype == torch.float32 and not g.is_sparse]
    dense = [grad for grad in dense if grad.numel()]
    verdict = None
    for grad in heapq.nlargest(_SAMPLED_TENSORS, dense, key=Tensor.numel):
        positions = torch.linspace(0, grad.numel() - 1, _SAMPLE, dtype=torch.float64, device="cpu")
        values = grad.detach().take(positions.long().to(grad.device)).cpu()
        values = values[values.isfinite() & (values != 0)].unique()
        if len(values):
            verdict = torch.float32
        if len(values) >= _ENOUGH_VALUES:
            bits = values.view(torch.int32)
            # Small whole numbers end in zeros too, but leave the eighth binary digit unused.
            if (bits & 0x1F == 0).float().mean() > 0.75 and (
                bits & 0x1FFFF != 0
            ).float().mean() > 0.25:
                return torch.bfloat16  # float16 looks like a sum of bfloat16s: assume the coarser
    return verdict
