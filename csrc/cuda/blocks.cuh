// The update of a row with 8-bit state. Sixteen neighbouring threads share each block of 64.
#pragma once

#include "cuda/packs.cuh"
#include "update.h"

namespace acss::gpu {

// One thread's elements of a block, which move together if there are four and they are aligned.
struct Quad {
  static constexpr int kSize = 4;
  int64_t first;
  int count;
  bool is_packed;

  // Absent operands, and elements beyond the line's end, read as zeros.
  template <class T>
  __device__ __forceinline__ Pack<T, kSize> load(const void* data) const {
    Pack<T, kSize> values{};
    if (!data) return values;
    const T* address = static_cast<const T*>(data) + first;
    __builtin_assume(__isGlobal(address));
    if constexpr (sizeof values <= 16)
      if (is_packed)
        return bit_cast<Pack<T, kSize>>(*reinterpret_cast<const Word<sizeof values>*>(address));
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      if (i < count) values.at[i] = address[i];
    return values;
  }

  template <class T>
  __device__ __forceinline__ void store(void* data, const Pack<T, kSize>& values) const {
    if (!data) return;
    T* address = static_cast<T*>(data) + first;
    if constexpr (sizeof values <= 16) {
      using W = Word<sizeof values>;
      if (is_packed) return __stwb(reinterpret_cast<W*>(address), bit_cast<W>(values));
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      if (i < count) address[i] = values.at[i];
  }
};

constexpr int kTeam = kBlock / Quad::kSize;

// Every thread of the warp must call it, and each of a team gets the team's result.
__device__ __forceinline__ uint32_t largest_halves(uint32_t mine) {
  for (int lanes = kTeam / 2; lanes; lanes /= 2) {
    const uint32_t other = __shfl_xor_sync(~0u, mine, lanes);
    mine = (larger_of(mine, other) & 0xffff0000u) | larger_of(mine & 0xffffu, other & 0xffffu);
  }
  return mine;
}

// Takes the blocks that start within the span.
template <class Rule, class Storage>
__device__ __forceinline__ void update_blocks(const Streams& row,
                                              const Factors<Rule, typename Storage::Real>& k,
                                              bool aligned, Lines lines, int64_t begin, int count) {
  using WeightRaw = typename Storage::Weight::Raw;
  constexpr int kCount = kCodedSlotsOf<Rule>, kSize = Quad::kSize;
  // Dividing 64-bit integers is slow, and 32 bits count the blocks of any tensor that fits a GPU.
  const uint32_t end = uint32_t(lines.blocks_before(begin + count)),
                 per_line = uint32_t(lines.blocks);
  for (auto round = uint32_t(lines.blocks_before(begin)); round < end; round += kThreads / kTeam) {
    const uint32_t block = round + threadIdx.x / kTeam;
    const int64_t at = int64_t(block % per_line) * kBlock + threadIdx.x % kTeam * kSize;
    const int64_t left = block < end ? lines.length - at : 0;
    const Quad quad{block / per_line * lines.length + at, int(left < kSize ? left : kSize),
                    aligned && lines.length % kSize == 0 && left > 0};
    uint16_t* scales =
        block < end ? offset<uint16_t>(row.scales, int64_t(block) * kCount) : nullptr;

    auto w = quad.load<WeightRaw>(row.source);
    const auto g = quad.load<typename Storage::Grad::Raw>(row.grad);
    auto low = quad.load<uint8_t>(Storage::kHasLowByte ? row.low_bits : nullptr);
    Pack<uint8_t, kSize> codes[kCount];
    Grid<uint32_t> grids[kCount];
#pragma unroll
    for (int s = 0; s < kCount; ++s) {
      codes[s] = quad.load<uint8_t>(row.state[s]);
      grids[s] = Grid<uint32_t>(scales ? scales[s] : 0);
    }
    quad.store(row.copy, w);

    float values[kCount][kSize];
    Extremes<uint32_t> extremes[kCount];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      Element<WeightRaw, uint8_t, float> element{w.at[i], low.at[i], {}};
      for (int s = 0; s < kCount; ++s)
        element.state[s] = decoded(sign_extend(codes[s].at[i]), grids[s], is_square<Rule>(s));
      advance<Rule, Storage>(element, g.at[i], k);
      w.at[i] = element.weight;
      low.at[i] = element.low_bits;
      for (int s = 0; s < kCount; ++s)
        extremes[s].add(size_bits(values[s][i] = i < quad.count ? element.state[s] : 0));
    }
    quad.store(row.weight, w);
    if (k.is_probe) continue;
    if constexpr (Storage::kHasLowByte) quad.store(row.low_bits, low);
#pragma unroll
    for (int s = 0; s < kCount; ++s) {
      if (!row.state[s]) continue;
      const uint32_t scale = scale_for(largest_halves(extremes[s].packed()), is_square<Rule>(s));
      const Grid<uint32_t> grid(scale);
      if (scales && threadIdx.x % kTeam == 0) scales[s] = uint16_t(scale);
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        codes[s].at[i] =
            to_bytes(encoded(values[s][i], grid, is_square<Rule>(s),
                             dither_at(uint32_t(threadIdx.x % kTeam * kSize + i), k.dither)));
      quad.store(row.state[s], codes[s]);
    }
  }
}

}  // namespace acss::gpu
