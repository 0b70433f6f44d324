// How each dtype is stored and widened. A 16-bit weight and its 16 low bits make a float32.
// The conversions are branch-free templates: CUDA passes scalars, and the CPU passes vectors.
#pragma once

#include "lanes.h"

namespace acss {

template <class T>
struct FullWidth {
  using Raw = T;
  using Real = T;
  static constexpr bool kHasLowBits = false;
  ACSS_LANEWISE V widen(V raw) { return raw; }
  ACSS_LANEWISE V narrow(V x) { return x; }
  ACSS_LANEWISE V join(V raw, V) { return raw; }
  ACSS_LANEWISE V low_bits(V, V) { return V{}; }
  ACSS_LANEWISE V widen_state(V raw) { return raw; }
  ACSS_LANEWISE V narrow_state(V x, uint32_t) { return x; }
};

// The state of both 16-bit dtypes is bfloat16, since squared gradients underflow float16. It is
// rounded with a dither: to nearest, an average with beta = 0.999 would never move.
struct HalfWidth {
  using Raw = uint16_t;
  using Real = float;
  static constexpr bool kHasLowBits = true;
  ACSS_LANEWISE auto widen_state(V raw) { return float_of(zero_extend(raw) << 16); }
  ACSS_LANEWISE auto narrow_state(V x, uint32_t dither) {
    return truncate((x == x ? bits_of(x) + dither : 0x7fc00000u) >> 16);
  }
};

struct Bfloat16 : HalfWidth {
  ACSS_LANEWISE auto widen(V raw) { return widen_state(raw); }
  // Ties round away from zero, which keeps the remainder within an int16.
  ACSS_LANEWISE auto narrow(V x) { return narrow_state(x, 0x8000); }
  ACSS_LANEWISE auto join(V raw, V low) {
    const auto high = bits_of(widen(raw));
    // Low bits that outlived an edit of the weight must not borrow from a zero or an infinity.
    return float_of((high << 1) - 1 < 0xfeffffffu ? high + sign_extend(low) : high);
  }
  template <class V, class Raws>
  static ACSS_INLINE Raws low_bits(V x, Raws) { return truncate(bits_of(x)); }
};

struct Float16 : HalfWidth {
  ACSS_LANEWISE auto widen(V raw) { return half_to_float(raw); }
  ACSS_LANEWISE auto narrow(V x) { return float_to_half(x); }
  // The low bits count float32 steps away from zero, or steps of 2^-37 below the normal range.
  ACSS_LANEWISE auto join(V raw, V low) {
    const auto high = widen(raw), size = magnitude(high);
    const auto normal = size < 0x1p16f ? float_of(bits_of(high) + sign_extend(low)) : high;
    return size < 0x1p-14f ? high + int_to_float(sign_extend(low)) * 0x1p-37f : normal;
  }
  template <class V, class Raws>
  static ACSS_INLINE Raws low_bits(V x, Raws raw) {
    const V high = widen(raw), size = magnitude(high);
    const auto fixed_point = float_to_int(size < 0x1p-14f ? (x - high) * 0x1p37f : V{});
    return truncate(size < 0x1p-14f ? fixed_point : bits_of(x) - bits_of(high));
  }
};

template <class Visitor>
static inline void with_storage(int64_t dtype, Visitor&& visit) {
  switch (dtype) {
    case kFloat32: return visit(FullWidth<float>{});
    case kFloat64: return visit(FullWidth<double>{});
    case kBfloat16: return visit(Bfloat16{});
    default: return visit(Float16{});
  }
}

}  // namespace acss
