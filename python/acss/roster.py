"""An optimizer's parameters as one list, with what is worked out once about them."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not, itemgetter
from typing import Any

from torch import Tensor

from acss.distributed import Sharding, data_parallel_group, is_dtensor
from acss_kernels import ops

Grads = list[Any]  # a tensor or None for each parameter
_grad, _params = attrgetter("grad"), itemgetter("params")


class Roster:
    def __init__(self, groups: Sequence[dict[str, Any]]) -> None:
        self._listed = list(chain.from_iterable(map(_params, groups)))
        self._listed_sizes = [len(group["params"]) for group in groups]
        # A parameter that is listed twice is updated once.
        distinct: dict[int, Tensor] = {}
        self.sizes = []
        for group in groups:
            before = len(distinct)
            distinct.update((id(param), param) for param in group["params"])
            self.sizes.append(len(distinct) - before)
        self.params = list(distinct.values())
        self.is_sharded = any(map(is_dtensor, self.params))

    def lists(self, groups: Sequence[dict[str, Any]]) -> bool:
        lists = list(map(_params, groups))
        return list(map(len, lists)) == self._listed_sizes and all(
            map(is_, chain.from_iterable(lists), self._listed)
        )

    @cached_property
    def group_of_row(self) -> list[int]:
        return [group for group, size in enumerate(self.sizes) for _ in range(size)]

    @cached_property
    def sharding(self) -> Sharding:
        return Sharding(self.params)

    @cached_property
    def process_group(self) -> Any:
        """The ranks that train these parameters together, or None."""
        return self.sharding.group if self.is_sharded else data_parallel_group(self.params)

    def grads(self) -> Grads:
        return list(map(_grad, self.params))

    def clear_grads(self, grads: Grads) -> None:
        for param, grad in zip(self.params, grads, strict=True):
            if grad is not None:
                param.grad = None

    def set_grads(self, grads: Grads) -> None:
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = grad

    def local(self, tensors: list[Any]) -> list[Any]:
        """This rank's shard of each parameter's tensor."""
        return Sharding.local(tensors, self.params) if self.is_sharded else tensors

    def are_zero(self, grads: Grads, backend: str | None) -> bool:
        sums = ops.sums(self.local(grads), None, backend)
        if self.is_sharded:
            sums = self.sharding.all_reduce(sums, per_tensor=False)
        return bool(sums[-1, 0] == 0)

    def having(self, grads: Grads) -> list[Tensor]:
        return list(compress(self.params, map(is_not, grads, repeat(None))))
