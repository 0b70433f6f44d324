// Each update rule, once, for the CPU and CUDA.
//
// `prepare` runs once per tensor in float64, and turns the group's options and the tensor's
// counters into coefficients. `direction` runs per element: it advances the state, and returns
// what the weight moves against, per unit of lr. Its `V` is a vector on the CPU, so it chooses
// with `?:` rather than `if`. State that the options leave unused reads as zero and is not stored.
// `kSquares` has a bit for each field of the state that is never negative, the first lowest.
#pragma once

#include <initializer_list>

#include "blocks.h"

namespace acss {

struct Counters {
  double step;  // 1 on the first step
  double mu_product;
};

ACSS_INLINE double power(double base, double exponent) { return exp(exponent * log(base)); }

// The columns of a rule's state, given whether each of its fields is in use.
inline uint32_t state_columns(std::initializer_list<bool> in_use) {
  uint32_t columns = 0, column = kState0;
  for (const bool is_used : in_use) columns |= uint32_t(is_used) << column++;
  return columns;
}

constexpr uint32_t kCountsSteps = 1 << kStep;

struct Sgd {
  static constexpr const char* kName = "sgd";
  static constexpr uint32_t kSquares = 0;
  struct Options {
    ACSS_FIELDS(double, momentum, dampening, nesterov);
  };
  template <class V>
  struct State {
    ACSS_FIELDS(V, velocity);
  };
  template <class T>
  struct Coefficients {
    ACSS_FIELDS(T, momentum, gradient_share, nesterov);
  };

  static uint32_t columns(const Options& o) {
    return o.momentum != 0 ? state_columns({true}) | kCountsSteps : 0;
  }
  static ACSS_INLINE Coefficients<double> prepare(const Options& o, Counters& counters) {
    return {o.momentum, counters.step == 1 ? 1 : 1 - o.dampening, o.nesterov};
  }
  template <class V, class T>
  static ACSS_INLINE V direction(V g, State<V>& s, const Coefficients<T>& k) {
    s.velocity = k.momentum * s.velocity + k.gradient_share * g;
    const V ahead = k.nesterov != 0 ? g + k.momentum * s.velocity : s.velocity;
    return k.momentum != 0 ? ahead : g;
  }
};

struct Adagrad {
  static constexpr const char* kName = "adagrad";
  static constexpr uint32_t kSquares = 0b1;
  struct Options {
    ACSS_FIELDS(double, lr_decay, eps);
  };
  template <class V>
  struct State {
    ACSS_FIELDS(V, squares);
  };
  template <class T>
  struct Coefficients {
    ACSS_FIELDS(T, annealing, eps);
  };

  static uint32_t columns(const Options&) { return state_columns({true}) | kCountsSteps; }
  static ACSS_INLINE Coefficients<double> prepare(const Options& o, Counters& counters) {
    return {1 / (1 + (counters.step - 1) * o.lr_decay), o.eps};
  }
  template <class V, class T>
  static ACSS_INLINE V direction(V g, State<V>& s, const Coefficients<T>& k) {
    s.squares += g * g;
    return k.annealing * g / (root(s.squares) + k.eps);
  }
};

struct Rmsprop {
  static constexpr const char* kName = "rmsprop";
  static constexpr uint32_t kSquares = 0b1;
  struct Options {
    ACSS_FIELDS(double, alpha, eps, momentum, centered);
  };
  template <class V>
  struct State {
    ACSS_FIELDS(V, v, velocity, mean);
  };
  template <class T>
  struct Coefficients {
    ACSS_FIELDS(T, alpha, one_minus_alpha, eps, momentum, centered);
  };

  static uint32_t columns(const Options& o) {
    return state_columns({true, o.momentum != 0, o.centered != 0}) | kCountsSteps;
  }
  static ACSS_INLINE Coefficients<double> prepare(const Options& o, Counters&) {
    return {o.alpha, 1 - o.alpha, o.eps, o.momentum, o.centered};
  }
  template <class V, class T>
  static ACSS_INLINE V direction(V g, State<V>& s, const Coefficients<T>& k) {
    s.v = k.alpha * s.v + k.one_minus_alpha * g * g;
    s.mean = k.alpha * s.mean + k.one_minus_alpha * g;
    const V variance = k.centered != 0 ? s.v - s.mean * s.mean : s.v;
    // Rounding can take a centered variance below zero.
    s.velocity = k.momentum * s.velocity + g / (root(variance < 0 ? V{} : variance) + k.eps);
    return s.velocity;
  }
};

struct Adadelta {
  static constexpr const char* kName = "adadelta";
  static constexpr uint32_t kSquares = 0b11;
  struct Options {
    ACSS_FIELDS(double, rho, eps);
  };
  template <class V>
  struct State {
    ACSS_FIELDS(V, v, u);  // the mean squares of the gradient and of the step
  };
  template <class T>
  struct Coefficients {
    ACSS_FIELDS(T, rho, one_minus_rho, eps);
  };

  static uint32_t columns(const Options&) { return state_columns({true, true}) | kCountsSteps; }
  static ACSS_INLINE Coefficients<double> prepare(const Options& o, Counters&) {
    return {o.rho, 1 - o.rho, o.eps};
  }
  template <class V, class T>
  static ACSS_INLINE V direction(V g, State<V>& s, const Coefficients<T>& k) {
    s.v = k.rho * s.v + k.one_minus_rho * g * g;
    const V delta = root((s.u + k.eps) / (s.v + k.eps)) * g;
    s.u = k.rho * s.u + k.one_minus_rho * delta * delta;
    return delta;
  }
};

// The two moving averages that Adam and NAdam share.
template <class V, class State, class Coefficients>
ACSS_INLINE void advance_moments(V g, State& s, const Coefficients& k) {
  s.m = k.beta1 * s.m + k.one_minus_beta1 * g;
  s.v = k.beta2 * s.v + k.one_minus_beta2 * g * g;
}

ACSS_INLINE double bias_correction(double beta, double step) { return 1 - power(beta, step); }

struct Adam {
  static constexpr const char* kName = "adam";
  static constexpr uint32_t kSquares = 0b110;
  struct Options {
    ACSS_FIELDS(double, beta1, beta2, eps, amsgrad);
  };
  template <class V>
  struct State {
    ACSS_FIELDS(V, m, v, max_v);
  };
  template <class T>
  struct Coefficients {
    ACSS_FIELDS(T, beta1, one_minus_beta1, beta2, one_minus_beta2, unbias_root_v, eps, unbias_m,
                amsgrad);
  };

  static uint32_t columns(const Options& o) {
    return state_columns({true, true, o.amsgrad != 0}) | kCountsSteps;
  }
  static ACSS_INLINE Coefficients<double> prepare(const Options& o, Counters& counters) {
    const double unbias_m = 1 / bias_correction(o.beta1, counters.step);
    const double unbias_root_v = 1 / root(bias_correction(o.beta2, counters.step));
    return {o.beta1, 1 - o.beta1, o.beta2, 1 - o.beta2, unbias_root_v, o.eps, unbias_m, o.amsgrad};
  }
  template <class V, class T>
  static ACSS_INLINE V direction(V g, State<V>& s, const Coefficients<T>& k) {
    advance_moments(g, s, k);
    s.max_v = s.max_v > s.v ? s.max_v : s.v;
    return k.unbias_m * s.m / (root(k.amsgrad != 0 ? s.max_v : s.v) * k.unbias_root_v + k.eps);
  }
};

struct Nadam {
  static constexpr const char* kName = "nadam";
  static constexpr uint32_t kSquares = 0b10;
  struct Options {
    ACSS_FIELDS(double, beta1, beta2, eps, momentum_decay);
  };
  template <class V>
  struct State {
    ACSS_FIELDS(V, m, v);
  };
  template <class T>
  struct Coefficients {
    ACSS_FIELDS(T, beta1, one_minus_beta1, beta2, one_minus_beta2, unbias_root_v, eps, g_share,
                m_share);
  };

  static uint32_t columns(const Options&) {
    return state_columns({true, true}) | kCountsSteps | 1 << kMuProduct;
  }
  static ACSS_INLINE Coefficients<double> prepare(const Options& o, Counters& counters) {
    const double mu = o.beta1 * (1 - 0.5 * power(0.96, counters.step * o.momentum_decay));
    const double next_mu =
        o.beta1 * (1 - 0.5 * power(0.96, (counters.step + 1) * o.momentum_decay));
    counters.mu_product *= mu;
    const double g_share = (1 - mu) / (1 - counters.mu_product);
    const double m_share = next_mu / (1 - counters.mu_product * next_mu);
    const double unbias_root_v = 1 / root(bias_correction(o.beta2, counters.step));
    return {o.beta1, 1 - o.beta1, o.beta2, 1 - o.beta2, unbias_root_v, o.eps, g_share, m_share};
  }
  template <class V, class T>
  static ACSS_INLINE V direction(V g, State<V>& s, const Coefficients<T>& k) {
    advance_moments(g, s, k);
    return (k.g_share * g + k.m_share * s.m) / (root(s.v) * k.unbias_root_v + k.eps);
  }
};

using AllRules = TypeList<Sgd, Adagrad, Rmsprop, Adadelta, Adam, Nadam>;

template <class Rule>
constexpr int kSlotsOf = sizeof(typename Rule::template State<float>) / sizeof(float);

template <class Rule>
constexpr int kCodedSlotsOf = kSlotsOf<Rule> < kCodedSlots ? kSlotsOf<Rule> : kCodedSlots;

template <class Rule>
ACSS_INLINE constexpr bool is_square(int slot) {
  return Rule::kSquares >> slot & 1;
}

template <class Rule>
ACSS_INLINE typename Rule::Options options_of(const Group& group) {
  typename Rule::Options options;
  memcpy(&options, group.options, sizeof options);
  return options;
}

}  // namespace acss
