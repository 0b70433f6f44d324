// The CUDA kernels: reduce, decide and update. Each is an ordinary launch in which no block waits
// for another, so none can deadlock behind a collective or fail for lack of room.
//
// Their one argument is the launch on the device, which the groups follow in memory.
#pragma once

#include "cuda/blocks.cuh"
#include "cuda/packs.cuh"
#include "decide.h"
#include "update.h"

namespace acss::gpu {

// An H100 needs 32 KB of loads in flight on each multiprocessor to keep its memory busy. Four
// resident blocks with two 16-byte loads a thread reach that, and leave a thread 64 registers.
#define ACSS_SWEEP(blocks) __global__ void __launch_bounds__(kThreads, blocks)

// Visits each row's part of this block's run of chunks.
template <class Visitor>
__device__ __forceinline__ void for_each_span(const Launch& launch, int first_chunk, int end_chunk,
                                              Visitor&& visit) {
  const int length = int(gpu_run_length(end_chunk - first_chunk));
  const int start = first_chunk + blockIdx.x * length;
  const int end = start + length < end_chunk ? start + length : end_chunk;
  for (int r = int(row_of_chunk(launch, start));
       r < launch.row_count && launch.rows[r].first_chunk < end; ++r) {
    const Row& row = launch.rows[r];
    const int64_t begin = start > row.first_chunk ? (start - row.first_chunk) * kGpuChunk : 0;
    const int64_t run_end = (end - row.first_chunk) * kGpuChunk;
    visit(r, begin, int((row.size < run_end ? row.size : run_end) - begin));
  }
}

// Lane 0 gets the result.
__device__ __forceinline__ Sums warp_total(Sums mine) {
  for (int lanes = kWarp / 2; lanes; lanes /= 2)
    mine += {__shfl_down_sync(~0u, mine.a, lanes), __shfl_down_sync(~0u, mine.b, lanes),
             __shfl_down_sync(~0u, mine.c, lanes)};
  return mine;
}

// Thread 0 gets the result.
__device__ __forceinline__ Sums block_total(Sums mine) {
  __shared__ Sums of_warp[kWarps];
  mine = warp_total(mine);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = mine;
  __syncthreads();
  if (threadIdx.x == 0)
    for (int warp = 1; warp < kWarps; ++warp) mine += of_warp[warp];
  __syncthreads();
  return mine;
}

// float64 is slow on consumer cards, so a pack is summed in float32 and added in float64. It is
// first scaled by a power of two, since float32 squares overflow from 1e19 and vanish below 1e-23.
template <class Codec, class Raw, int kSize>
__device__ __forceinline__ void add_pack(const Pack<Raw, kSize>& g, const Pack<Raw, kSize>& probe_g,
                                         Sums& sums) {
  if constexpr (sizeof(Raw) == 8) {
    for (int i = 0; i < kSize; ++i) accumulate(g.at[i], probe_g.at[i], sums.a, sums.b, sums.c);
  } else {
    float largest = 0x1p-126f, a = 0, b = 0, c = 0;
    for (int i = 0; i < kSize; ++i)
      largest =
          fmaxf(largest, fmaxf(fabsf(Codec::widen(g.at[i])), fabsf(Codec::widen(probe_g.at[i]))));
    const uint32_t exponent = bits_of(fminf(largest, 0x1p126f)) & 0x7f800000u;
    const float scale = float_of(0x7f000000u - exponent);
    for (int i = 0; i < kSize; ++i)
      accumulate(scale * Codec::widen(g.at[i]), scale * Codec::widen(probe_g.at[i]), a, b, c);
    const double unit = float_of(exponent), square = unit * unit;
    sums += {square * a, square * b, square * c};
  }
}

template <class Codec>
__device__ __forceinline__ Sums sum_span(const Row& row, int64_t begin, int count) {
  using Raw = typename Codec::Raw;
  const Raw *g = offset<Raw>(row.data[kGrad], begin),
            *probe_g = offset<Raw>(row.data[kProbeGrad], begin);
  Sums sums{};
  for_each_batch<16 / sizeof(Raw), 2>(row.aligned, count, [&](auto batch) {
    const auto here = batch.load(g), there = batch.load(probe_g);
#pragma unroll
    for (int p = 0; p < batch.kPacks; ++p) add_pack<Codec>(here.at[p], there.at[p], sums);
  });
  return sums;
}

// A block leaves the sums of its part of row r in partials[block + r], which no other pair uses.
ACSS_SWEEP(4) reduce_kernel(const Launch* launch, int first_chunk, int end_chunk) {
  for_each_span(*launch, first_chunk, end_chunk, [&](int r, int64_t begin, int count) {
    const Row& row = launch->rows[r];
    Sums sums{};
    GradCodecs::with(formats_of(row.storage).grad,
                     [&](auto codec) { sums = sum_span<decltype(codec)>(row, begin, count); });
    sums = block_total(sums);
    if (threadIdx.x == 0)
      launch->partials[blockIdx.x + r] = launch->paired ? sums : Sums{sums.a, 0, 0};
  });
}

// Adds the blocks' sums in a fixed order, with a warp for each row.
__device__ __forceinline__ void total_sums(const Launch& launch) {
  const int64_t length = gpu_run_length(launch.chunk_count);
  const int lane = threadIdx.x % kWarp;
  Sums total{};
  for (int64_t r = threadIdx.x / kWarp; r < launch.row_count; r += kWarps) {
    const Row& row = launch.rows[r];
    const int64_t last_block = (row.first_chunk + chunks_in(row.size, kGpuChunk) - 1) / length;
    Sums sums{};
#pragma unroll 4
    for (int64_t block = row.first_chunk / length + lane; block <= last_block; block += kWarp)
      sums += launch.partials[block + r];
    sums = warp_total(sums);
    if (lane == 0) total += launch.sums[row.index] = sums;
  }
  total = block_total(total);
  if (threadIdx.x == 0) launch.sums[launch.total_row] = total;
}

// One block, with a thread for each row.
__global__ void __launch_bounds__(kThreads) decide_kernel(const Launch* on_device, int, int) {
  const Launch& launch = *on_device;
  const Group* groups = reinterpret_cast<const Group*>(on_device + 1);
  if (launch.reduces) total_sums(launch);
  if (!launch.decides) return;
  __syncthreads();
  const Decision decision = decide(launch, groups);
  // `record` changes the held curvature and the probe's length, which `decide` has just read.
  __syncthreads();
  if (threadIdx.x == 0) record(launch, groups, decision);
  for (int64_t r = threadIdx.x; r < launch.row_count; r += kThreads) {
    const Row& row = launch.rows[r];
    RowStep& step = launch.row_steps[r];
    Counters counters = read_counters(row);
    AllRules::with(launch.rule, [&](auto rule) {
      prepare_rule<decltype(rule)>(decision, groups[row.group], counters, step);
    });
    scale_row(launch, decision, groups[row.group], row, step);
    if (step.moves && launch.action == kUpdate) write_counters(row, wrapped(row, counters));
  }
}

template <class Raw>
__device__ __forceinline__ void copy_span(const Raw* from, Raw* to, bool aligned, int count) {
  if (!to) return;
  for_each_batch<16 / sizeof(Raw), 2>(aligned, count,
                                      [&](auto batch) { batch.store(to, batch.load(from)); });
}

// The common kernels fit in 64 registers. The others have more streams, and so more loads in flight
// for each thread, which lets them trade blocks for registers.
template <class Rule, class Storage>
__host__ __device__ constexpr int resident_blocks() {
  constexpr Format kWeight = Storage::Weight::kFormat, kState = Storage::State::kFormat;
  if (kWeight == kFloat64) return 2;
  if (kState == kInt8) return Storage::kHasLowByte || kSlotsOf<Rule> > 1 ? 2 : 3;
  if (kWeight == kFloat16 && kState == kBfloat16) return kSlotsOf<Rule> == 1 ? 3 : 2;
  const bool is_common = std::is_same_v<Rule, Adam> && kState == kWeight;
  return kSlotsOf<Rule> == 1 || is_common ? 4 : 3;
}

template <class Rule, class Storage>
__device__ __forceinline__ void update_span(const Streams& row,
                                            const Factors<Rule, typename Storage::Real>& k,
                                            bool aligned, int64_t begin, int count) {
  using WeightRaw = typename Storage::Weight::Raw;
  using GradRaw = typename Storage::Grad::Raw;
  using StateRaw = typename Storage::State::Raw;
  constexpr int kStates = kSlotsOf<Rule>;
  constexpr bool kHasLowBits = Storage::Weight::kHasLowBits;
  // A gradient is at least as wide as its weight.
  constexpr int kSize =
      16 / (sizeof(StateRaw) > sizeof(GradRaw) ? sizeof(StateRaw) : sizeof(GradRaw));
  // A rule with little state has few streams, and takes two packs of each to keep memory busy.
  constexpr int kPacks =
      kStates == 1 && (kSize < 8 || resident_blocks<Rule, Storage>() < 4) ? 2 : 1;

  const auto* source = offset<WeightRaw>(row.source, begin);
  const auto* grad = offset<GradRaw>(row.grad, begin);
  auto *weight = offset<WeightRaw>(row.weight, begin), *copy = offset<WeightRaw>(row.copy, begin);
  // Nearly every probe is SGD's. The wider rules save the weights beforehand, to spare registers.
  constexpr bool kCopiesInLoop = kStates == 1;
  if (!kCopiesInLoop && copy) {
    copy_span(source, copy, aligned, count);
    __syncthreads();
  }
  auto* low = kHasLowBits ? offset<WeightRaw>(row.low_bits, begin) : nullptr;
  StateRaw* slots[kStates];
  for (int s = 0; s < kStates; ++s) slots[s] = offset<StateRaw>(row.state[s], begin);

  for_each_batch<kSize, kPacks>(aligned, count, [&](auto batch) {
    auto w = batch.load(source);
    const auto g = batch.load(grad);
    auto low_bits = batch.load(low);
    decltype(batch.load(slots[0])) state[kStates];
#pragma unroll
    for (int s = 0; s < kStates; ++s) state[s] = batch.load(slots[s]);
    if constexpr (kCopiesInLoop) batch.store(copy, w);
    batch.for_each_element([&](int p, int i) {
      Element<WeightRaw, WeightRaw, StateRaw> element{w.at[p].at[i], low_bits.at[p].at[i], {}};
      for (int s = 0; s < kStates; ++s) element.state[s] = state[s].at[p].at[i];
      advance<Rule, Storage>(element, g.at[p].at[i], k);
      w.at[p].at[i] = element.weight;
      low_bits.at[p].at[i] = element.low_bits;
      for (int s = 0; s < kStates; ++s) state[s].at[p].at[i] = element.state[s];
    });
    batch.store(weight, w);
    if (k.is_probe) return;
    if constexpr (kHasLowBits) batch.store(low, low_bits);
#pragma unroll
    for (int s = 0; s < kStates; ++s) batch.store(slots[s], state[s]);
  });
}

// Takes the chunks of one storage.
template <class Rule, class Storage>
ACSS_SWEEP((resident_blocks<Rule, Storage>()))
update_kernel(const Launch* launch, int first_chunk, int end_chunk) {
  using Raw = typename Storage::Weight::Raw;
  for_each_span(*launch, first_chunk, end_chunk, [&](int r, int64_t begin, int count) {
    const Streams row(*launch, launch->rows[r]);
    const RowStep& step = launch->row_steps[r];
    const bool aligned = launch->rows[r].aligned;
    if (!step.moves) {
      if (row.grad)
        copy_span(offset<Raw>(row.source, begin), offset<Raw>(row.unmoved_destination(), begin),
                  aligned, count);
    } else if constexpr (Storage::kIsCoded) {
      update_blocks<Rule, Storage>(row, {step, launch->action == kProbe}, aligned,
                                   Lines(launch->rows[r].line), begin, count);
    } else {
      update_span<Rule, Storage>(row, {step, launch->action == kProbe}, aligned, begin, count);
    }
  });
}

using Kernel = void (*)(const Launch*, int, int);

inline Kernel select_kernel(int64_t phase, int64_t rule_index, int64_t storage_index) {
  if (phase != kUpdating) return phase == kReducing ? reduce_kernel : decide_kernel;
  Kernel kernel = nullptr;
  AllStorages::with(storage_index, [&](auto storage) {
    AllRules::with(rule_index,
                   [&](auto rule) { kernel = update_kernel<decltype(rule), decltype(storage)>; });
  });
  return kernel;
}

}  // namespace acss::gpu
