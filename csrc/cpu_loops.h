// The single-threaded loops over a run of chunks, built once per instruction set.
#pragma once

#include "step.h"

namespace acss {

// Fixed, so that the sums have the same bits on any number of threads.
constexpr int64_t kCpuChunk = 16384;

struct CpuJob {
  const Launch* launch;
  const Group* groups;
  const Row* rows;
  Counters* counters;  // out: a row's new counters, written once every chunk has read the old
  bool streaming;      // the job exceeds the cache, so write-only outputs bypass it
};

struct CpuLoops {
  const char* name;
  void (*sums)(const CpuJob&, int64_t first_chunk, int64_t end_chunk);
  void (*apply)(const CpuJob&, int64_t first_chunk, int64_t end_chunk);
};

extern const CpuLoops loops_portable, loops_avx2, loops_avx512;

}  // namespace acss
