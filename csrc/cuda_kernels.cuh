// The CUDA kernels. Blocks stride over the chunks of one dtype.
//
// Reductions have a fixed order and no float atomics: each chunk stores its partial sums, the last
// block to arrive at a row adds that row's, and the last to finish a row adds the rows.
#pragma once

#include "step.h"

namespace acss::gpu {

constexpr int kThreads = 256;
constexpr int kWarp = 32;

struct Image {
  const Launch& launch;
  const Group* groups;
  const Row* rows;
  unsigned long long* arrivals;

  __device__ explicit Image(int64_t* words)
      : launch(*reinterpret_cast<Launch*>(words)),
        groups(reinterpret_cast<const Group*>(&launch + 1)),
        rows(reinterpret_cast<const Row*>(groups + launch.group_count)),
        arrivals(reinterpret_cast<unsigned long long*>(const_cast<Row*>(rows + launch.row_count))) {}
};

struct Chunk {
  int64_t row, begin;
  int count;

  __device__ Chunk(const Image& image, int64_t chunk) : row(row_of_chunk(image.rows, image.launch.row_count, chunk)) {
    begin = (chunk - image.rows[row].first_chunk) * kGpuChunk;
    const int64_t left = image.rows[row].size - begin;
    count = int(left < kGpuChunk ? left : kGpuChunk);
  }
};

struct Shared {
  Sums warps[kThreads / kWarp];
  union {
    Coefficients<float> single;
    Coefficients<double> twice;
  };
  bool is_last;

  __device__ Coefficients<float>& coefficients(float) { return single; }
  __device__ Coefficients<double>& coefficients(double) { return twice; }
};

#ifdef __CUDACC__
__device__ inline Shared& block_shared() {
  __shared__ Shared shared;
  return shared;
}
#else
Shared& block_shared();
#endif

// With kSize * sizeof(T) == 16, a copy of this is one 128-bit access.
template <class T, int kSize>
struct alignas(sizeof(T) * kSize) Pack {
  T at[kSize];
};

template <class T, int kSize>
__device__ __forceinline__ Pack<T, kSize> load(const void* data, int64_t at) {
  if (!data) return {};
  const T* address = static_cast<const T*>(data) + at;
  __builtin_assume(__isGlobal(address));
  if constexpr (kSize == 1) return {*address};
  else return bit_cast<Pack<T, kSize>>(*reinterpret_cast<const uint4*>(address));
}

template <class T, int kSize>
__device__ __forceinline__ void store(void* data, int64_t at, const Pack<T, kSize>& pack) {
  if (!data) return;
  T* address = static_cast<T*>(data) + at;
  __builtin_assume(__isGlobal(address));
  if constexpr (kSize == 1) *address = pack.at[0];
  else __stwb(reinterpret_cast<uint4*>(address), bit_cast<uint4>(pack));  // nvcc splits an assignment
}

template <int kValue>
struct Width {
  static constexpr int value = kValue;
};

// Visits this thread's share of a chunk in 16-byte packs, and singly in a tail or misaligned row.
template <class Raw, int kUnroll, class Visitor>
__device__ __forceinline__ void for_each_pack(const Row& row, const Chunk& chunk, Visitor&& visit) {
  constexpr int kSize = 16 / sizeof(Raw);
  const int packed = row.aligned ? chunk.count / kSize * kSize : 0;
#pragma unroll kUnroll
  for (int i = threadIdx.x * kSize; i < packed; i += kThreads * kSize) visit(Width<kSize>{}, chunk.begin + i);
#pragma unroll 1
  for (int i = packed + threadIdx.x; i < chunk.count; i += kThreads) visit(Width<1>{}, chunk.begin + i);
}

// Thread 0 gets the result.
__device__ __forceinline__ Sums block_total(Sums mine) {
  Shared& shared = block_shared();
  for (int lanes = kWarp / 2; lanes; lanes /= 2)
    mine += {__shfl_down_sync(~0u, mine.a, lanes), __shfl_down_sync(~0u, mine.b, lanes),
             __shfl_down_sync(~0u, mine.c, lanes)};
  if (threadIdx.x % kWarp == 0) shared.warps[threadIdx.x / kWarp] = mine;
  __syncthreads();
  if (threadIdx.x == 0)
    for (int warp = 1; warp < kThreads / kWarp; ++warp) mine += shared.warps[warp];
  __syncthreads();
  return mine;
}

// Publishes thread 0's stores, and tells the block whether it is the last of `expected`.
__device__ __forceinline__ bool arrives_last(unsigned long long* counter, int64_t expected) {
  Shared& shared = block_shared();
  if (threadIdx.x == 0) {
    __threadfence();
    shared.is_last = int64_t(atomicAdd(counter, 1ull)) == expected - 1;
    __threadfence();
  }
  __syncthreads();
  return shared.is_last;
}

// Adds sums that other blocks stored, reading past this multiprocessor's cache.
__device__ __forceinline__ Sums gather(const Sums* parts, int64_t count) {
  Sums mine{};
  for (int64_t i = threadIdx.x; i < count; i += kThreads)
    mine += {__ldcg(&parts[i].a), __ldcg(&parts[i].b), __ldcg(&parts[i].c)};
  return block_total(mine);
}

template <class Storage>
__device__ __forceinline__ void sum_chunks(const Image& image, int64_t first_chunk, int64_t end_chunk) {
  using Raw = typename Storage::Raw;
  const Launch& launch = image.launch;
  for (int64_t index = first_chunk + blockIdx.x; index < end_chunk; index += gridDim.x) {
    const Chunk chunk(image, index);
    const Row& row = image.rows[chunk.row];
    const void *g = row.data[kGrad], *probe_g = row.data[kProbeGrad];
    Sums sums{};
    for_each_pack<Raw, 2>(row, chunk, [&](auto width, int64_t at) {
      constexpr int kSize = decltype(width)::value;
      const auto x = load<Raw, kSize>(g, at), y = load<Raw, kSize>(probe_g, at);
#pragma unroll
      for (int i = 0; i < kSize; ++i) accumulate<double>(Storage::widen(x.at[i]), Storage::widen(y.at[i]), sums.a, sums.b, sums.c);
    });
    if (!launch.paired) sums.b = sums.c = 0;
    sums = block_total(sums);

    const int64_t chunks = chunk_count(row.size, kGpuChunk);
    if (chunks > 1) {
      if (threadIdx.x == 0) launch.partials[index] = sums;
      if (!arrives_last(image.arrivals + chunk.row, chunks)) continue;
      sums = gather(launch.partials + row.first_chunk, chunks);
    }
    if (threadIdx.x == 0) {
      launch.sums[row.index] = sums;
      image.arrivals[chunk.row] = 0;  // the update counts arrivals again
    }
    if (!arrives_last(image.arrivals + launch.row_count, launch.row_count)) continue;
    sums = gather(launch.sums, launch.row_count);
    if (threadIdx.x == 0) launch.sums[launch.total_row] = sums;
  }
}

template <class Rule, class Storage, bool kIsProbe>
__device__ __forceinline__ void apply_chunk(const Row& row, const Chunk& chunk, bool from_saved) {
  using Raw = typename Storage::Raw;
  const auto& k = block_shared().coefficients(typename Storage::Real{});
  for_each_pack<Raw, 1>(row, chunk, [&](auto width, int64_t at) {
    constexpr int kSize = decltype(width)::value;
    auto w = load<Raw, kSize>(row.data[from_saved ? kSaved : kParam], at);
    const auto g = load<Raw, kSize>(row.data[kGrad], at);
    Pack<Raw, kSize> low{};
    if constexpr (Storage::kHasLowBits) low = load<Raw, kSize>(row.data[kLowBits], at);
    Pack<Raw, kSize> state[kSlots] = {};
#pragma unroll
    for (int s = 0; s < Rule::kStates; ++s) state[s] = load<Raw, kSize>(row.data[kState0 + s], at);
    if (kIsProbe && !from_saved) store(row.data[kSaved], at, w);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      Element<Raw> element{w.at[i], low.at[i], {state[0].at[i], state[1].at[i], state[2].at[i]}};
      advance<Rule, Storage, kIsProbe>(element, g.at[i], k);
      w.at[i] = element.weight;
      low.at[i] = element.low_bits;
#pragma unroll
      for (int s = 0; s < Rule::kStates; ++s) state[s].at[i] = element.state[s];
    }
    store(row.data[kParam], at, w);
    if constexpr (!kIsProbe) {
      if constexpr (Storage::kHasLowBits) store(row.data[kLowBits], at, low);
#pragma unroll
      for (int s = 0; s < Rule::kStates; ++s) store(row.data[kState0 + s], at, state[s]);
    }
  });
}

// A skipped step, or a restore: the weights go back to the copy, or a skipped probe takes its copy.
template <class Raw>
__device__ __forceinline__ void hold_chunk(const Row& row, const Chunk& chunk, bool from_saved) {
  for_each_pack<Raw, 1>(row, chunk, [&](auto width, int64_t at) {
    store(row.data[from_saved ? kParam : kSaved], at,
          load<Raw, decltype(width)::value>(row.data[from_saved ? kSaved : kParam], at));
  });
}

template <class Rule, class Storage, bool kIsProbe>
__device__ __forceinline__ void apply_chunks(const Image& image, int64_t first_chunk, int64_t end_chunk) {
  const Launch& launch = image.launch;
  Shared& shared = block_shared();
  if (launch.mode == kUpdate && first_chunk == 0 && blockIdx.x == 0 && threadIdx.x == 0)
    record_stats(launch, image.groups[0]);
  const bool skipped = skips(launch), from_saved = launch.from_saved;
  for (int64_t index = first_chunk + blockIdx.x; index < end_chunk; index += gridDim.x) {
    const Chunk chunk(image, index);
    const Row& row = image.rows[chunk.row];
    if (!row.data[kGrad]) continue;
    if (skipped) {
      if (from_saved || kIsProbe) hold_chunk<typename Storage::Raw>(row, chunk, from_saved);
      continue;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      auto& k = shared.coefficients(typename Storage::Real{});
      const Group& group = image.groups[row.group];
      Counters counters = read_counters(row);
      prepare<Rule>(k, launch, group, counters);
      set_gain(k, group.sign * gradient_gain(launch, row));
      // The last chunk to have read the row's counters may advance them.
      __threadfence();
      if (!kIsProbe && int64_t(atomicAdd(image.arrivals + chunk.row, 1ull)) == chunk_count(row.size, kGpuChunk) - 1) {
        __threadfence();
        write_counters(row, counters);
      }
    }
    __syncthreads();
    apply_chunk<Rule, Storage, kIsProbe>(row, chunk, from_saved);
  }
}

// Two resident blocks allow 128 registers a thread. With the 80 that three allow, some rules spill.
#define ACSS_KERNEL __global__ void __launch_bounds__(kThreads, 2)

template <class Storage>
ACSS_KERNEL sums_kernel(int64_t* words, int64_t first_chunk, int64_t end_chunk) {
  sum_chunks<Storage>(Image(words), first_chunk, end_chunk);
}

template <class Rule, class Storage, bool kIsProbe>
ACSS_KERNEL apply_kernel(int64_t* words, int64_t first_chunk, int64_t end_chunk) {
  apply_chunks<Rule, Storage, kIsProbe>(Image(words), first_chunk, end_chunk);
}

// Norms, ratio and update in one cooperative launch.
template <class Rule, class Storage>
ACSS_KERNEL fused_kernel(int64_t* words, int64_t first_chunk, int64_t end_chunk) {
  sum_chunks<Storage>(Image(words), first_chunk, end_chunk);
  cooperative_groups::this_grid().sync();
  apply_chunks<Rule, Storage, false>(Image(words), first_chunk, end_chunk);
}

using Kernel = void (*)(int64_t*, int64_t, int64_t);

inline Kernel select_kernel(int64_t rule, int64_t mode, int64_t dtype, bool sums, bool apply) {
  Kernel kernel = nullptr;
  with_storage(dtype, [&](auto storage) {
    AllRules::with(rule, [&](auto rule) {
      using Storage = decltype(storage);
      using Rule = decltype(rule);
      if (!apply) kernel = sums_kernel<Storage>;
      else if (sums) kernel = fused_kernel<Rule, Storage>;
      else if (mode == kProbe) kernel = apply_kernel<Rule, Storage, true>;
      else kernel = apply_kernel<Rule, Storage, false>;
    });
  });
  return kernel;
}

}  // namespace acss::gpu
