// Runs the CUDA kernels' own source on the host. Each CUDA thread is a fiber that runs until it
// reaches a barrier, in a shuffled order, so that a missing barrier changes the result.
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __builtin_assume(condition)

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct Index {
  int x;
};
static Index threadIdx, blockIdx, gridDim;

static void __syncthreads();
static double __shfl_down_sync(unsigned, double value, int lanes);
static void __threadfence() {}
static double __ldcg(const double* at) { return *at; }
static void __stwb(uint4* at, uint4 value) { *at = value; }
static unsigned long long atomicAdd(unsigned long long* at, unsigned long long n) { return (*at += n) - n; }

namespace cooperative_groups {
struct Grid {
  void sync();
};
static Grid this_grid() { return {}; }
}  // namespace cooperative_groups

#include "cuda_kernels.cuh"

namespace {

using acss::gpu::kThreads;
using acss::gpu::kWarp;
constexpr int kBlocks = 3;  // fewer than most jobs' chunks, so that blocks stride
constexpr size_t kStack = 32 << 10;

struct Barrier {
  int waiting = 0, generation = 0;
};
struct Fiber {
  ucontext_t context;
  const Barrier* barrier = nullptr;
  int generation = 0, shuffles = 0;
  bool done = false;
};
struct Block {
  acss::gpu::Shared shared;
  Barrier barrier, warps[kThreads / kWarp];
  double exchanged[2][kThreads];
};

ucontext_t scheduler;
std::vector<Fiber> fibers;
std::vector<Block> blocks;
Barrier grid_barrier;
struct {
  acss::gpu::Kernel kernel;
  int64_t *image, first_chunk, end_chunk;
} job;

Fiber& current() { return fibers[blockIdx.x * kThreads + threadIdx.x]; }

void wait(Barrier& barrier, int members) {
  Fiber& fiber = current();
  fiber.barrier = &barrier;
  fiber.generation = barrier.generation;
  if (++barrier.waiting == members) barrier = {0, barrier.generation + 1};
  swapcontext(&fiber.context, &scheduler);
}

void run_fiber() {
  job.kernel(job.image, job.first_chunk, job.end_chunk);
  current().done = true;
}

}  // namespace

static void __syncthreads() { wait(blocks[blockIdx.x].barrier, kThreads); }
void cooperative_groups::Grid::sync() { wait(grid_barrier, gridDim.x * kThreads); }
acss::gpu::Shared& acss::gpu::block_shared() { return blocks[blockIdx.x].shared; }

static double __shfl_down_sync(unsigned, double value, int lanes) {
  Block& block = blocks[blockIdx.x];
  double* exchanged = block.exchanged[current().shuffles++ % 2];
  exchanged[threadIdx.x] = value;
  wait(block.warps[threadIdx.x / kWarp], kWarp);
  return threadIdx.x % kWarp + lanes < kWarp ? exchanged[threadIdx.x + lanes] : value;
}

// Returns 1 if the threads deadlock.
extern "C" int launch(int64_t* image, int64_t rule, int64_t mode, int64_t dtype, int64_t first_chunk,
                      int64_t end_chunk, int64_t sums, int64_t apply) {
  static std::vector<char> stacks(kBlocks * kThreads * kStack);
  static std::mt19937 random(0);
  job = {acss::gpu::select_kernel(rule, mode, dtype, sums, apply), image, first_chunk, end_chunk};
  gridDim.x = int(std::min<int64_t>(end_chunk - first_chunk, kBlocks));
  blocks.assign(gridDim.x, {});
  fibers.assign(gridDim.x * kThreads, {});
  grid_barrier = {};
  for (size_t i = 0; i < fibers.size(); ++i) {
    getcontext(&fibers[i].context);
    fibers[i].context.uc_stack = {&stacks[i * kStack], 0, kStack};
    fibers[i].context.uc_link = &scheduler;
    makecontext(&fibers[i].context, run_fiber, 0);
  }
  std::vector<int> order(fibers.size());
  std::iota(order.begin(), order.end(), 0);
  for (bool progressed = true; progressed;) {
    progressed = false;
    std::shuffle(order.begin(), order.end(), random);
    for (const int i : order) {
      Fiber& fiber = fibers[i];
      if (fiber.done || (fiber.barrier && fiber.barrier->generation == fiber.generation)) continue;
      blockIdx.x = i / kThreads;
      threadIdx.x = i % kThreads;
      swapcontext(&scheduler, &fiber.context);
      progressed = true;
    }
  }
  return !std::all_of(fibers.begin(), fibers.end(), [](const Fiber& fiber) { return fiber.done; });
}
