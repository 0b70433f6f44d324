// First, so that the templates in the other headers see its overloads.
#include "vectors.h"

#include "cpu_loops.h"

#define ACSS_LAMBDA __attribute__((always_inline))

namespace acss {
namespace {

constexpr int kLine = 64;
constexpr int kLanes = 16;     // partial sums per chunk; the same on every instruction set
constexpr int64_t kRun = 512;  // 16-bit values that are summed in float32 before widening

ACSS_INLINE int64_t smaller(int64_t x, int64_t y) { return x < y ? x : y; }

bool can_stream(const CpuJob& job, const void* to) {
  return job.streaming && reinterpret_cast<uintptr_t>(to) % kLine == 0;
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

template <class Raw, int kWidth, class Visitor>
ACSS_INLINE void for_each_vector(int64_t count, Visitor&& visit) {
  int64_t at = 0;
  for (; at + kWidth <= count; at += kWidth) visit(at, kWidth * sizeof(Raw));
  if (at < count) visit(at, (count - at) * sizeof(Raw));
}

// The three sums in kLanes lanes each.
template <class Reals>
struct LaneSums {
  static constexpr int kWidth = sizeof(Reals) / sizeof(Reals{}[0]), kVectors = kLanes / kWidth;
  Reals sum[3][kVectors] = {};

  template <class Raw, bool kPaired, class Widen>
  ACSS_INLINE void add(const Raw* g, const Raw* probe_g, int64_t count, Widen widen) {
    using Raws = Vector<Raw, kWidth>;
    for_each_vector<Raw, kLanes>(count, [&](int64_t at, int64_t bytes) ACSS_LAMBDA {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const int64_t left = smaller(bytes - v * sizeof(Raws), sizeof(Raws)), first = at + v * kWidth;
        if (left <= 0) break;
        const Reals there = kPaired ? widen(load<Raws>(probe_g + first, left)) : Reals{};
        accumulate(widen(load<Raws>(g + first, left)), there, sum[0][v], sum[1][v], sum[2][v]);
      }
    });
  }

  ACSS_INLINE double fold(int which) const {
    double lanes[kLanes];
    for (int i = 0; i < kLanes; ++i) lanes[i] = sum[which][i / kWidth][i % kWidth];
#pragma GCC unroll 4
    for (int width = kLanes / 2; width; width /= 2)
      for (int i = 0; i < width; ++i) lanes[i] += lanes[i + width];
    return lanes[0];
  }

  template <bool kPaired>
  ACSS_INLINE Sums total() const { return {fold(0), kPaired ? fold(1) : 0, kPaired ? fold(2) : 0}; }
};

// In float64: float32 squares overflow from 1e19 and vanish below 1e-23.
template <class Storage, bool kPaired, class Raw>
Sums sum_chunk(const Raw* g, const Raw* probe_g, int64_t count) {
  LaneSums<Doubles> wide;
  if constexpr (!Storage::kHasLowBits) {
    wide.add<Raw, kPaired>(g, probe_g, count, [](auto raws) ACSS_LAMBDA { return to_doubles(raws); });
    return wide.total<kPaired>();
  } else {
    // Widening each 16-bit value costs more than reading it, so that waits for extreme sizes.
    for (int64_t at = 0; at < count; at += kRun) {
      LaneSums<Floats> run;
      run.add<Raw, kPaired>(g + at, probe_g + at, smaller(kRun, count - at),
                            [](Shorts raws) ACSS_LAMBDA { return Storage::widen(raws); });
      for (int which = 0; which < (kPaired ? 3 : 1); ++which)
        for (int v = 0; v < wide.kVectors; ++v)
          wide.sum[which][v] += to_doubles(load<HalfFloats>(reinterpret_cast<HalfFloats*>(run.sum[which]) + v));
    }
    const Sums quick = wide.total<kPaired>();
    if (quick.a > 0x1p-60 && is_finite(quick.a + quick.b + quick.c)) return quick;
    Sums exact{};
    for (int64_t at = 0; at < count; at += kRun) {
      const int64_t size = smaller(kRun, count - at);
      float values[2][kRun];
      for (int side = 0; side <= kPaired; ++side)
        for_each_vector<Raw, kVectorBytes / 4>(size, [&](int64_t i, int64_t bytes) ACSS_LAMBDA {
          store(values[side] + i, Storage::widen(load<Shorts>((side ? probe_g : g) + at + i, bytes)), kVectorBytes);
        });
      exact += sum_chunk<FullWidth<float>, kPaired>(values[0], values[1], size);
    }
    return exact;
  }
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

template <class Rule, class Storage, bool kIsProbe>
void apply_chunk(const CpuJob& job, const Row& row, int64_t begin, int64_t count,
                 const Coefficients<typename Storage::Real>& coefficients) {
  using Raw = typename Storage::Raw;
  constexpr int kWidth = kVectorBytes / sizeof(typename Storage::Real);
  using Raws = Vector<Raw, kWidth>;
  const auto operand = [&](int column) { return row.data[column] ? static_cast<Raw*>(row.data[column]) + begin : nullptr; };
  const auto k = coefficients;  // a copy that no store can alias, so that it stays in registers
  const bool from_saved = job.launch->from_saved, saves = kIsProbe && !from_saved;
  Raw *w = operand(kParam), *saved = operand(kSaved), *low = Storage::kHasLowBits ? operand(kLowBits) : nullptr;
  Raw* const state[kSlots] = {operand(kState0), operand(kState1), operand(kState2)};
  const Raw *g = operand(kGrad), *source = from_saved ? saved : w;
  const bool streams_weights = from_saved && can_stream(job, w), streams_copy = can_stream(job, saved);

  for_each_vector<Raw, kWidth>(count, [&](int64_t at, int64_t bytes) ACSS_LAMBDA {
    const auto read = [&](const Raw* from) ACSS_LAMBDA { return load<Raws>(from + at, bytes); };
    Element<Raws> element{read(source), low ? read(low) : Raws{}, {}};
    for (int s = 0; s < Rule::kStates; ++s)
      if (state[s]) element.state[s] = read(state[s]);
    const Raws gradient = read(g), before = element.weight;
    advance<Rule, Storage, kIsProbe>(element, gradient, k);
    store(w + at, element.weight, bytes, streams_weights);
    if constexpr (kIsProbe) {
      if (saves) store(saved + at, before, bytes, streams_copy);
    } else {
      if (low) store(low + at, element.low_bits, bytes);
      for (int s = 0; s < Rule::kStates; ++s)
        if (state[s]) store(state[s] + at, element.state[s], bytes);
    }
  });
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
  struct Both : Prepared<float>, Prepared<double> {} both;
  for_each_chunk(job, first_chunk, end_chunk, [&](int64_t r, int64_t, int64_t begin, int64_t count) {
    const Row& row = job.rows[r];
    if (!row.data[kGrad]) return;
    with_storage(row.dtype, [&](auto storage) {
      using Storage = decltype(storage);
      Prepared<typename Storage::Real>& prepared = both;
      prepared.template refresh<Rule>(job, row);
      if (begin == 0) job.counters[r] = prepared.after;
      if (job.launch->mode == kProbe) apply_chunk<Rule, Storage, true>(job, row, begin, count, prepared.k);
      else apply_chunk<Rule, Storage, false>(job, row, begin, count, prepared.k);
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
      const bool streams = can_stream(job, to);
      for_each_vector<Raw, kVectorBytes / sizeof(Raw)>(count, [&](int64_t at, int64_t bytes) ACSS_LAMBDA {
        store(to + at, load<Words>(from + at, bytes), bytes, streams);
      });
    });
  });
}

void apply(const CpuJob& job, int64_t first_chunk, int64_t end_chunk) {
  if (skips(*job.launch)) hold(job, first_chunk, end_chunk);
  else AllRules::with(job.launch->rule, [&](auto rule) { apply_rule<decltype(rule)>(job, first_chunk, end_chunk); });
  finish_streaming();
}

}  // namespace

#define ACSS_LOOPS_(isa) const CpuLoops loops_##isa = {#isa, sums, apply}
#define ACSS_LOOPS(isa) ACSS_LOOPS_(isa)
ACSS_LOOPS(ACSS_ISA);

}  // namespace acss
