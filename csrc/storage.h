// How each dtype is stored and widened. A 16-bit weight and its int16 low bits make a float32.
// The conversions are branch-free integer code, so that they vectorise on every instruction set.
#pragma once

#include <cstring>

#include "table.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace acss {

template <class To, class From>
ACSS_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
ACSS_INLINE uint32_t bits_of(float x) { return bit_cast<uint32_t>(x); }
ACSS_INLINE float float_of(uint32_t bits) { return bit_cast<float>(bits); }

template <class Real>
ACSS_INLINE bool is_finite(Real x) { return x - x == 0; }

template <class T>
struct FullWidth {
  using Raw = T;
  using Real = T;
  static constexpr bool kHasLowBits = false;
  static ACSS_INLINE T widen(T raw) { return raw; }
  static ACSS_INLINE T narrow(T x) { return x; }
  static ACSS_INLINE T join(T raw, int16_t) { return raw; }
  static ACSS_INLINE int16_t low_bits(T, T) { return 0; }
  static ACSS_INLINE T widen_state(T raw) { return raw; }
  static ACSS_INLINE T narrow_state(T x, uint32_t) { return x; }
};

// The state of both 16-bit dtypes is bfloat16, since squared gradients underflow float16. It is
// rounded with a dither: to nearest, an average with beta = 0.999 would never move.
struct HalfWidth {
  using Raw = uint16_t;
  using Real = float;
  static constexpr bool kHasLowBits = true;
  static ACSS_INLINE float widen_state(Raw raw) { return float_of(uint32_t(raw) << 16); }
  static ACSS_INLINE Raw narrow_state(float x, uint32_t dither) {
    return Raw((x == x ? bits_of(x) + dither : 0x7fc00000u) >> 16);
  }
};

struct Bfloat16 : HalfWidth {
  static ACSS_INLINE float widen(Raw raw) { return widen_state(raw); }
  // Ties round away from zero, which keeps the remainder within an int16.
  static ACSS_INLINE Raw narrow(float x) { return narrow_state(x, 0x8000); }
  static ACSS_INLINE float join(Raw raw, int16_t low) {
    const float high = widen(raw), joined = float_of(bits_of(high) + uint32_t(int32_t(low)));
    // Low bits that outlived an edit of the weight must not borrow from a zero.
    return (high != 0) & is_finite(high) ? joined : high;
  }
  static ACSS_INLINE int16_t low_bits(float x, Raw) { return int16_t(bits_of(x)); }
};

struct Float16 : HalfWidth {
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static ACSS_INLINE float widen(Raw raw) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(raw));
#else
    const int32_t size = raw & 0x7fff;
    const uint32_t normal = (uint32_t(size) << 13) + (size >= 0x7c00 ? 2 * kRebias : kRebias);
    const uint32_t subnormal = bits_of(float(size) * 0x1p-24f);
    return float_of((size < 0x400 ? subnormal : normal) | (uint32_t(raw & 0x8000) << 16));
#endif
  }
  static ACSS_INLINE Raw narrow(float x) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(x));
#else
    const int32_t size = int32_t(bits_of(x) & 0x7fffffff);
    // Adding 0.5 leaves a subnormal's rounded digits at the bottom of the mantissa.
    const uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    const uint32_t normal = (uint32_t(size) - kRebias + 0xfff + ((size >> 13) & 1)) >> 13;
    const uint32_t beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    const uint32_t finite = size < 0x38800000 ? subnormal : normal;
    return Raw((size >= 0x47800000 ? beyond : finite) | ((bits_of(x) >> 16) & 0x8000));
#endif
  }
  // The low bits count float32 steps away from zero, or steps of 2^-37 below the normal range.
  static ACSS_INLINE float join(Raw raw, int16_t low) {
    const float high = widen(raw);
    const float normal = float_of(bits_of(high) + uint32_t(int32_t(low)));
    const float joined = is_subnormal(high) ? high + float(low) * 0x1p-37f : normal;
    return is_finite(high) ? joined : high;
  }
  static ACSS_INLINE int16_t low_bits(float x, Raw raw) {
    const float high = widen(raw);
    const int32_t fixed_point = int32_t((is_subnormal(high) ? x - high : 0.0f) * 0x1p37f);
    return int16_t(is_subnormal(high) ? fixed_point : int32_t(bits_of(x) - bits_of(high)));
  }
  static ACSS_INLINE bool is_subnormal(float x) { return int32_t(bits_of(x) & 0x7fffffff) < 0x38800000; }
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
