// How numbers are stored. A codec widens stored values for the arithmetic, and narrows the results.
// The conversions are branch-free templates: CUDA passes scalars, and the CPU passes vectors.
#pragma once

#include <limits>

#include "lanes.h"

namespace acss {

template <class T, Format kOwnFormat>
struct FullWidth {
  using Raw = T;
  using Real = T;
  static constexpr Format kFormat = kOwnFormat;
  static constexpr bool kHasLowBits = false;
  static constexpr Real kLargest = std::numeric_limits<T>::max();
  ACSS_LANEWISE V widen(V raw) { return raw; }
  ACSS_LANEWISE V narrow(V x) { return x; }
  ACSS_LANEWISE V dithered(V x, uint32_t) { return x; }
};
using Float32 = FullWidth<float, kFloat32>;
using Float64 = FullWidth<double, kFloat64>;

// A 16-bit weight and its 16 low bits make a float32, so that small updates add up.
struct HalfWidth {
  using Raw = uint16_t;
  using Real = float;
  static constexpr bool kHasLowBits = true;
};

struct Bfloat16 : HalfWidth {
  static constexpr Format kFormat = kBfloat16;
  static constexpr Real kLargest = 0x1.fep127f;
  ACSS_LANEWISE auto widen(V raw) { return float_of(zero_extend(raw) << 16); }
  // State is rounded with a dither. Rounded to nearest, an average with β = 0.999 would never move.
  ACSS_LANEWISE auto dithered(V x, uint32_t dither) {
    return truncate((x == x ? bits_of(x) + dither : 0x7fc00000u) >> 16);
  }
  // Ties round away from zero, which keeps the remainder within an int16.
  ACSS_LANEWISE auto narrow(V x) { return dithered(x, 0x8000); }
  ACSS_LANEWISE auto join(V raw, V low) {
    const auto high = bits_of(widen(raw));
    // Low bits that outlived an edit of the weight must not borrow from a zero or an infinity.
    return float_of((high << 1) - 1 < 0xfeffffffu ? high + sign_extend(low) : high);
  }
  template <class V, class Raws>
  static ACSS_INLINE Raws low_bits(V x, Raws) {
    return truncate(bits_of(x));
  }
};

struct Float16 : HalfWidth {
  static constexpr Format kFormat = kFloat16;
  static constexpr Real kLargest = 65504;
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

// The codecs of one row.
template <class WeightCodec, class GradCodec, class StateCodec>
struct Storage {
  using Weight = WeightCodec;
  using Grad = GradCodec;
  using State = StateCodec;
  using Real = typename Weight::Real;
};

// A weight and a gradient get the first state that is listed for them, unless their group asks for
// another. float16 weights have bfloat16 state, since squared gradients underflow float16.
using AllStorages = TypeList<Storage<Float32, Float32, Float32>,     //
                             Storage<Float64, Float64, Float64>,     //
                             Storage<Bfloat16, Bfloat16, Bfloat16>,  //
                             Storage<Bfloat16, Bfloat16, Float32>,   //
                             Storage<Bfloat16, Float32, Float32>,    //
                             Storage<Float16, Float16, Bfloat16>,    //
                             Storage<Float16, Float16, Float32>,     //
                             Storage<Float16, Float32, Float32>>;

// In the order of Format.
using GradCodecs = TypeList<Float32, Float64, Bfloat16, Float16>;

struct Formats {
  Format weight, grad, state;
};

ACSS_INLINE Formats formats_of(int64_t storage_index) {
  Formats formats{};
  AllStorages::with(storage_index, [&](auto storage) {
    using S = decltype(storage);
    formats = {S::Weight::kFormat, S::Grad::kFormat, S::State::kFormat};
  });
  return formats;
}

}  // namespace acss
