#include "cpu.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "cpu_loops.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace acss {
namespace {

constexpr int64_t kRowCost = 256;            // a row's fixed cost, in elements
constexpr int64_t kWorkPerThread = 16384;    // less than this does not repay waking a thread
constexpr int64_t kStreamingElements = 1 << 21;

std::vector<const CpuLoops*> supported_loops() {
  std::vector<const CpuLoops*> loops;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
    loops.push_back(&loops_avx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) loops.push_back(&loops_avx2);
#endif
  loops.push_back(&loops_portable);
  return loops;
}

std::atomic<const CpuLoops*> active_loops{supported_loops().front()};

// Momentum decays into denormals and stays there, and some CPUs are many times slower on them.
class FlushDenormals {
#if defined(__x86_64__)
  unsigned previous_ = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(previous_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(previous_); }
#elif defined(__aarch64__)
  uint64_t previous_;

 public:
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(previous_));
    asm volatile("msr fpcr, %0" : : "r"(previous_ | 1 << 24));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(previous_)); }
#endif
};

// The first chunk of each of `parts` runs of equal cost, then the end of the last.
std::vector<int64_t> split(const std::vector<Row>& rows, int64_t cost, int64_t chunks, int parts) {
  std::vector<int64_t> starts(parts + 1, chunks);
  int part = 0;
  int64_t before = 0;
  for (const Row& row : rows) {
    const int64_t after = before + row.size + kRowCost;
    for (; part < parts && cost * part / parts < after; ++part) {
      const int64_t into = (cost * part / parts - before + kCpuChunk / 2) / kCpuChunk;
      starts[part] = row.first_chunk + std::min(into, chunk_count(row.size, kCpuChunk));
    }
    before = after;
  }
  return starts;
}

void total_sums(const Launch& launch, const std::vector<Row>& rows) {
  Sums total{};
  for (const Row& row : rows) {
    Sums sums{};
    for (int64_t i = 0; i < chunk_count(row.size, kCpuChunk); ++i) sums += launch.partials[row.first_chunk + i];
    total += launch.sums[row.index] = sums;
  }
  launch.sums[launch.total_row] = total;
}

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const CpuLoops* loops : supported_loops()) names.push_back(loops->name);
  return names;
}

std::string current_isa() { return active_loops.load()->name; }

void select_isa(const std::string& name) {
  for (const CpuLoops* loops : supported_loops())
    if (name == loops->name) return active_loops.store(loops);
  throw std::invalid_argument("this CPU has no instruction set named '" + name + "'");
}

void run_on_cpu(Launch launch, const std::vector<Group>& groups, std::vector<Row>& rows,
                bool sums, bool apply, int threads) {
  int64_t chunks = 0, cost = 0;
  for (Row& row : rows) {
    row.first_chunk = chunks;
    chunks += chunk_count(row.size, kCpuChunk);
    cost += row.size + kRowCost;
  }
  std::vector<Sums> partials(sums ? chunks : 0);
  std::vector<Counters> counters(apply ? rows.size() : 0);
  launch.partials = partials.data();
  launch.row_count = int64_t(rows.size());
  const CpuJob job{&launch, groups.data(), rows.data(), counters.data(), cost > kStreamingElements};
  const CpuLoops& loops = *active_loops.load();
  const int parts = int(std::clamp<int64_t>(cost / kWorkPerThread, 1, std::max(threads, 1)));
  const std::vector<int64_t> starts = split(rows, cost, chunks, parts);

  // The team is torch's size even when there are fewer parts: resizing it respawns threads.
#pragma omp parallel num_threads(parts > 1 ? threads : 1)
  {
    [[maybe_unused]] const FlushDenormals flush;
    if (sums) {
#pragma omp for schedule(static, 1)
      for (int part = 0; part < parts; ++part) loops.sums(job, starts[part], starts[part + 1]);
#pragma omp single
      total_sums(launch, rows);
    }
    if (apply) {
#pragma omp for schedule(static, 1) nowait
      for (int part = 0; part < parts; ++part) loops.apply(job, starts[part], starts[part + 1]);
    }
  }

  if (!apply || launch.mode != kUpdate) return;
  if (!groups.empty()) record_stats(launch, groups.front());
  if (skips(launch)) return;
  for (size_t r = 0; r < rows.size(); ++r)
    if (rows[r].data[kGrad]) write_counters(rows[r], counters[r]);
}

}  // namespace acss
