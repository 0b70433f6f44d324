// The primitives of lanes.h on the widest vectors that this translation unit is built for.
// They are the compiler's portable vector types, with intrinsics only where those fall short.
#pragma once

#include <math.h>

#include <cstring>
#include <utility>

#include "plan.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace acss {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount>
using Vector = typename VectorOf<T, kCount>::type;

using Floats = Vector<float, kVectorBytes / 4>;
using Doubles = Vector<double, kVectorBytes / 8>;
using HalfFloats = Vector<float, kVectorBytes / 8>;  // as many as Doubles has
using Words = Vector<uint32_t, kVectorBytes / 4>;
using Ints = Vector<int32_t, kVectorBytes / 4>;
using Shorts = Vector<uint16_t, kVectorBytes / 4>;
using Halves = Vector<uint16_t, kVectorBytes / 2>;  // the halves of Words
using Bytes = Vector<uint8_t, kVectorBytes / 4>;

ACSS_INLINE Words bits_of(Floats x) { return Words(x); }
ACSS_INLINE Floats float_of(Words bits) { return Floats(bits); }
ACSS_INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffffu); }
ACSS_INLINE Doubles magnitude(Doubles x) {
  return Doubles(Vector<int64_t, kVectorBytes / 8>(x) & INT64_MAX);
}
ACSS_INLINE Floats int_to_float(Words x) { return __builtin_convertvector(Ints(x), Floats); }
ACSS_INLINE Words float_to_int(Floats x) { return Words(__builtin_convertvector(x, Ints)); }

#if defined(__AVX2__)
#if defined(__AVX512F__)
#define ACSS_X86(name) _mm512_##name
using NativeShorts = __m256i;
ACSS_INLINE Shorts truncate(Words x) { return Shorts(_mm512_cvtepi32_epi16(__m512i(x))); }
ACSS_INLINE Bytes to_bytes(Words x) { return Bytes(_mm512_cvtepi32_epi8(__m512i(x))); }
ACSS_INLINE Words sign_extend(Bytes x) { return Words(_mm512_cvtepi8_epi32(__m128i(x))); }
#else
#define ACSS_X86(name) _mm256_##name
using NativeShorts = __m128i;
ACSS_INLINE Shorts truncate(Words x) {
  const auto low = __m256i(x & 0xffff);
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
ACSS_INLINE Bytes to_bytes(Words x) {
  const auto low = __m128i(truncate(x & 0xff));
  return Bytes(_mm_cvtsi128_si64(_mm_packus_epi16(low, low)));
}
ACSS_INLINE Words sign_extend(Bytes x) {
  return Words(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(int64_t(x))));
}
#endif
ACSS_INLINE Words zero_extend(Shorts x) { return Words(ACSS_X86(cvtepu16_epi32)(NativeShorts(x))); }
ACSS_INLINE Words sign_extend(Shorts x) { return Words(ACSS_X86(cvtepi16_epi32)(NativeShorts(x))); }
ACSS_INLINE Floats half_to_float(Shorts x) { return ACSS_X86(cvtph_ps)(NativeShorts(x)); }
ACSS_INLINE Shorts float_to_half(Floats x) {
  return Shorts(ACSS_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
}
ACSS_INLINE Doubles to_doubles(HalfFloats x) { return ACSS_X86(cvtps_pd)(x); }
ACSS_INLINE Floats root(Floats x) { return ACSS_X86(sqrt_ps)(x); }
ACSS_INLINE Doubles root(Doubles x) { return ACSS_X86(sqrt_pd)(x); }
#else
ACSS_INLINE Words zero_extend(Shorts x) { return __builtin_convertvector(x, Words); }
ACSS_INLINE Words sign_extend(Shorts x) { return Words(Ints(zero_extend(x) << 16) >> 16); }
ACSS_INLINE Shorts truncate(Words x) { return __builtin_convertvector(x, Shorts); }
ACSS_INLINE Bytes to_bytes(Words x) { return __builtin_convertvector(x, Bytes); }
ACSS_INLINE Words sign_extend(Bytes x) {
  return Words(Ints(__builtin_convertvector(x, Words) << 24) >> 24);
}
ACSS_INLINE Doubles to_doubles(HalfFloats x) { return __builtin_convertvector(x, Doubles); }
ACSS_INLINE Floats root(Floats x) {
  return Floats{sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
}
ACSS_INLINE Doubles root(Doubles x) { return Doubles{sqrt(x[0]), sqrt(x[1])}; }
#ifdef __aarch64__
ACSS_INLINE Floats half_to_float(Shorts x) { return Floats(vcvt_f32_f16(float16x4_t(x))); }
ACSS_INLINE Shorts float_to_half(Floats x) { return Shorts(vcvt_f16_f32(float32x4_t(x))); }
#endif
#endif
ACSS_INLINE Doubles to_doubles(Doubles x) { return x; }

// Between float64 weights and their narrow state, whose upper lanes are zero.
ACSS_INLINE Doubles converted(Floats x, Doubles) {
  HalfFloats half;
  memcpy(&half, &x, sizeof half);
  return to_doubles(half);
}
ACSS_INLINE Floats converted(Doubles x, Floats) {
  const HalfFloats half = __builtin_convertvector(x, HalfFloats);
  // Going through memory would stall on every vector.
#if defined(__AVX512F__)
  return _mm512_insertf32x8(Floats{}, half, 0);
#elif defined(__AVX2__)
  return _mm256_insertf128_ps(Floats{}, half, 0);
#else
  return Floats{half[0], half[1]};
#endif
}

// Every second lane of `x` and then of `y`, starting with lane kFirst.
template <int kFirst, uint32_t... kLanes>
ACSS_INLINE Words alternate_lanes(Words x, Words y, std::integer_sequence<uint32_t, kLanes...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, y, (2 * kLanes + kFirst)...);
#else
  return __builtin_shuffle(x, y, Words{(2 * kLanes + kFirst)...});
#endif
}

// Lane i gets the largest upper half and the largest lower half of all the lanes of vector i.
template <int kCount = kVectorBytes / 4>
ACSS_INLINE Words largest_halves(const Words* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    constexpr auto kLanes = std::make_integer_sequence<uint32_t, kVectorBytes / 4>();
    const Words x = largest_halves<kCount / 2>(vectors);
    const Words y = largest_halves<kCount / 2>(vectors + kCount / 2);
    const auto even = Halves(alternate_lanes<0>(x, y, kLanes));
    const auto odd = Halves(alternate_lanes<1>(x, y, kLanes));
    return Words(even > odd ? even : odd);
  }
}

// `bytes` falls short of the vector in a tensor's tail, whose missing lanes read as zero.
template <class V>
ACSS_INLINE V load(const void* from, int64_t bytes = sizeof(V)) {
  V vector{};
#ifdef __AVX2__
  // The narrow state of float64 weights. Either general way below would stall on a recent store.
  if (__builtin_constant_p(bytes) && bytes == sizeof(V) / 2) {
    const auto* half = static_cast<const __m128i*>(from);
    if constexpr (sizeof(V) == 32) return V(_mm256_zextsi128_si256(_mm_loadu_si128(half)));
    if constexpr (sizeof(V) == 16) return V(_mm_loadl_epi64(half));
  }
#endif
#ifdef __AVX512F__
  if (bytes < int64_t(sizeof(V))) {
    const __m512i wide = _mm512_maskz_loadu_epi8((1ull << bytes) - 1, from);
    memcpy(&vector, &wide, sizeof(V));
    return vector;
  }
#endif
  memcpy(&vector, from, bytes);
  return vector;
}

// With `streams`, the store bypasses the cache and does not read its line first. `to` is aligned.
template <class V>
ACSS_INLINE void store(void* to, V vector, int64_t bytes, [[maybe_unused]] bool streams = false) {
  [[maybe_unused]] const bool is_whole = bytes == sizeof(V);
  if (__builtin_constant_p(bytes) && !is_whole) return void(memcpy(to, &vector, bytes));
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64) {
    if (!is_whole) return _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, __m512i(vector));
    if (streams) return _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(vector));
  } else if constexpr (sizeof(V) == 32) {
    if (!is_whole) return _mm256_mask_storeu_epi8(to, (1u << bytes) - 1, __m256i(vector));
  } else {
    if (!is_whole) return _mm_mask_storeu_epi8(to, __mmask16((1u << bytes) - 1), __m128i(vector));
  }
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32)
    if (is_whole && streams) return _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(vector));
#endif
#ifdef __SSE2__
  if constexpr (sizeof(V) == 16)
    if (is_whole && streams) return _mm_stream_si128(static_cast<__m128i*>(to), __m128i(vector));
#endif
  memcpy(to, &vector, bytes);
}

// The lowest byte of each lane, in order. AVX2 narrows four vectors in fewer steps than two alone.
ACSS_INLINE void store_lowest_bytes(uint8_t* to, const Words (&x)[4]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto bytes =
      _mm256_packus_epi16(_mm256_packus_epi32(__m256i(x[0] & 0xff), __m256i(x[1] & 0xff)),
                          _mm256_packus_epi32(__m256i(x[2] & 0xff), __m256i(x[3] & 0xff)));
  const auto order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  store(to, Words(_mm256_permutevar8x32_epi32(bytes, order)), sizeof(Words));
#else
  for (int v = 0; v < 4; ++v) store(to + v * sizeof(Bytes), to_bytes(x[v]), sizeof(Bytes));
#endif
}

ACSS_INLINE Words lane_numbers() {
  constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Words>(kNumbers);
}

// The other lanes become zero.
ACSS_INLINE Floats first_lanes(Floats x, int64_t count) {
  return lane_numbers() < uint32_t(count) ? x : Floats{};
}

ACSS_INLINE void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace acss
