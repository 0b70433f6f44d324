"""Describes tensors to the native table, for devices and subclasses whose memory it cannot read."""

from typing import Any

import torch
from torch import Tensor

from acss_kernels.native import extension

_INT, _FLOAT, _BRAIN_FLOAT, _COMPLEX = 0, 2, 4, 5  # DLPack's type codes
_SPAN = 1 << 42  # more bytes than any storage has


def _has_storage(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not is_wrapper and tensor.device.type not in ("xla", "lazy")


class Addresses:
    """Addresses that overlap where tensors do. On MPS, `data_ptr()` is only a buffer's handle."""

    def __init__(self) -> None:
        self._owners: dict[int, tuple[int, object]] = {}

    def of(self, tensor: Tensor) -> int:
        has_storage = _has_storage(tensor)
        if has_storage and tensor.device.type in ("cpu", "cuda"):
            return tensor.data_ptr()
        owner = tensor.untyped_storage() if has_storage else tensor
        number, _ = self._owners.setdefault(id(owner), (len(self._owners), owner))
        return (1 << 62) + number * _SPAN + int(tensor.storage_offset()) * tensor.element_size()


def describe(columns: list[Any]) -> list[Any]:
    addresses, devices = Addresses(), dict[torch.device, int]()

    def described(tensor: Any) -> Any:
        """An ellipsis stands for what no backend can take."""
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            return None if tensor is None else ...
        if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
            return ...
        dtype, available = tensor.dtype, _SPAN
        if _has_storage(tensor):
            offset = int(tensor.storage_offset()) * dtype.itemsize
            available = tensor.untyped_storage().nbytes() - offset
        code = _COMPLEX if dtype.is_complex else _FLOAT if dtype.is_floating_point else _INT
        return extension.TensorDescription(
            addresses.of(tensor),
            available,
            devices.setdefault(tensor.device, len(devices)),
            _BRAIN_FLOAT if dtype == torch.bfloat16 else code,
            8 * dtype.itemsize,
            tensor.shape,
            tensor.stride(),
        )

    return [None if column is None else list(map(described, column)) for column in columns]
