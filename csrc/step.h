// What surrounds an update rule, for the CPU and CUDA: scaling, decay, skipping and statistics.
#pragma once

#include "rules.h"
#include "storage.h"

namespace acss {

template <class Real>
struct Coefficients {
  Real prescale, gain;  // two factors, because 1/‖g‖ alone can leave float32's range
  Real decay, shrink, lr;
  Real rule[kCoefficients];
  uint32_t dither;
};

// A row's step count and running product (NAdam's), after this step.
struct Counters {
  double step, carry;
};

ACSS_INLINE double read_real(const void* at, int64_t dtype) {
  return dtype == kFloat64 ? *static_cast<const double*>(at) : *static_cast<const float*>(at);
}

ACSS_INLINE Counters read_counters(const Row& row) {
  // A row without a count is past its first step.
  return {row.data[kStep] ? read_real(row.data[kStep], kFloat32) + 1 : 2,
          row.data[kCarry] ? read_real(row.data[kCarry], row.dtype) : 1};
}

ACSS_INLINE void write_counters(const Row& row, Counters counters) {
  if (row.data[kStep]) *static_cast<float*>(row.data[kStep]) = float(counters.step);
  if (!row.data[kCarry]) return;
  if (row.dtype == kFloat64) *static_cast<double*>(row.data[kCarry]) = counters.carry;
  else *static_cast<float*>(row.data[kCarry]) = float(counters.carry);
}

ACSS_INLINE double learning_rate(const Launch& launch, const Group& group) {
  double lr = group.lr;
  if (group.lr_factor) lr *= read_real(group.lr_factor, group.lr_factor_dtype);
  return launch.lr_scale ? lr * *launch.lr_scale : lr;
}

ACSS_INLINE bool skips(const Launch& launch) {
  double all = 0;
  if (launch.sums) all += launch.sums[launch.total_row].a + launch.sums[launch.total_row].b;
  if (launch.grad_scale) all += *launch.grad_scale;
  if (launch.lr_scale) all += *launch.lr_scale;
  return launch.mode == kRestore || !is_finite(all);
}

ACSS_INLINE double gradient_gain(const Launch& launch, const Row& row) {
  double gain = launch.grad_scale ? *launch.grad_scale : 1;
  if (launch.max_norm != 0) {
    // The 1e-6 is clip_grad_norm_'s.
    const double allowed = launch.max_norm / (root(launch.sums[launch.total_row].a) + 1e-6);
    gain *= allowed < 1 ? allowed : 1;
  }
  if (launch.r_max == 0) return gain;
  const Sums& sums = launch.sums[launch.per_tensor ? row.index : launch.total_row];
  gain *= capped_ratio(sums.a, sums.b, launch.r_max);
  if (sums.a == 0) return 0;
  return launch.normalize ? gain / root(sums.a) : gain;
}

template <class Real>
ACSS_INLINE void set_gain(Coefficients<Real>& k, double gain) {
  const double size = gain < 0 ? -gain : gain;
  const double prescale = size > 0x1p100 ? 0x1p64 : size < 0x1p-100 ? 0x1p-64 : 1;
  k.prescale = Real(prescale);
  k.gain = Real(gain / prescale);
}

// Everything but the gain, which alone can differ between rows with equal counters.
template <class Rule, class Real>
ACSS_INLINE void prepare(Coefficients<Real>& k, const Launch& launch, const Group& group,
                         Counters& counters) {
  const double lr = learning_rate(launch, group);
  double rule[kCoefficients] = {};
  Rule::prepare(group.option, counters.step, counters.carry, rule);
  for (int i = 0; i < kCoefficients; ++i) k.rule[i] = Real(rule[i]);
  k.decay = Real(group.decay);
  k.shrink = Real(1 - lr * group.decoupled);
  k.lr = Real(lr);
  // Multiples of the golden ratio: evenly spread, and the same on every backend and shard.
  const double bounded = counters.step >= 0 && counters.step < 0x1p31 ? counters.step : 0;
  k.dither = (uint32_t(bounded) * 40503u) & 0xffff;
}

// One stored value of each operand, or on the CPU a vector of them.
template <class Raws>
struct Element {
  Raws weight, low_bits, state[kSlots];
};

template <class Rule, class Storage, bool kIsProbe, class Raws>
ACSS_INLINE void advance(Element<Raws>& element, Raws raw_grad, const Coefficients<typename Storage::Real>& k) {
  using Reals = decltype(Storage::widen(raw_grad));
  const Reals w = Storage::join(element.weight, element.low_bits);
  const Reals scaled = Storage::widen(raw_grad) * k.prescale * k.gain;
  const Reals g = k.decay != 0 ? scaled + k.decay * w : scaled;
  Reals s[kSlots];
  for (int i = 0; i < Rule::kStates; ++i) s[i] = Storage::widen_state(element.state[i]);
  const Reals moved = k.shrink * w - k.lr * Rule::direction(g, s, k.rule);
  if constexpr (kIsProbe) {
    // The step will be skipped; meanwhile the model must not be run on non-finite weights.
    element.weight = Storage::narrow(is_finite(moved) ? moved : Storage::widen(element.weight));
  } else {
    element.weight = Storage::narrow(moved);
    element.low_bits = Storage::low_bits(moved, element.weight);
    for (int i = 0; i < Rule::kStates; ++i) element.state[i] = Storage::narrow_state(s[i], k.dither);
  }
}

// Subtracts before squaring: the expanded form of b cancels.
template <class Reals>
ACSS_INLINE void accumulate(Reals g, Reals probe_g, Reals& a, Reals& b, Reals& c) {
  const Reals change = g - probe_g;
  a += g * g;
  b += change * change;
  c += g * change;
}

// The sums of a row that has at most one of its two gradients, whose squares add up to `squares`.
ACSS_INLINE Sums lone_sums(const Launch& launch, const Row& row, double squares) {
  if (!row.data[kGrad]) return {0, squares, 0};
  return launch.paired ? Sums{squares, squares, squares} : Sums{squares, 0, 0};
}

ACSS_INLINE void operator+=(Sums& total, const Sums& part) {
  total.a += part.a;
  total.b += part.b;
  total.c += part.c;
}

ACSS_INLINE void record_stats(const Launch& launch, const Group& first_group) {
  double* stats = launch.stats;
  if (!stats) return;
  const bool skipped = skips(launch);
  stats[kSkipped] += skipped;
  stats[kSkipStreak] = skipped ? stats[kSkipStreak] + 1 : 0;
  stats[kLr] = learning_rate(launch, first_group);
  if (!launch.sums) return;
  const Sums total = launch.sums[launch.total_row];
  stats[kGradNorm] = root(total.a);
  if (!launch.paired) return;
  stats[kGradChange] = root(total.b);
  if (skipped) return;
  stats[kRatio] = capped_ratio(total.a, total.b, launch.r_max ? launch.r_max : HUGE_VAL);
  stats[kCapped] += launch.r_max != 0 && stats[kRatio] == launch.r_max;
}

}  // namespace acss
