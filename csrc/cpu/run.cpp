#include "cpu/run.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "cpu/loops.h"
#include "decide.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace acss {
namespace {

constexpr int64_t kRowCost = 256;          // a row's fixed cost, in elements
constexpr int64_t kWorkPerThread = 16384;  // less than this does not repay waking a thread
constexpr int64_t kStreamingElements = 1 << 21;

std::vector<const CpuLoops*> supported_loops() {
  std::vector<const CpuLoops*> loops;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
    loops.push_back(&loops_avx512);
  // Older clang's builtin does not know F16C, so the CPU is asked directly.
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (__builtin_cpu_supports("avx2") && has_f16c) loops.push_back(&loops_avx2);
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
      starts[part] = row.first_chunk + std::min(into, chunks_in(row.size, kCpuChunk));
    }
    before = after;
  }
  return starts;
}

void total_sums(const Launch& launch, const std::vector<Row>& rows) {
  Sums total{};
  for (const Row& row : rows) {
    Sums sums{};
    for (int64_t i = 0; i < chunks_in(row.size, kCpuChunk); ++i)
      sums += launch.partials[row.first_chunk + i];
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

void decide_on_cpu(const Launch& launch, const Group* groups, Counters* counters) {
  const Decision decision = decide(launch, groups);
  // Neighbouring rows mostly share their coefficients, which cost more than a tiny tensor does.
  int64_t prepared_group = -1;
  Counters before{}, after{};
  RowStep prepared{};
  for (int64_t r = 0; r < launch.row_count; ++r) {
    const Row& row = launch.rows[r];
    if (row.group != prepared_group || memcmp(&counters[r], &before, sizeof before)) {
      prepared_group = row.group;
      before = after = counters[r];
      AllRules::with(launch.rule, [&](auto rule) {
        prepare_rule<decltype(rule)>(decision, groups[row.group], after, prepared);
      });
    }
    RowStep& step = launch.row_steps[r] = prepared;
    scale_row(launch, decision, groups[row.group], row, step);
    if (step.moves && launch.action == kUpdate) counters[r] = wrapped(row, after);
  }
  record(launch, groups, decision);
}

void run_on_cpu(Launch launch, const std::vector<Group>& groups, std::vector<Row>& rows,
                CpuScratch& scratch, int threads) {
  int64_t chunks = 0, cost = 0;
  for (Row& row : rows) {
    row.first_chunk = chunks;
    chunks += chunks_in(row.size, kCpuChunk);
    cost += row.size + kRowCost;
  }
  scratch.partials.resize(chunks);
  scratch.row_steps.resize(rows.size());
  scratch.counters.resize(rows.size());
  launch.rows = rows.data();
  launch.row_count = int64_t(rows.size());
  launch.group_count = int64_t(groups.size());
  launch.partials = scratch.partials.data();
  launch.row_steps = scratch.row_steps.data();

  const CpuLoops& loops = *active_loops.load();
  const int parts = int(std::clamp<int64_t>(cost / kWorkPerThread, 1, std::max(threads, 1)));
  const std::vector<int64_t> starts = split(rows, cost, chunks, parts);
  const auto in_parallel = [&](auto&& run_chunks) {
  // The team is torch's size even when there are fewer parts: resizing it respawns threads.
#pragma omp parallel for schedule(static, 1) num_threads(threads) if (parts > 1)
    for (int part = 0; part < parts; ++part) {
      [[maybe_unused]] const FlushDenormals flush;
      run_chunks(starts[part], starts[part + 1]);
    }
  };

  if (launch.reduces) {
    in_parallel([&](int64_t first, int64_t end) { loops.reduce(launch, first, end); });
    total_sums(launch, rows);
  }
  if (!launch.decides) return;
  for (size_t i = 0; i < rows.size(); ++i) scratch.counters[i] = read_counters(rows[i]);
  decide_on_cpu(launch, groups.data(), scratch.counters.data());
  if (launch.action == kUpdate)
    for (size_t r = 0; r < rows.size(); ++r) write_counters(rows[r], scratch.counters[r]);
  const bool streams = cost > kStreamingElements;
  in_parallel([&](int64_t first, int64_t end) { loops.update(launch, first, end, streams); });
}

}  // namespace acss
