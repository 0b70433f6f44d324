// First, so that the templates in the other headers see its overloads.
#include "cpu/vectors.h"
//
#include "cpu/update_blocks.h"

namespace acss {
namespace {

constexpr int kLanes = 16;     // partial sums per chunk; the same on every instruction set
constexpr int64_t kRun = 512;  // 16-bit values that are summed in float32 before widening

// The three sums in kLanes lanes each.
template <class Reals>
struct LaneSums {
  static constexpr int kWidth = sizeof(Reals) / sizeof(Reals{}[0]), kVectors = kLanes / kWidth;
  Reals sum[3][kVectors] = {};

  template <bool kPaired, class Raw, class Widen>
  ACSS_INLINE void add(const Raw* g, const Raw* probe_g, int64_t size, Widen widen) {
    for_each_vector<kLanes>(0, size, [&](int64_t at, int64_t count) ACSS_LAMBDA {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const int64_t left = smaller(count - v * kWidth, kWidth), first = at + v * kWidth;
        if (left <= 0) break;
        const Reals here = widen(read<Raw, kWidth>(g, first, left));
        const Reals there = kPaired ? widen(read<Raw, kWidth>(probe_g, first, left)) : Reals{};
        accumulate(here, there, sum[0][v], sum[1][v], sum[2][v]);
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
  ACSS_INLINE Sums total() const {
    return {fold(0), kPaired ? fold(1) : 0, kPaired ? fold(2) : 0};
  }
};

// In float64, because float32 squares overflow from 1e19 and vanish below 1e-23.
template <bool kPaired, class Real>
Sums sum_wide(const Real* g, const Real* probe_g, int64_t size) {
  LaneSums<Doubles> sums;
  sums.add<kPaired>(g, probe_g, size, [](auto raws) ACSS_LAMBDA { return to_doubles(raws); });
  return sums.total<kPaired>();
}

// Widening each 16-bit value to float64 costs more than reading it, so short runs are summed in
// float32 first. Only values of extreme size are summed again the slow way.
template <class Codec, bool kPaired>
Sums sum_narrow(const uint16_t* g, const uint16_t* probe_g, int64_t size) {
  constexpr int kWidth = kVectorBytes / sizeof(float);
  LaneSums<Doubles> wide;
  for (int64_t at = 0; at < size; at += kRun) {
    LaneSums<Floats> run;
    run.add<kPaired>(g + at, probe_g + at, smaller(kRun, size - at),
                     [](Shorts raws) ACSS_LAMBDA { return Codec::widen(raws); });
    for (int which = 0; which < (kPaired ? 3 : 1); ++which)
      for (int v = 0; v < wide.kVectors; ++v)
        wide.sum[which][v] +=
            to_doubles(read<float, kWidth / 2>(run.sum[which], v * kWidth / 2, kWidth / 2));
  }
  const Sums quick = wide.total<kPaired>();
  if (quick.a > 0x1p-60 && is_finite(quick.a + quick.b + quick.c)) return quick;
  Sums exact{};
  for (int64_t at = 0; at < size; at += kRun) {
    const int64_t length = smaller(kRun, size - at);
    float values[2][kRun];
    for (int side = 0; side <= kPaired; ++side)
      for_each_vector<kWidth>(0, length, [&](int64_t i, int64_t count) ACSS_LAMBDA {
        const Shorts raws = read<uint16_t, kWidth>(side ? probe_g : g, at + i, count);
        write(values[side], i, kWidth, Codec::widen(raws));
      });
    exact += sum_wide<kPaired>(values[0], values[1], length);
  }
  return exact;
}

template <class Codec, bool kPaired, class Raw>
Sums sum_chunk(const Raw* g, const Raw* probe_g, int64_t size) {
  if constexpr (sizeof(Raw) == 2)
    return sum_narrow<Codec, kPaired>(g, probe_g, size);
  else
    return sum_wide<kPaired>(g, probe_g, size);
}

template <class Codec>
Sums sum_chunk(const Launch& launch, const Row& row, int64_t begin, int64_t size) {
  const auto* g = static_cast<const typename Codec::Raw*>(row.data[kGrad]);
  const auto* probe_g = static_cast<const typename Codec::Raw*>(row.data[kProbeGrad]);
  if (g && probe_g) return sum_chunk<Codec, true>(g + begin, probe_g + begin, size);
  const auto* lone = (g ? g : probe_g) + begin;
  const double squares = sum_chunk<Codec, false>(lone, lone, size).a;
  if (!g) return {0, squares, 0};
  return launch.paired ? Sums{squares, squares, squares} : Sums{squares, 0, 0};
}

void reduce(const Launch& launch, int64_t first_chunk, int64_t end_chunk) {
  for_each_span(launch, first_chunk, end_chunk, [&](int64_t r, int64_t begin, int64_t end) {
    const Row& row = launch.rows[r];
    Sums* partial = launch.partials + row.first_chunk + begin / kCpuChunk;
    *partial = {};
    GradCodecs::with(formats_of(row.storage).grad, [&](auto codec) {
      for (int64_t at = begin; at < end; at += kCpuChunk)
        *partial++ = sum_chunk<decltype(codec)>(launch, row, at, smaller(kCpuChunk, end - at));
    });
  });
}

void copy_span(const void* from, void* to, int64_t begin_byte, int64_t end_byte, bool streams) {
  if (!to) return;
  streams = streams && starts_a_line(to);
  for_each_vector<kVectorBytes>(begin_byte, end_byte, [&](int64_t at, int64_t count) ACSS_LAMBDA {
    write(to, at, count, read<char, kVectorBytes>(from, at, count), streams);
  });
}

void update(const Launch& launch, int64_t first_chunk, int64_t end_chunk, bool streams) {
  for_each_span(launch, first_chunk, end_chunk, [&](int64_t r, int64_t begin, int64_t end) {
    if (!launch.rows[r].data[kGrad]) return;
    const Streams row(launch, launch.rows[r]);
    const RowStep& step = launch.row_steps[r];
    AllStorages::with(launch.rows[r].storage, [&](auto storage) {
      using Storage = decltype(storage);
      constexpr int64_t kBytes = sizeof(typename Storage::Weight::Raw);
      if (!step.moves)
        return copy_span(row.source, row.unmoved_destination(), begin * kBytes, end * kBytes,
                         streams);
      AllRules::with(launch.rule, [&](auto rule) {
        const Updater<decltype(rule), Storage> updater(row, step, launch.action == kProbe, streams);
        // A probe along the gradient, and SGD without momentum, have no state to cut into blocks.
        if constexpr (Storage::kIsCoded)
          if (row.scales) return update_blocks(updater, Lines(launch.rows[r].line), begin, end);
        update_span(updater, begin, end);
      });
    });
  });
  finish_streaming();
}

}  // namespace

#define ACSS_LOOPS_(isa) const CpuLoops loops_##isa = {#isa, reduce, update}
#define ACSS_LOOPS(isa) ACSS_LOOPS_(isa)
ACSS_LOOPS(ACSS_ISA);

}  // namespace acss
