// 8-bit state. The elements of a block of 64 share a grid, which is chosen anew on every step to
// reach from the block's smallest nonzero magnitude to its largest.
//
// A grid is a small floating-point format. With T a power of two near the smallest magnitude, the
// code of x counts float32 steps from T to |x| + T, in units of 2^shift. So every element keeps a
// relative precision, and one huge element only costs its neighbours a few bits of it. The grid
// seldom changes, and a value on it does not move, so a dither keeps slow averages unbiased.
#pragma once

#include "lanes.h"

namespace acss {

constexpr int kBlock = 64;
constexpr int kCodedSlots = 2;  // a third state tensor, as AMSGrad has, cannot be coded

// Blocks do not cross the end of a line, which is a row of the tensor or all of it.
struct Lines {
  int64_t length, blocks;  // of one line

  ACSS_INLINE explicit Lines(int64_t line) : length(line), blocks(chunks_in(line, kBlock)) {}
  // How many blocks start before this element.
  ACSS_INLINE int64_t blocks_before(int64_t at) const {
    return at / length * blocks + (at % length + kBlock - 1) / kBlock;
  }
};

ACSS_LANEWISE V larger_of(V a, V b) { return a > b ? a : b; }
ACSS_LANEWISE V smaller_of(V a, V b) { return a < b ? a : b; }

// It is stored in 16 bits, as T's exponent and the shift. The CPU has a copy in every lane.
template <class Bits>
struct Grid {
  Bits base, shift;  // `base` has the bits of T

  ACSS_INLINE explicit Grid(Bits scale = Bits{})
      : base((scale & 0x7f80u) << 16), shift(scale & 31u) {}
};

// Of 2^120. Larger values, infinity and NaN are stored as that, which leaves room to add T.
constexpr uint32_t kLargestSize = 0x7b800000;

ACSS_LANEWISE auto size_bits(V x) { return bits_of(x) & 0x7fffffffu; }

// The extremes of a block's magnitudes. Both grow as elements are added, since the smallest is kept
// negated, which also puts zero last.
template <class Bits>
struct Extremes {
  Bits largest{}, negated_smallest{};

  ACSS_INLINE void add(Bits size) {
    largest = larger_of(largest, size);
    negated_smallest = larger_of(negated_smallest, 0u - size);
  }
  // In two halves of a word, each of which can be combined with others' by a maximum.
  ACSS_INLINE Bits packed() const { return (largest & 0xffff0000u) | negated_smallest >> 16; }
};

// The stored form of a block's grid. A square, such as Adam's v, has 8 bits of magnitude. Other
// state has a sign and 7.
ACSS_LANEWISE V scale_for(V packed_extremes, bool is_square) {
  const V largest = smaller_of(packed_extremes, V{} + kLargestSize) | 0xffff;
  const V top = largest >> 23, smallest = (~packed_extremes & 0xffff) >> 7;
  const V octaves = top - smaller_of(smallest, top);
  // A wider grid would have under two bits of precision, and its noise would lengthen steps.
  V exponent = top - smaller_of(octaves, V{} + (is_square ? 60u : 28u));
  // In a narrow block the smallest momentum is small by chance, and may have fewer digits.
  if (!is_square) exponent = octaves <= 8 ? exponent + 2 : exponent;
  const V base = (exponent > 1 ? exponent : 1u) << 23;
  const V span = bits_of(float_of(largest) + float_of(base)) - base;
  // The smallest shift, from 12 up, at which the largest code can still be rounded up.
  const int bits = is_square ? 8 : 7;
  const V units = (span + (span >> (bits - 1))) >> bits | 1u << 11;
  return base >> 16 | ((bits_of(int_to_float(units)) >> 23) - 126);
}

// `code` is sign-extended to 32 bits.
ACSS_LANEWISE auto decoded(V code, Grid<V> grid, bool is_square) {
  const auto shifted = float_of(grid.base + ((code & (is_square ? 0xffu : 0x7fu)) << grid.shift));
  const auto size = shifted - float_of(grid.base);
  return is_square ? size : float_of(bits_of(size) | (code & 0x80000000u));
}

// Each place in a block has its own dither. With one for all, the element that changes the grid by
// being rounded down would have all the others rounded down onto the new one.
template <class Places>
ACSS_INLINE Places dither_at(Places place, uint32_t dither) {
  return (place * 27145u + dither) << 16;
}

// `dither` comes from dither_at. The code is in the lowest byte.
template <class V, class Bits>
ACSS_INLINE Bits encoded(V x, Grid<Bits> grid, bool is_square, Bits dither) {
  const Bits size = smaller_of(size_bits(x), Bits{} + kLargestSize);
  const auto offset = (dither >> (32 - grid.shift)) - grid.base;
  const auto code = (bits_of(float_of(size) + float_of(grid.base)) + offset) >> grid.shift;
  // Below the grid, a square is rounded up and a momentum dropped. Both can only shorten a step.
  if (is_square) return larger_of(code, smaller_of(size, Bits{} + 1u));
  const Bits quarter_of_base = larger_of(grid.base, Bits{} + (2u << 23)) - (2u << 23);
  return (size < quarter_of_base ? 0u : code) | (bits_of(x) >> 24 & 0x80u);
}

}  // namespace acss
