"""Takes gradients and the loss out of a CUDA graph's memory, which the probe's run would reuse.

`torch.compile(mode="reduce-overhead")` and `torch.cuda.make_graphed_callables` make such graphs.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from acss.probe.memory import storage_of
from acss_kernels.native import extension
from acss_kernels.torch_private import foreach_copy

_ORDINARY_POOL = (0, 0)


def has_graph_output(values: Iterable[Any]) -> bool:
    """A graph allocates from a pool of its own. Listing the pools is slow, so call this rarely."""
    storages = (storage_of(each) for each in values if isinstance(each, Tensor) and each.is_cuda)
    addresses = [storage.data_ptr() for storage in storages if storage is not None]
    if not addresses or torch.cuda.get_allocator_backend() != "native":
        return False
    return any(
        0 <= address - segment["address"] < segment["total_size"]
        for segment in torch.cuda.memory_snapshot()
        if tuple(segment["segment_pool_id"]) != _ORDINARY_POOL
        for address in addresses
    )


@torch.no_grad()
def copy_gradients_out(leaves: list[Tensor]) -> None:
    found = zip(leaves, extension.attributes(leaves, "grad"), strict=True)
    dense = [
        (leaf, grad) for leaf, grad in found if extension.is_plain(grad) and not grad.is_sparse
    ]
    if not dense:
        return
    owners, grads = map(list, zip(*dense, strict=True))
    foreach_copy(copies := list(map(torch.empty_like, grads)), grads)
    extension.set_gradients(owners, copies)
