"""An optimizer's parameters as one list, with what is worked out once about them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from acss.distributed import Sharding, is_dtensor, local_part, placed_like
from acss_kernels.native import extension

Grads = list[Any]  # a tensor or None for each parameter


class Parameters:
    def __init__(self, groups: Sequence[dict[str, Any]]) -> None:
        self._listed = [list(group["params"]) for group in groups]
        # A parameter that is listed twice is updated once.
        self.by_id: dict[int, Tensor] = {}
        self.group_sizes = []
        for listed in self._listed:
            before = len(self.by_id)
            self.by_id.update((id(param), param) for param in listed)
            self.group_sizes.append(len(self.by_id) - before)
        self.tensors = list(self.by_id.values())
        self.is_sharded = any(map(is_dtensor, self.tensors))

    def are_listed_in(self, groups: list[dict[str, Any]]) -> bool:
        return extension.lists_same(groups, self._listed)

    @cached_property
    def group_of_row(self) -> list[int]:
        return [group for group, size in enumerate(self.group_sizes) for _ in range(size)]

    @cached_property
    def sharding(self) -> Sharding:
        return Sharding(self.tensors)

    def process_group(self, ddp: Any) -> Any:
        """The ranks that train these parameters together, or None. `ddp` is their wrapper."""
        if self.is_sharded:
            return self.sharding.group
        return None if ddp is None else ddp.process_group

    def grads(self) -> Grads:
        return extension.attributes(self.tensors, "grad")

    def set_grads(self, grads: Grads | None) -> None:
        extension.set_gradients(self.tensors, grads)

    def having(self, grads: Grads) -> list[Tensor]:
        return extension.where_present(self.tensors, grads)

    def local(self, tensors: list[Any]) -> list[Any]:
        """This rank's shard of each parameter's tensor."""
        if not self.is_sharded:
            return tensors
        return [local_part(placed_like(t, p)) for t, p in zip(tensors, self.tensors, strict=True)]
