"""8-bit state in `optimizer.state`: its keys, its sharding, and conversion to and from wider state.

Beside the codes, an entry has their `scales`, and a `block_order` that says how the codes lay in
memory when they were cut into blocks. A distributed checkpoint would not keep their strides.
"""

from typing import Any

import torch
from torch import Tensor

from acss.distributed import distribute_like, is_dtensor, local_part
from acss_kernels.layout import SLOTS, Column
from acss_kernels.native import extension
from acss_kernels.reference import blocks
from acss_kernels.reference.codecs import DROPPED_BITS
from acss_kernels.rules import UpdateRule
from acss_kernels.state import coded_state, scales_shape

Entry = dict[str, Any]
ORDER = "block_order"
_ORDER_BITS = 3  # for each dimension


def has_rows(rule: UpdateRule, param: Tensor) -> bool:
    """Whether some rows can be taken out with their scales, for a sparse gradient."""
    return param.is_contiguous() and scales_shape(rule, param)[0] == len(param)


def can_be_coded(rule: UpdateRule, param: Any) -> bool:
    """A shard must hold whole blocks, or the state could not move to another number of ranks."""
    if not is_dtensor(param):
        return param.dim() <= 2**_ORDER_BITS
    shards = [1, 1]
    for size, placement in zip(param.device_mesh.shape, param.placements, strict=True):
        if not placement.is_replicate():
            if placement.dim > 1 or (placement.dim == 1 and param.dim() > 2):
                return False
            shards[placement.dim] *= size
    fits_columns = shards[1] == 1 or param.shape[1] % (shards[1] * extension.BLOCK) == 0
    return has_rows(rule, param) and fits_columns


def _order_number(param: Tensor) -> int:
    return sum(dim << _ORDER_BITS * at for at, dim in enumerate(blocks.memory_order(param)))


def slots_in(rule: UpdateRule, entry: Entry) -> dict[int, str]:
    return {c: key for c, key in rule.coded_keys.items() if c in SLOTS and key in entry}


def check(rule: UpdateRule, entry: Entry, param: Tensor) -> None:
    if not slots_in(rule, entry):
        return
    scales, order = entry.get("scales"), entry.get(ORDER)
    is_whole = isinstance(scales, Tensor) and isinstance(order, Tensor) and scales.dim() == 3
    if not is_whole or any(
        entry[key].dtype != torch.int8 for key in slots_in(rule, entry).values()
    ):
        raise ValueError("8-bit state needs int8 codes, with their 'scales' and 'block_order'")
    assert isinstance(scales, Tensor)
    lines, count, slots = scales.shape
    length, rest = divmod(param.numel(), max(lines, 1))
    fits = not rest and (count, slots) == (-(-length // extension.BLOCK), len(rule.coded_keys) - 1)
    if not fits or scales.dtype != torch.int16:
        raise ValueError(
            f"the state 'scales', of shape {tuple(scales.shape)} and {scales.dtype}, does not fit "
            f"a parameter of shape {tuple(param.shape)}"
        )


def is_laid_out_for(rule: UpdateRule, entry: Entry, param: Tensor, slots: list[int]) -> bool:
    """Whether these columns' codes can be copied as they are."""
    if not all(rule.coded_keys[s] in entry and rule.keys[s] not in entry for s in slots):
        return False
    is_same_order = int(entry[ORDER]) == _order_number(param)
    return is_same_order and entry["scales"].shape == scales_shape(rule, param)


def decode(rule: UpdateRule, entry: Entry) -> None:
    """Replaces the codes by float32 state, except where somebody has put such state beside them."""
    for column, key in slots_in(rule, entry).items():
        codes, scales, number = entry.pop(key), local_part(entry["scales"]), int(entry[ORDER])
        order = [number >> _ORDER_BITS * at & 2**_ORDER_BITS - 1 for at in range(codes.dim())]
        own = scales[..., SLOTS.index(column)].to(codes.device)
        values = blocks.decode(local_part(codes), own, rule.is_square(column), order)
        entry.setdefault(rule.keys[column], distribute_like(values.contiguous(), codes))
    entry.pop("scales", None)
    entry.pop(ORDER, None)


def encode(rule: UpdateRule, param: Tensor, values: dict[int, Any]) -> Entry:
    """`values` has a number or this rank's shard for each column."""
    shape, local = scales_shape(rule, param), local_part(param)
    local_shape = shape
    if is_dtensor(param):
        local_shape = len(local), -(-local.shape[1:].numel() // extension.BLOCK), shape[2]
    tensors = coded_state(rule, local, local_shape, values)
    with torch.inference_mode(False):
        order = torch.tensor(_order_number(param), device="cpu")
    entry = {"scales": distribute_like(tensors.pop(Column.SCALES), param, shape), ORDER: order}
    return entry | {rule.coded_keys[c]: distribute_like(t, param) for c, t in tensors.items()}


def resize_low_bits(entry: Entry, param: Tensor, dtype: torch.dtype | None) -> None:
    """Leaves only those of this dtype. torch.optim's loader casts them, which destroys them."""
    bits, byte = entry.pop("low_bits", None), entry.pop("low_byte", None)
    bits = bits if getattr(bits, "dtype", None) == torch.int16 else None
    byte = byte if getattr(byte, "dtype", None) == torch.int8 else None
    if dtype is None or (bits is None and byte is None):
        return
    unit = 1 << DROPPED_BITS[param.dtype]
    if dtype == torch.int16:
        entry["low_bits"] = byte.to(dtype) * unit if bits is None else bits  # type: ignore[union-attr]
    else:
        entry["low_byte"] = byte if bits is None else (bits / unit).round().clamp(max=127).to(dtype)
