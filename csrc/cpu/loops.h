// The single-threaded loops over a run of chunks, built once per instruction set.
#pragma once

#include "plan.h"

namespace acss {

// Fixed, so that the sums have the same bits on any number of threads.
constexpr int64_t kCpuChunk = 16384;

struct CpuLoops {
  const char* name;
  // Writes each chunk's sums to `launch.partials`.
  void (*reduce)(const Launch&, int64_t first_chunk, int64_t end_chunk);
  // With `streams`, outputs that are not read first bypass the cache.
  void (*update)(const Launch&, int64_t first_chunk, int64_t end_chunk, bool streams);
};

extern const CpuLoops loops_portable, loops_avx2, loops_avx512;

}  // namespace acss
