// The primitives that rules and conversions are written in, for one value.
// The CPU loops include vectors.h first, which overloads each for a vector.
#pragma once

#include <math.h>

#include <cstring>

#include "plan.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#define ACSS_LANEWISE \
  template <class V>  \
  static ACSS_INLINE

namespace acss {

// Turns an index that is known only at run time into one of these types.
template <class... Types>
struct TypeList {
  static constexpr int kCount = sizeof...(Types);
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // the visitor is host code or device code, as its caller is
#endif
  template <class Visitor>
  static ACSS_INLINE void with(int64_t index, Visitor&& visit) {
    ((index-- == 0 ? visit(Types{}) : void()), ...);
  }
};

template <class To, class From>
ACSS_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
ACSS_INLINE uint32_t bits_of(float x) { return bit_cast<uint32_t>(x); }
ACSS_INLINE float float_of(uint32_t bits) { return bit_cast<float>(bits); }
ACSS_INLINE uint32_t zero_extend(uint16_t x) { return x; }
ACSS_INLINE uint32_t sign_extend(uint16_t x) { return uint32_t(int16_t(x)); }
ACSS_INLINE uint32_t sign_extend(uint8_t x) { return uint32_t(int8_t(x)); }
ACSS_INLINE uint8_t to_bytes(uint32_t x) { return uint8_t(x); }
ACSS_INLINE uint16_t truncate(uint32_t x) { return uint16_t(x); }
ACSS_INLINE float int_to_float(uint32_t x) { return float(int32_t(x)); }
ACSS_INLINE uint32_t float_to_int(float x) { return uint32_t(int32_t(x)); }
ACSS_INLINE float root(float x) { return sqrtf(x); }
ACSS_INLINE double root(double x) { return sqrt(x); }

// In the precision of the second argument.
ACSS_LANEWISE V converted(V x, V) { return x; }
ACSS_INLINE double converted(float x, double) { return x; }
ACSS_INLINE float converted(double x, float) { return float(x); }

ACSS_LANEWISE auto is_finite(V x) { return x - x == 0; }
ACSS_INLINE float magnitude(float x) { return fabsf(x); }
ACSS_INLINE double magnitude(double x) { return fabs(x); }

#ifdef __CUDA_ARCH__
ACSS_INLINE float half_to_float(uint16_t raw) { return __half2float(__ushort_as_half(raw)); }
ACSS_INLINE uint16_t float_to_half(float x) { return __half_as_ushort(__float2half_rn(x)); }
#endif

// For processors without these two instructions.
constexpr uint32_t kHalfRebias = (127 - 15) << 23;

ACSS_LANEWISE auto half_to_float(V raw) {
  const auto bits = zero_extend(raw), size = bits & 0x7fff;
  const auto finite = (size << 13) + kHalfRebias;
  const auto normal = size >= 0x7c00 ? finite + kHalfRebias : finite;
  const auto subnormal = bits_of(int_to_float(size) * 0x1p-24f);
  return float_of((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

ACSS_LANEWISE auto float_to_half(V x) {
  const V size = magnitude(x);
  // Adding 0.5 leaves a subnormal's rounded digits at the bottom of the mantissa.
  const auto bits = bits_of(size), subnormal = bits_of(size + 0.5f) - bits_of(0.5f);
  const auto normal = (bits - kHalfRebias + 0xfff + (bits >> 13 & 1)) >> 13;
  const auto in_range = size < 0x1p16f ? (size < 0x1p-14f ? subnormal : normal) : 0x7c00u;
  return truncate((x == x ? in_range : 0x7e00u) | (bits_of(x) >> 16 & 0x8000));
}

}  // namespace acss
