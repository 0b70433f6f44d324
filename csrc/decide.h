// Between the sums and the update: the ratio, clipping and skipping, for the CPU and CUDA.
// It runs on the device, so that no step waits for the host. The plain-torch backend calls it too.
#pragma once

#include "codecs.h"
#include "rules.h"

namespace acss {

// As a learning rate. On a linear loss no probe is long enough to change the gradient.
constexpr double kLongestProbe = 64;

// What the sums say about one tensor, or about all of them.
struct Reading {
  double norm = 0, change = 0;  // ‖g‖, and ‖g − g′‖ for a probe of lr·g
  double ratio = 1, gain = 1;
};

struct Decision {
  bool skips;
  double highest_lr;
  double stretch;  // how many times longer than lr·g the probe is
  double grad_scale, lr_scale;
  Reading total;
};

ACSS_INLINE double at_most(double x, double limit) { return x < limit ? x : limit; }
ACSS_INLINE double at_least(double x, double limit) { return x > limit ? x : limit; }

ACSS_INLINE double read_real(const void* at, int64_t format) {
  return format == kFloat64 ? *static_cast<const double*>(at) : *static_cast<const float*>(at);
}

ACSS_INLINE double learning_rate(const Group& group) {
  return group.lr_tensor ? group.lr * read_real(group.lr_tensor, group.lr_format) : group.lr;
}

// `index` is a row's, or -1 for the total.
ACSS_INLINE Reading read_sums(const Launch& launch, const Decision& decision, int64_t index) {
  Reading reading;
  if (!launch.sums) return reading;
  const int64_t row = index < 0 ? launch.total_row : index;
  const int64_t own = launch.per_tensor ? row : 0;
  const double a = launch.sums[row].a;
  reading.norm = root(a);
  if (launch.measured) {
    // The gradient may have been unscaled or clipped since the probe. The ratio stays as measured.
    const Sums measured = launch.measured[own];
    const double rescaled = measured.a == 0 ? 1 : root(a / measured.a);
    reading.change = root(measured.b) * rescaled / decision.stretch;
  } else if (launch.curvature) {
    const double held = launch.curvature[own];
    if (is_finite(held)) reading.change = reading.norm * held * decision.highest_lr;
  }
  const double cap = launch.r_max != 0 ? launch.r_max : HUGE_VAL;
  reading.ratio = reading.change > 0 ? at_most(reading.norm / reading.change, cap) : cap;
  if (launch.r_max != 0)
    reading.gain = a == 0 ? 0 : launch.normalize ? reading.ratio / reading.norm : reading.ratio;
  return reading;
}

ACSS_INLINE Decision decide(const Launch& launch, const Group* groups) {
  Decision decision{false, 0, 1, 1, 1, {}};
  if (launch.curvature || launch.probe_length)
    for (int64_t i = 0; i < launch.group_count; ++i)
      decision.highest_lr = at_least(fabs(learning_rate(groups[i])), decision.highest_lr);
  if (launch.probe_length && decision.highest_lr > 0)
    decision.stretch = at_least(*launch.probe_length / decision.highest_lr, 1);
  if (launch.grad_scale) decision.grad_scale = *launch.grad_scale;
  if (launch.lr_scale) decision.lr_scale = *launch.lr_scale;
  if (launch.action == kProbe) decision.lr_scale *= decision.stretch;

  const Reading total = decision.total = read_sums(launch, decision, -1);
  const double given_b = launch.sums ? launch.sums[launch.total_row].b : 0;
  decision.skips = !is_finite(total.norm + total.change + total.gain + given_b +
                              decision.grad_scale + decision.lr_scale);
  // The 1e-6 is clip_grad_norm_'s.
  if (launch.max_norm != 0)
    decision.grad_scale *= at_most(launch.max_norm / (total.norm + 1e-6), 1);
  return decision;
}

// Keeps 1/(lr·r) for the steps that do not probe. Where g was zero, the earlier value stays.
ACSS_INLINE void hold_curvature(const Launch& launch, const Decision& decision,
                                const Reading& reading, int64_t at) {
  if (!launch.curvature || !launch.measured || decision.skips) return;
  const double curvature = reading.change / reading.norm / decision.highest_lr;
  if (is_finite(curvature)) launch.curvature[at] = curvature;
}

// The part of a RowStep that neighbouring rows mostly share. It advances the counters.
template <class Rule>
ACSS_INLINE void prepare_rule(const Decision& decision, const Group& group, Counters& counters,
                              RowStep& step) {
  counters.step += 1;
  const auto coefficients = Rule::prepare(options_of<Rule>(group), counters);
  memcpy(step.coefficients, &coefficients, sizeof coefficients);
  step.lr = learning_rate(group) * decision.lr_scale;
  step.weight_decay = group.weight_decay;
  step.shrink = 1 - step.lr * group.decoupled_decay;
  // Multiples of the golden ratio are evenly spread, and the same on every backend and shard.
  const double count = counters.step >= 0 && counters.step < 0x1p31 ? counters.step : 0;
  step.dither = (uint32_t(count) * 40503u) & 0xffff;
}

// The rest of it: how the gradient is scaled, and whether the row moves at all.
ACSS_INLINE void scale_row(const Launch& launch, const Decision& decision, const Group& group,
                           const Row& row, RowStep& step) {
  double gain = decision.total.gain;
  if (launch.per_tensor) {
    const Reading own = read_sums(launch, decision, row.index);
    hold_curvature(launch, decision, own, row.index);
    gain = own.gain;
  }
  gain *= group.sign * decision.grad_scale;
  step.moves = row.data[kGrad] && launch.action != kRestore && !decision.skips && is_finite(gain);
  step.prescale = fabs(gain) > 0x1p100 ? 0x1p64 : fabs(gain) < 0x1p-100 ? 0x1p-64 : 1;
  step.gain = gain / step.prescale;
}

// The counters to keep after a step. A float32 count stops at 2^24, as torch.optim's does, and
// the dither would stop with it. So a row with dithered state goes back by the dither's period.
ACSS_INLINE Counters wrapped(const Row& row, Counters counters) {
  if (counters.step > 0x1p24 && formats_of(row.storage).is_dithered()) counters.step -= 0x1p16;
  return counters;
}

ACSS_INLINE Format mu_product_format(const Formats& formats) {
  return formats.weight == kFloat64 ? kFloat64 : kFloat32;
}

ACSS_INLINE Counters read_counters(const Row& row) {
  Counters counters{1, 1};  // a row without a count is past its first step
  if (row.data[kStep]) counters.step = read_real(row.data[kStep], kFloat32);
  if (const void* product = row.data[kMuProduct])
    counters.mu_product = read_real(product, mu_product_format(formats_of(row.storage)));
  return counters;
}

ACSS_INLINE void write_counters(const Row& row, const Counters& counters) {
  if (row.data[kStep]) *static_cast<float*>(row.data[kStep]) = float(counters.step);
  if (!row.data[kMuProduct]) return;
  if (mu_product_format(formats_of(row.storage)) == kFloat64)
    *static_cast<double*>(row.data[kMuProduct]) = counters.mu_product;
  else
    *static_cast<float*>(row.data[kMuProduct]) = float(counters.mu_product);
}

// Moves the next probe's length half way, in logarithms, to where the change would be just
// visible. An overflow at the probe's point shortens it, and a useless g leaves it alone.
ACSS_INLINE void steer_probe_length(const Launch& launch, const Decision& decision) {
  if (!launch.probe_length || !launch.measured || decision.highest_lr == 0) return;
  const Sums measured = launch.measured[launch.per_tensor ? launch.total_row : 0];
  if (!(measured.a > 0 && is_finite(measured.a))) return;
  const double shortfall = launch.visible_change * root(measured.a / measured.b);
  const double factor = root(at_most(at_least(shortfall, 1.0 / 16), 16));
  *launch.probe_length = at_most(decision.stretch * decision.highest_lr * factor, kLongestProbe);
}

// Writes what an update leaves for later steps and for `opt.stats`.
ACSS_INLINE void record(const Launch& launch, const Group* groups, const Decision& decision) {
  if (launch.action != kUpdate) return;
  const Reading& total = decision.total;
  hold_curvature(launch, decision, total, launch.per_tensor ? launch.total_row : 0);
  steer_probe_length(launch, decision);
  if (!launch.status) return;
  Status& status = *launch.status;
  status.skipped += decision.skips;
  status.skip_streak = decision.skips ? status.skip_streak + 1 : 0;
  status.lr = learning_rate(groups[0]) * decision.lr_scale;
  if (!launch.sums) return;
  status.grad_norm = total.norm;
  status.fed_norm = total.norm * total.gain * decision.grad_scale;
  if (!launch.measured && !launch.curvature) return;
  status.grad_change = total.change;
  if (decision.skips) return;
  status.ratio = total.ratio;
  status.capped += launch.r_max != 0 && total.ratio == launch.r_max;
}

}  // namespace acss
