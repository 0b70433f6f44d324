// How a block's threads share a span of elements: in packs of up to 16 bytes, several at a time.
#pragma once

#include <type_traits>

#include "lanes.h"

namespace acss::gpu {

constexpr int kThreads = 256;
constexpr int kWarp = 32;
constexpr int kWarps = kThreads / kWarp;

template <class T, int kSize>
struct alignas(sizeof(T) * kSize) Pack {
  T at[kSize];
};

// The type that moves a pack in one instruction. nvcc splits the assignment of a Pack itself.
template <int kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

// Null stays null.
template <class T>
__device__ __forceinline__ T* offset(const void* data, int64_t elements) {
  T* address = data ? static_cast<T*>(const_cast<void*>(data)) + elements : nullptr;
#ifdef __CUDA_ARCH__
  asm("" : "+l"(address));  // or nvcc keeps both terms of the sum in registers
#endif
  return address;
}

// One thread's packs, which lie a block's width apart. All are loaded before any is used.
template <int kSize, int kCount>
struct Batch {
  static constexpr int kPacks = kCount;
  int first;

  template <class T>
  struct Values {
    Pack<T, kSize> at[kPacks];
  };

  // An absent operand reads as zeros.
  template <class T>
  __device__ __forceinline__ Values<T> load(const T* data) const {
    Values<T> values{};
    if (!data) return values;
    __builtin_assume(__isGlobal(data));
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const T* address = data + first + p * kThreads * kSize;
      values.at[p] =
          bit_cast<Pack<T, kSize>>(*reinterpret_cast<const Word<sizeof(T) * kSize>*>(address));
    }
    return values;
  }

  template <class T>
  __device__ __forceinline__ void store(T* data, const Values<T>& values) const {
    using W = Word<sizeof(T) * kSize>;
    if (!data) return;
#pragma unroll
    for (int p = 0; p < kPacks; ++p)
      __stwb(reinterpret_cast<W*>(data + first + p * kThreads * kSize), bit_cast<W>(values.at[p]));
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each_element(Visitor&& visit) const {
#pragma unroll
    for (int p = 0; p < kPacks; ++p)
#pragma unroll
      for (int i = 0; i < kSize; ++i) visit(p, i);
  }
};

// Visits this thread's share of `count` elements. The tail, or all of a misaligned row, goes one by
// one. The main loop comes last, so that no register is held through it for a later loop.
template <int kSize, int kPacks, class Visitor>
__device__ __forceinline__ void for_each_batch(bool aligned, int count, Visitor&& visit) {
  constexpr int kStride = kThreads * kSize;
  const int packed = aligned ? count / kSize * kSize : 0;
  const int batched = kPacks > 1 ? packed / (kPacks * kStride) * (kPacks * kStride) : packed;
#pragma unroll 1
  for (int at = packed + threadIdx.x; at < count; at += kThreads) visit(Batch<1, 1>{at});
  if constexpr (kPacks > 1) {
#pragma unroll 1
    for (int at = batched + threadIdx.x * kSize; at < packed; at += kStride)
      visit(Batch<kSize, 1>{at});
  }
#pragma unroll 1
  for (int at = threadIdx.x * kSize; at < batched; at += kPacks * kStride)
    visit(Batch<kSize, kPacks>{at});
}

}  // namespace acss::gpu
