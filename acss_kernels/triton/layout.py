"""Reads the records of csrc/plan.h inside a kernel, as arrays of 8-byte words."""

import zlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeAlias

import triton
import triton.language as tl

from acss_kernels import layout
from acss_kernels.native import extension

T: TypeAlias = tl.tensor  # noqa: UP040  (Triton 3.6 cannot compile a `type` statement here)


def _constants(values: Mapping[str, int]) -> Any:
    """A kernel may read a module's attributes, but no other object's."""
    module = ModuleType(f"{__name__}.constants")
    vars(module).update({name.lower(): tl.constexpr(int(value)) for name, value in values.items()})
    return module


LAUNCH, GROUP, ROW = (_constants(extension.WORDS[name]) for name in ("Launch", "Group", "Row"))
ROW_STEP = _constants({**layout.RowStep.__members__, **extension.WORDS["RowStep"]})
COLUMN, FORMAT, ACTION, STATUS = (
    _constants(enum.__members__)
    for enum in (layout.Column, layout.Format, layout.Action, layout.Status)
)
# For each column, its format in every storage, at three bits each.
FORMATS = _constants(
    {
        column.name: sum(each[column] << 3 * at for at, each in enumerate(extension.STORAGES))
        for column in layout.Column
    }
)
CHUNK, MAX_BLOCKS = tl.constexpr(extension.GPU_CHUNK), tl.constexpr(extension.MAX_GPU_BLOCKS)
# An argument of every kernel, so that Triton's cache never serves one for an older layout.
FINGERPRINT = zlib.crc32(repr((extension.WORDS, extension.NAMES, extension.STORAGES)).encode())


@triton.jit
def real_at(word: T) -> T:
    return tl.load(word).to(tl.float64, bitcast=True)


@triton.jit
def reals_at(word: T) -> T:
    return tl.load(word).to(tl.pointer_type(tl.float64))


@triton.jit
def format_in(row: T, OF_COLUMN: tl.constexpr) -> T:
    storage = tl.load(row + ROW.storage)
    return ((storage * 0 + OF_COLUMN) >> (3 * storage)) & 7


@triton.jit
def row_at(launch: T, r: T) -> T:
    return tl.load(launch + LAUNCH.rows).to(tl.pointer_type(tl.int64)) + r * ROW.words


@triton.jit
def run_length(chunks: T) -> T:
    return (chunks + MAX_BLOCKS - 1) // MAX_BLOCKS


@triton.jit
def own_run(launch: T, first_chunk: T, end_chunk: T) -> tl.tuple:
    """This program's run of chunks: its first row, its first chunk and its end."""
    length = run_length(end_chunk - first_chunk)
    start = first_chunk + tl.program_id(0).to(tl.int64) * length
    high = tl.load(launch + LAUNCH.row_count)
    low = high * 0
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(row_at(launch, middle) + ROW.first_chunk) <= start
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return low, start, tl.minimum(start + length, end_chunk)


@triton.jit
def end_of(row: T) -> T:
    """The chunk after the row's last."""
    chunks = tl.maximum((tl.load(row + ROW.size) + CHUNK - 1) // CHUNK, 1)
    return tl.load(row + ROW.first_chunk) + chunks


@triton.jit
def span_in(row: T, chunk: T, end: T) -> tl.tuple:
    """The first element and the length of the row's part of a run."""
    first_chunk = tl.load(row + ROW.first_chunk)
    begin = (chunk - first_chunk) * CHUNK
    stop = tl.minimum(tl.load(row + ROW.size), (end - first_chunk) * CHUNK)
    return begin, (stop - begin).to(tl.int32)
