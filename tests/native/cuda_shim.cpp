// Runs the CUDA kernels' own source on the host. Each CUDA thread is a fiber that runs until it
// reaches a barrier, in a shuffled order, so that a missing barrier changes the result.
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __shared__ static  // which works because one block runs at a time
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __builtin_assume(condition)

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct Index {
  int x;
};
static Index threadIdx, blockIdx;

static void __syncthreads();
static double __shfl_down_sync(unsigned, double value, int lanes);
static uint32_t __shfl_xor_sync(unsigned, uint32_t value, int lanes);
template <class Word>
static void __stwb(Word* at, Word value) {
  *at = value;
}

#include "cuda/kernels.cuh"

namespace {

using acss::gpu::kThreads;
using acss::gpu::kWarp;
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

ucontext_t scheduler;
std::vector<Fiber> fibers;
std::mt19937 random_order(0);
Barrier block_barrier, warp_barriers[kThreads / kWarp];
double exchanged[2][kThreads];
struct {
  acss::gpu::Kernel kernel;
  const acss::Launch* launch;
  int first_chunk, end_chunk;
} job;

void wait(Barrier& barrier, int members) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.barrier = &barrier;
  fiber.generation = barrier.generation;
  if (++barrier.waiting == members) barrier = {0, barrier.generation + 1};
  swapcontext(&fiber.context, &scheduler);
}

void run_fiber() {
  job.kernel(job.launch, job.first_chunk, job.end_chunk);
  fibers[threadIdx.x].done = true;
}

std::vector<int> shuffled(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random_order);
  return order;
}

// Returns false if the threads deadlock.
bool run_block() {
  static std::vector<char> stacks(kThreads * kStack);
  fibers.assign(kThreads, {});
  for (int i = 0; i < kThreads; ++i) {
    getcontext(&fibers[i].context);
    fibers[i].context.uc_stack = {&stacks[i * kStack], 0, kStack};
    fibers[i].context.uc_link = &scheduler;
    makecontext(&fibers[i].context, run_fiber, 0);
  }
  for (bool progressed = true; progressed;) {
    progressed = false;
    for (const int i : shuffled(kThreads)) {
      Fiber& fiber = fibers[i];
      if (fiber.done || (fiber.barrier && fiber.barrier->generation == fiber.generation)) continue;
      threadIdx.x = i;
      swapcontext(&scheduler, &fiber.context);
      progressed = true;
    }
  }
  return std::all_of(fibers.begin(), fibers.end(), [](const Fiber& fiber) { return fiber.done; });
}

}  // namespace

static void __syncthreads() { wait(block_barrier, kThreads); }

static double value_of_thread(int other, double own) {
  double* values = exchanged[fibers[threadIdx.x].shuffles++ % 2];
  values[threadIdx.x] = own;
  wait(warp_barriers[threadIdx.x / kWarp], kWarp);
  return other / kWarp == threadIdx.x / kWarp ? values[other] : own;
}

static double __shfl_down_sync(unsigned, double value, int lanes) {
  return value_of_thread(threadIdx.x + lanes, value);
}

static uint32_t __shfl_xor_sync(unsigned, uint32_t value, int lanes) {
  return uint32_t(value_of_thread(threadIdx.x ^ lanes, value));
}

// Returns 1 if the threads deadlock.
extern "C" int launch(const acss::Launch* launch, int64_t rule, int64_t phase, int64_t storage,
                      int64_t first_chunk, int64_t end_chunk, int64_t blocks) {
  job = {acss::gpu::select_kernel(phase, rule, storage), launch, int(first_chunk), int(end_chunk)};
  for (const int block : shuffled(int(blocks))) {
    blockIdx.x = block;
    if (!run_block()) return 1;
  }
  return 0;
}
