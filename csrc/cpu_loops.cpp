#include "cpu_loops.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace acss {
namespace {

constexpr int64_t kTile = 128;  // elements between the arithmetic and their streaming stores
constexpr int kLanes = 32;      // partial sums per chunk; the same on every instruction set
constexpr int kLine = 64;

ACSS_INLINE int64_t smaller(int64_t x, int64_t y) { return x < y ? x : y; }

bool can_stream(const CpuJob& job, const void* to) {
  return job.streaming && reinterpret_cast<uintptr_t>(to) % kLine == 0;
}

// Writes whole cache lines without first reading them.
ACSS_INLINE void stream(void* to, const void* from, int64_t bytes) {
  auto* out = static_cast<char*>(to);
  auto* in = static_cast<const char*>(from);
  int64_t at = 0;
#if defined(__AVX512F__)
  for (; at + 64 <= bytes; at += 64)
    _mm512_stream_si512((__m512i*)(out + at), _mm512_loadu_si512(in + at));
#elif defined(__AVX2__)
  for (; at + 32 <= bytes; at += 32)
    _mm256_stream_si256((__m256i*)(out + at), _mm256_loadu_si256((const __m256i*)(in + at)));
#elif defined(__SSE2__)
  for (; at + 16 <= bytes; at += 16)
    _mm_stream_si128((__m128i*)(out + at), _mm_loadu_si128((const __m128i*)(in + at)));
#endif
  if (at < bytes) memcpy(out + at, in + at, bytes - at);
}

ACSS_INLINE void copy(void* to, const void* from, int64_t bytes, bool streaming) {
  if (streaming) stream(to, from, bytes);
  else memcpy(to, from, bytes);
}

template <class Visitor>
void for_each_chunk(const CpuJob& job, int64_t first_chunk, int64_t end_chunk, Visitor&& visit) {
  int64_t r = row_of_chunk(job.rows, job.launch->row_count, first_chunk);
  for (int64_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
    if (r + 1 < job.launch->row_count && job.rows[r + 1].first_chunk == chunk) ++r;
    const int64_t begin = (chunk - job.rows[r].first_chunk) * kCpuChunk;
    visit(r, chunk, begin, smaller(kCpuChunk, job.rows[r].size - begin));
  }
}

ACSS_INLINE double fold(double* lanes) {
#pragma GCC unroll 5
  for (int width = kLanes / 2; width; width /= 2)
    for (int i = 0; i < width; ++i) lanes[i] += lanes[i + width];
  return lanes[0];
}

// float64 accumulators: float32 squares overflow from 1e19 and vanish below 1e-23.
template <class Storage, bool kPaired, class Raw>
Sums sum_chunk(const Raw* g, const Raw* probe_g, int64_t count) {
  double a[kLanes] = {}, b[kLanes] = {}, c[kLanes] = {};
  const auto add = [&](const Raw* x, const Raw* y) __attribute__((always_inline)) {
#pragma omp simd
    for (int i = 0; i < kLanes; ++i)
      accumulate(Storage::widen(x[i]), kPaired ? Storage::widen(y[i]) : 0, a[i], b[i], c[i]);
  };
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) add(g + at, probe_g + at);
  if (at < count) {
    Raw x[kLanes] = {}, y[kLanes] = {};
    memcpy(x, g + at, (count - at) * sizeof(Raw));
    if (kPaired) memcpy(y, probe_g + at, (count - at) * sizeof(Raw));
    add(x, y);
  }
  return {fold(a), kPaired ? fold(b) : 0, kPaired ? fold(c) : 0};
}

void sums(const CpuJob& job, int64_t first_chunk, int64_t end_chunk) {
  for_each_chunk(job, first_chunk, end_chunk, [&](int64_t r, int64_t chunk, int64_t begin, int64_t count) {
    const Row& row = job.rows[r];
    Sums& partial = job.launch->partials[chunk] = {};
    if (!count) return;
    with_storage(row.dtype, [&](auto storage) {
      using Storage = decltype(storage);
      const auto* g = static_cast<const typename Storage::Raw*>(row.data[kGrad]);
      const auto* probe_g = static_cast<const typename Storage::Raw*>(row.data[kProbeGrad]);
      if (g && probe_g) {
        partial = sum_chunk<Storage, true>(g + begin, probe_g + begin, count);
      } else {
        const auto* lone = (g ? g : probe_g) + begin;
        partial = lone_sums(*job.launch, row, sum_chunk<Storage, false>(lone, lone, count).a);
      }
    });
  });
}

// Absent operands are read from `zeros` and written to `sink`, so that one loop serves them all.
struct Scratch {
  alignas(kLine) double zeros[kTile] = {};
  alignas(kLine) double sink[kTile];
  alignas(kLine) double weights[kTile];
};

template <class T>
struct Cursor {
  const T* in;
  T* out;
  int64_t stride;
  Cursor(void* data, int64_t begin, Scratch& scratch)
      : in(data ? static_cast<T*>(data) + begin : reinterpret_cast<T*>(scratch.zeros)),
        out(data ? static_cast<T*>(data) + begin : reinterpret_cast<T*>(scratch.sink)),
        stride(data ? kTile : 0) {}
  void next() { in += stride, out += stride; }
};

template <class Rule, class Storage, bool kIsProbe, class Raw>
ACSS_INLINE void apply_tile(const Raw* from, Raw* to, const Raw* g, const Cursor<int16_t> low,
                            const Cursor<Raw> s0, const Cursor<Raw> s1, const Cursor<Raw> s2,
                            const Coefficients<typename Storage::Real>& k, int64_t count) {
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) {
    Element<Storage> element{from[i], {s0.in[i], s1.in[i], s2.in[i]}, low.in[i]};
    advance<Rule, Storage, kIsProbe>(element, g[i], k);
    to[i] = element.weight;
    if constexpr (!kIsProbe) {
      if constexpr (Storage::kHasLowBits) low.out[i] = element.low_bits;
      if constexpr (Rule::kStates > 0) s0.out[i] = element.state[0];
      if constexpr (Rule::kStates > 1) s1.out[i] = element.state[1];
      if constexpr (Rule::kStates > 2) s2.out[i] = element.state[2];
    }
  }
}

template <class Rule, class Storage, bool kIsProbe>
void apply_chunk(const CpuJob& job, const Row& row, int64_t begin, int64_t count,
                 const Coefficients<typename Storage::Real> k, Scratch& scratch) {
  using Raw = typename Storage::Raw;
  const bool from_saved = job.launch->from_saved, saves = kIsProbe && !from_saved;
  Raw* w = static_cast<Raw*>(row.data[kParam]) + begin;
  Raw* saved = from_saved || saves ? static_cast<Raw*>(row.data[kSaved]) + begin : w;
  const Raw* g = static_cast<const Raw*>(row.data[kGrad]) + begin;
  Cursor<int16_t> low(row.data[kLowBits], begin, scratch);
  Cursor<Raw> s0(row.data[kState0], begin, scratch), s1(row.data[kState1], begin, scratch),
      s2(row.data[kState2], begin, scratch);
  const bool streams_weights = from_saved && can_stream(job, w), streams_copy = can_stream(job, saved);
  Raw* staging = reinterpret_cast<Raw*>(scratch.weights);

  const auto tile = [&](int64_t at, int64_t size) __attribute__((always_inline)) {
    if (saves) copy(saved + at, w + at, size * sizeof(Raw), streams_copy);
    apply_tile<Rule, Storage, kIsProbe>((from_saved ? saved : w) + at, streams_weights ? staging : w + at,
                                        g + at, low, s0, s1, s2, k, size);
    if (streams_weights) stream(w + at, staging, size * sizeof(Raw));
  };
  int64_t at = 0;
  for (; at + kTile <= count; at += kTile, low.next(), s0.next(), s1.next(), s2.next()) tile(at, kTile);
  if (at < count) tile(at, count - at);
}

// Neighbouring rows mostly share their coefficients, which cost more than a tiny tensor does.
template <class Real>
struct Prepared {
  int64_t group = -1;
  Counters before{}, after{};
  Coefficients<Real> k{};

  template <class Rule>
  void refresh(const CpuJob& job, const Row& row) {
    const Counters now = read_counters(row);
    if (row.group != group || now.step != before.step || now.carry != before.carry) {
      group = row.group;
      before = after = now;
      prepare<Rule>(k, *job.launch, job.groups[group], after);
    }
    set_gain(k, job.groups[group].sign * gradient_gain(*job.launch, row));
  }
};

template <class Rule>
void apply_rule(const CpuJob& job, int64_t first_chunk, int64_t end_chunk) {
  Scratch scratch;
  struct Both : Prepared<float>, Prepared<double> {} both;
  for_each_chunk(job, first_chunk, end_chunk, [&](int64_t r, int64_t, int64_t begin, int64_t count) {
    const Row& row = job.rows[r];
    if (!row.data[kGrad]) return;
    with_storage(row.dtype, [&](auto storage) {
      using Storage = decltype(storage);
      Prepared<typename Storage::Real>& prepared = both;
      prepared.template refresh<Rule>(job, row);
      if (begin == 0) job.counters[r] = prepared.after;
      if (job.launch->mode == kProbe) apply_chunk<Rule, Storage, true>(job, row, begin, count, prepared.k, scratch);
      else apply_chunk<Rule, Storage, false>(job, row, begin, count, prepared.k, scratch);
    });
  });
}

// A skipped step, or a restore: the weights go back to the copy, or a skipped probe takes its copy.
void hold(const CpuJob& job, int64_t first_chunk, int64_t end_chunk) {
  const bool from_saved = job.launch->from_saved;
  if (!from_saved && job.launch->mode != kProbe) return;
  for_each_chunk(job, first_chunk, end_chunk, [&](int64_t r, int64_t, int64_t begin, int64_t count) {
    const Row& row = job.rows[r];
    if (!row.data[kGrad] || !count) return;
    with_storage(row.dtype, [&](auto storage) {
      using Raw = typename decltype(storage)::Raw;
      Raw* to = static_cast<Raw*>(row.data[from_saved ? kParam : kSaved]) + begin;
      const Raw* from = static_cast<Raw*>(row.data[from_saved ? kSaved : kParam]) + begin;
      copy(to, from, count * sizeof(Raw), can_stream(job, to));
    });
  });
}

void apply(const CpuJob& job, int64_t first_chunk, int64_t end_chunk) {
  if (skips(*job.launch)) hold(job, first_chunk, end_chunk);
  else AllRules::with(job.launch->rule, [&](auto rule) { apply_rule<decltype(rule)>(job, first_chunk, end_chunk); });
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace

#define ACSS_LOOPS_(isa) const CpuLoops loops_##isa = {#isa, sums, apply}
#define ACSS_LOOPS(isa) ACSS_LOOPS_(isa)
ACSS_LOOPS(ACSS_ISA);

}  // namespace acss
