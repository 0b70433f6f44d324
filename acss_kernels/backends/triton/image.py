"""Reads the table's image (csrc/table.h) inside a kernel."""

import triton
import triton.language as tl

from acss_kernels import table
from acss_kernels.native import extension


def _word(name: str) -> tl.constexpr:
    return tl.constexpr(extension.LAYOUT[name])


CHUNK, LAUNCH_WORDS, GROUP_WORDS, ROW_WORDS = map(_word, ("chunk", "Launch", "Group", "Row"))
MODE, FROM_SAVED, PAIRED = map(_word, ("Launch.mode", "Launch.from_saved", "Launch.paired"))
PER_TENSOR, NORMALIZE, R_MAX = map(_word, ("Launch.per_tensor", "Launch.normalize", "Launch.r_max"))
SUMS, TOTAL_ROW, PARTIALS = map(_word, ("Launch.sums", "Launch.total_row", "Launch.partials"))
GRAD_SCALE, LR_SCALE, STATS = map(_word, ("Launch.grad_scale", "Launch.lr_scale", "Launch.stats"))
ROW_COUNT, GROUP_COUNT = map(_word, ("Launch.row_count", "Launch.group_count"))
MAX_NORM = _word("Launch.max_norm")
LR, SIGN, DECAY, DECOUPLED = map(
    _word, ("Group.lr", "Group.sign", "Group.decay", "Group.decoupled")
)
OPTION, LR_FACTOR, LR_DTYPE = map(
    _word, ("Group.option", "Group.lr_factor", "Group.lr_factor_dtype")
)
SIZE, FIRST_CHUNK, GROUP = map(_word, ("Row.size", "Row.first_chunk", "Row.group"))
INDEX, ALIGNED = map(_word, ("Row.index", "Row.aligned"))

PARAM, GRAD, PROBE_GRAD, SAVED, LOW_BITS, STATE0, STATE1, STATE2, STEP, CARRY = map(
    tl.constexpr, range(len(table.COLUMN_NAMES))
)
FLOAT32, FLOAT64, BFLOAT16, FLOAT16 = map(tl.constexpr, range(len(table.DTYPES)))


@triton.jit
def real_at(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float64, bitcast=True)


@triton.jit
def reals_at(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.pointer_type(tl.float64))


@triton.jit
def scalar_or_one(address: tl.tensor, dtype: tl.tensor) -> tl.tensor:
    present, is_wide = address != 0, dtype == FLOAT64
    wide = tl.load(address.to(tl.pointer_type(tl.float64)), mask=present & is_wide, other=1)
    single = tl.load(
        address.to(tl.pointer_type(tl.float32)), mask=present & (is_wide == 0), other=1
    )
    return wide * single.to(tl.float64)


@triton.jit
def locate(image: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, ...]:
    """The chunk's row, the row's arrival counter, the chunk's first element and its length."""
    row_count = tl.load(image + ROW_COUNT)
    rows = image + LAUNCH_WORDS + tl.load(image + GROUP_COUNT) * GROUP_WORDS
    low, high = row_count * 0, row_count
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(rows + middle * ROW_WORDS + FIRST_CHUNK) <= chunk
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    row = rows + low * ROW_WORDS
    begin = (chunk - tl.load(row + FIRST_CHUNK)) * CHUNK
    count = tl.minimum(tl.load(row + SIZE) - begin, CHUNK).to(tl.int32)
    return row, rows + row_count * ROW_WORDS + low, begin, count


@triton.jit
def table_counter(image: tl.tensor) -> tl.tensor:
    groups = tl.load(image + GROUP_COUNT) * GROUP_WORDS
    return image + LAUNCH_WORDS + groups + tl.load(image + ROW_COUNT) * (ROW_WORDS + 1)


@triton.jit
def chunk_count(row: tl.tensor) -> tl.tensor:
    return tl.maximum((tl.load(row + SIZE) + CHUNK - 1) // CHUNK, 1)


@triton.jit
def arrives_last(counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """Orders this program's earlier accesses before its arrival, and says if it is the last."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == expected - 1
    tl.debug_barrier()
    return is_last
