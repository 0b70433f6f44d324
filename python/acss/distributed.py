"""Norms and losses over parameters that are sharded (DTensor) or replicated (DDP)."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from acss_kernels import torch_private


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Any:
    if not is_dtensor(tensor):
        return tensor
    local = torch_private.local_shard(tensor)
    return local.wait() if hasattr(local, "wait") else local


def distribute_like(local: Tensor, param: Any, shape: Sequence[int] | None = None) -> Tensor:
    """The whole has the parameter's shape, unless another is given."""
    if not is_dtensor(param):
        return local
    from torch.distributed.tensor import DTensor

    mesh, placements = param.device_mesh, param.placements
    whole = param if shape is None else torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def placed_like(tensor: Any, param: Any) -> Any:
    """The tensor in the parameter's placements: a Partial gradient is reduced here."""
    if is_dtensor(tensor) and is_dtensor(param) and tensor.placements != param.placements:
        return tensor.detach().redistribute(placements=param.placements)
    return tensor


def whole_tensor(tensor: Any) -> Tensor:
    if not is_dtensor(tensor):
        return tensor
    return tensor.to(tensor.device_mesh.device_type).full_tensor()  # its shards may be offloaded


def local_indices(param: Any, indices: np.ndarray) -> np.ndarray:
    """Where elements of the flattened whole lie in this rank's flattened shard, or −1."""
    if not is_dtensor(param) or not param.dim():
        return indices
    from torch.distributed.tensor import Replicate, distribute_tensor

    local, is_here = np.zeros_like(indices), np.ones(len(indices), dtype=bool)
    for dim, wanted in enumerate(np.unravel_index(indices, param.shape)):
        # Sharding the coordinates as the parameter is sharded shows which ones this rank holds.
        shape = [size if at == dim else 1 for at, size in enumerate(param.shape)]
        placements = [
            p if getattr(p, "dim", None) == dim else Replicate() for p in param.placements
        ]
        coordinates = torch.arange(shape[dim]).view(shape)
        shard = distribute_tensor(coordinates, param.device_mesh, placements, src_data_rank=None)
        held = shard.to_local().flatten().cpu().numpy()
        place = np.full(shape[dim], -1)
        place[held] = np.arange(len(held))
        local, is_here = local * len(held) + place[wanted], is_here & (place[wanted] >= 0)
    return np.where(is_here, local, -1)


def has_peers() -> bool:
    """Whether there are other ranks. They may be unrelated jobs."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def reduce_over(group: Any, values: Tensor) -> Tensor:
    """The sum over the ranks, as a new tensor."""
    # A group may take only some devices' tensors: NCCL does not take offloaded shards' sums.
    served = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
    total = values.to(values.device if values.device.type in served else served[0], copy=True)
    dist.all_reduce(total, group=group)
    return total.to(values.device)


class Sharding:
    """Each rank's sums count by the share of the ranks that hold the same elements."""

    def __init__(self, params: Sequence[Any]) -> None:
        meshes = {param.device_mesh for param in params if is_dtensor(param)}
        widest = max(meshes, key=lambda mesh: mesh.size())
        ranks = set(widest.mesh.flatten().tolist())
        if widest.size() == dist.get_world_size() or any(
            not ranks.issuperset(mesh.mesh.flatten().tolist()) for mesh in meshes
        ):
            self.group = dist.group.WORLD
        else:
            self.group = (
                widest if widest.ndim == 1 else torch_private.flattened_mesh(widest)
            ).get_group()
        shares = [self.share_of(param) for param in params]
        self._shares = torch.tensor(shares, dtype=torch.float64, device="cpu")[:, None]

    def share_of(self, param: Any) -> float:
        return self._shard_count(param) / dist.get_world_size(self.group)

    @staticmethod
    def _shard_count(param: Any) -> int:
        if not is_dtensor(param):
            return 1
        if any(placement.is_partial() for placement in param.placements):
            raise NotImplementedError("a DTensor parameter with a Partial placement has no norm")
        placements = zip(param.device_mesh.shape, param.placements, strict=True)
        return math.prod(size for size, placement in placements if not placement.is_replicate())

    def all_reduce(self, sums: Tensor, per_tensor: bool, weights: Tensor | None = None) -> Tensor:
        """The sums over all ranks, in one all-reduce: of three scalars unless `per_tensor`."""
        self._shares = self._shares.to(sums.device)
        rows = sums[:-1] * (self._shares if weights is None else self._shares * weights)
        total = rows.sum(0, keepdim=True)
        return reduce_over(self.group, torch.cat([rows, total]) if per_tensor else total)
