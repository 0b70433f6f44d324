// How numbers are stored. A codec widens stored values for the arithmetic, and narrows the results.
// The conversions are branch-free templates: CUDA passes scalars, and the CPU passes vectors.
#pragma once

#include <limits>
#include <type_traits>

#include "blocks.h"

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

// The rules see float32. The loops decode and encode whole blocks around them, with blocks.h.
using Int8 = FullWidth<float, kInt8>;

// A 16-bit weight and its 16 low bits make a float32, so that small updates add up. The low bits
// are passed in 32-bit words, sign-extended on the way in.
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
  template <class Raws, class Bits>
  static ACSS_INLINE auto join(Raws raw, Bits low) {
    const auto high = bits_of(widen(raw));
    // Low bits that outlived an edit of the weight must not borrow from a zero or an infinity.
    return float_of((high << 1) - 1 < 0xfeffffffu ? high + low : high);
  }
  template <class V, class Raws>
  static ACSS_INLINE auto low_bits(V x, Raws) {
    return bits_of(x);
  }
  // With 8-bit state the low bits take one byte, so a weight is first dithered to what that holds.
  static constexpr int kDroppedBits = 8;
  ACSS_LANEWISE V coarsened(V x, uint32_t dither) {
    return x == x ? float_of((bits_of(x) + (dither >> 8)) & ~0xffu) : x;
  }
};

struct Float16 : HalfWidth {
  static constexpr Format kFormat = kFloat16;
  static constexpr Real kLargest = 65504;
  ACSS_LANEWISE auto widen(V raw) { return half_to_float(raw); }
  ACSS_LANEWISE auto narrow(V x) { return float_to_half(x); }
  // The low bits count float32 steps away from zero, or steps of 2^-37 below the normal range.
  template <class Raws, class Bits>
  static ACSS_INLINE auto join(Raws raw, Bits low) {
    const auto high = widen(raw), size = magnitude(high);
    const auto normal = size < 0x1p16f ? float_of(bits_of(high) + low) : high;
    return size < 0x1p-14f ? high + int_to_float(low) * 0x1p-37f : normal;
  }
  template <class V, class Raws>
  static ACSS_INLINE auto low_bits(V x, Raws raw) {
    const V high = widen(raw), size = magnitude(high);
    const auto fixed_point = float_to_int(size < 0x1p-14f ? (x - high) * 0x1p37f : V{});
    return size < 0x1p-14f ? fixed_point : bits_of(x) - bits_of(high);
  }
  static constexpr int kDroppedBits = 6;
  ACSS_LANEWISE V coarsened(V x, uint32_t dither) {
    const V size = magnitude(x);
    const auto steps =
        size < 0x1p-14f ? float_to_int((size < 0x1p-14f ? size : V{}) * 0x1p37f) : bits_of(size);
    const auto rounded = (steps + (dither >> 10)) & ~0x3fu;
    const auto result = size < 0x1p-14f ? bits_of(int_to_float(rounded) * 0x1p-37f) : rounded;
    return x == x ? float_of(result | (bits_of(x) & 0x80000000u)) : x;
  }
};

// The codecs of one row.
template <class WeightCodec, class GradCodec, class StateCodec>
struct Storage {
  using Weight = WeightCodec;
  using Grad = GradCodec;
  using State = StateCodec;
  using Real = typename Weight::Real;
  static constexpr bool kIsCoded = State::kFormat == kInt8;
  static constexpr bool kHasLowByte = kIsCoded && Weight::kHasLowBits;
  using LowRaw = std::conditional_t<kHasLowByte, uint8_t, uint16_t>;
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
                             Storage<Float16, Float32, Float32>,     //
                             Storage<Float32, Float32, Bfloat16>,    //
                             Storage<Float64, Float64, Float32>,     //
                             Storage<Float64, Float64, Bfloat16>,    //
                             Storage<Bfloat16, Float32, Bfloat16>,   //
                             Storage<Float16, Float32, Bfloat16>,    //
                             Storage<Float32, Float32, Int8>,        //
                             Storage<Float64, Float64, Int8>,        //
                             Storage<Bfloat16, Bfloat16, Int8>,      //
                             Storage<Bfloat16, Float32, Int8>,       //
                             Storage<Float16, Float16, Int8>,        //
                             Storage<Float16, Float32, Int8>>;

// In the order of Format.
using GradCodecs = TypeList<Float32, Float64, Bfloat16, Float16>;

struct Formats {
  Format weight, grad, state;

  ACSS_INLINE bool is_dithered() const { return state == kBfloat16 || state == kInt8; }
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
