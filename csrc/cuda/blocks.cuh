// The update of a row with 8-bit state. A team of neighbouring threads shares each block of 64.
#pragma once

#include "cuda/packs.cuh"
#include "update.h"

namespace acss::gpu {

// Up to four neighbouring elements, which move together if there are four and they are aligned.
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
    __builtin_assume(__isGlobal(address));
    if constexpr (sizeof values <= 16) {
      using W = Word<sizeof values>;
      if (is_packed) return __stwb(reinterpret_cast<W*>(address), bit_cast<W>(values));
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      if (i < count) address[i] = values.at[i];
  }
};

// Every thread of the warp must call it, and each of a team gets the team's result.
template <int kTeam>
__device__ __forceinline__ uint32_t largest_halves(uint32_t mine) {
#pragma unroll
  for (int lanes = kTeam / 2; lanes; lanes /= 2) {
    const uint32_t other = __shfl_xor_sync(~0u, mine, lanes);
    mine = (larger_of(mine, other) & 0xffff0000u) | larger_of(mine & 0xffffu, other & 0xffffu);
  }
  return mine;
}

// One thread's part in updating a block. Its quads lie a team's width apart.
template <class Rule, class Storage, int kQuads>
__device__ __forceinline__ void update_block(const Streams& row,
                                             const Factors<Rule, typename Storage::Real>& k,
                                             const Quad (&quads)[kQuads], uint16_t* scales) {
  using WeightRaw = typename Storage::Weight::Raw;
  using GradRaw = typename Storage::Grad::Raw;
  constexpr int kCount = kCodedSlotsOf<Rule>, kSize = Quad::kSize, kTeam = kBlock / kSize / kQuads;
  Pack<WeightRaw, kSize> w[kQuads];
  Pack<GradRaw, kSize> g[kQuads];
  Pack<uint8_t, kSize> low[kQuads], codes[kQuads][kCount];
  Grid<uint32_t> grids[kCount];
#pragma unroll
  for (int q = 0; q < kQuads; ++q) {
    const Quad& quad = quads[q];
    w[q] = quad.load<WeightRaw>(row.source);
    g[q] = quad.load<GradRaw>(row.grad);
    low[q] = quad.load<uint8_t>(Storage::kHasLowByte ? row.low_bits : nullptr);
    for (int s = 0; s < kCount; ++s) codes[q][s] = quad.load<uint8_t>(row.state[s]);
  }
  for (int s = 0; s < kCount; ++s) grids[s] = Grid<uint32_t>(scales ? scales[s] : 0);

  float values[kQuads][kCount][kSize];
  Extremes<uint32_t> extremes[kCount];
#pragma unroll
  for (int q = 0; q < kQuads; ++q) {
    quads[q].store(row.copy, w[q]);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      Element<WeightRaw, uint8_t, float> element{w[q].at[i], low[q].at[i], {}};
      for (int s = 0; s < kCount; ++s)
        element.state[s] = decoded(sign_extend(codes[q][s].at[i]), grids[s], is_square<Rule>(s));
      advance<Rule, Storage>(element, g[q].at[i], k);
      w[q].at[i] = element.weight;
      low[q].at[i] = element.low_bits;
      for (int s = 0; s < kCount; ++s)
        extremes[s].add(size_bits(values[q][s][i] = i < quads[q].count ? element.state[s] : 0));
    }
    quads[q].store(row.weight, w[q]);
    if (Storage::kHasLowByte && !k.is_probe) quads[q].store(row.low_bits, low[q]);
  }
  if (k.is_probe) return;

  const int member = threadIdx.x % kTeam;
#pragma unroll
  for (int s = 0; s < kCount; ++s) {
    if (!row.state[s]) continue;
    const uint32_t scale =
        scale_for(largest_halves<kTeam>(extremes[s].packed()), is_square<Rule>(s));
    const Grid<uint32_t> grid(scale);
    if (scales && member == 0) scales[s] = uint16_t(scale);
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const uint32_t dither = dither_at(uint32_t((q * kTeam + member) * kSize + i), k.dither);
        codes[q][s].at[i] = to_bytes(encoded(values[q][s][i], grid, is_square<Rule>(s), dither));
      }
      quads[q].store(row.state[s], codes[q][s]);
    }
  }
}

// Takes the blocks that start within the span.
template <class Rule, class Storage>
__device__ __forceinline__ void update_blocks(const Streams& row,
                                              const Factors<Rule, typename Storage::Real>& k,
                                              bool aligned, Lines lines, int64_t begin, int count) {
  constexpr int kCount = kCodedSlotsOf<Rule>, kSize = Quad::kSize;
  // Most rows are nothing but whole blocks. These need no bounds and no division, and with two
  // quads a thread they share a grid's cost among more elements.
  constexpr int kRound = kThreads * 2 * kSize;
  const bool is_whole =
      aligned && lines.length % kBlock == 0 && sizeof(typename Storage::Real) == 4;
  const int whole = is_whole ? count / kRound * kRound : 0;

  // Dividing 64-bit integers is slow, and 32 bits count the blocks of any tensor that fits a GPU.
  if (whole < count) {
    constexpr int kTeam = kBlock / kSize;
    const auto end = uint32_t(lines.blocks_before(begin + count)),
               per_line = uint32_t(lines.blocks);
    for (auto round = uint32_t(lines.blocks_before(begin + whole)); round < end;
         round += kThreads / kTeam) {
      const uint32_t block = round + threadIdx.x / kTeam;
      const int64_t at = int64_t(block % per_line) * kBlock + threadIdx.x % kTeam * kSize;
      const int64_t left = block < end ? lines.length - at : 0;
      const Quad quad{block / per_line * lines.length + at, int(left < kSize ? left : kSize),
                      aligned && lines.length % kSize == 0 && left > 0};
      update_block<Rule, Storage>(
          row, k, {quad},
          block < end ? offset<uint16_t>(row.scales, int64_t(block) * kCount) : nullptr);
    }
  }

  constexpr int kTeam = kBlock / kSize / 2;
#pragma unroll 1
  for (int round = 0; round < whole; round += kRound) {
    const int64_t block = uint64_t(begin + round) / kBlock + threadIdx.x / kTeam;
    const int64_t first = block * kBlock + threadIdx.x % kTeam * kSize;
    update_block<Rule, Storage>(row, k, {{first, kSize, true}, {first + kBlock / 2, kSize, true}},
                                offset<uint16_t>(row.scales, block * kCount));
  }
}

}  // namespace acss::gpu
