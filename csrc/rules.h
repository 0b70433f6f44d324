// The capped ratio and each update rule, once, for the CPU and CUDA.
//
// `prepare` runs once per tensor in float64: it turns the group's options (in the order of
// acss_kernels/rules.py) and the 1-based step count into coefficients. `direction` runs per
// element: it advances the state `s` and returns what the weight moves against, per unit of lr.
// Its `Real` is a vector on the CPU, so it chooses with `?:` rather than `if`.
// A slot that the options leave unused reads as zero and is not stored.
#pragma once

#include "lanes.h"

namespace acss {

constexpr int kCoefficients = 8;

ACSS_INLINE double power(double base, double exponent) { return exp(exponent * log(base)); }

ACSS_INLINE double capped_ratio(double a, double b, double r_max) {
  const double ratio = b > 0 ? root(a) / root(b) : r_max;
  return ratio < r_max ? ratio : r_max;
}

struct Sgd {
  static constexpr const char* kName = "sgd";
  static constexpr int kStates = 1;
  static ACSS_INLINE void prepare(const double* option, double step, double&, double* k) {
    const double momentum = option[0], dampening = option[1], nesterov = option[2];
    k[0] = momentum;
    k[1] = step == 1 ? 1 : 1 - dampening;
    k[2] = nesterov;
  }
  template <class Real, class Scalar>
  static ACSS_INLINE Real direction(Real g, Real* s, const Scalar* k) {
    s[0] = k[0] * s[0] + k[1] * g;
    const Real ahead = k[2] != 0 ? g + k[0] * s[0] : s[0];
    return k[0] != 0 ? ahead : g;
  }
};

struct Adagrad {
  static constexpr const char* kName = "adagrad";
  static constexpr int kStates = 1;
  static ACSS_INLINE void prepare(const double* option, double step, double&, double* k) {
    const double lr_decay = option[0], eps = option[1];
    k[0] = 1 / (1 + (step - 1) * lr_decay);
    k[1] = eps;
  }
  template <class Real, class Scalar>
  static ACSS_INLINE Real direction(Real g, Real* s, const Scalar* k) {
    s[0] += g * g;
    return k[0] * g / (root(s[0]) + k[1]);
  }
};

struct Rmsprop {
  static constexpr const char* kName = "rmsprop";
  static constexpr int kStates = 3;
  static ACSS_INLINE void prepare(const double* option, double, double&, double* k) {
    const double alpha = option[0], eps = option[1], momentum = option[2], centered = option[3];
    k[0] = alpha;
    k[1] = 1 - alpha;
    k[2] = eps;
    k[3] = momentum;
    k[4] = centered;
  }
  template <class Real, class Scalar>
  static ACSS_INLINE Real direction(Real g, Real* s, const Scalar* k) {
    s[0] = k[0] * s[0] + k[1] * g * g;
    s[2] = k[0] * s[2] + k[1] * g;
    const Real variance = k[4] != 0 ? s[0] - s[2] * s[2] : s[0];
    // Rounding can take a centered variance below zero.
    s[1] = k[3] * s[1] + g / (root(variance < 0 ? Real{} : variance) + k[2]);
    return s[1];
  }
};

struct Adadelta {
  static constexpr const char* kName = "adadelta";
  static constexpr int kStates = 2;
  static ACSS_INLINE void prepare(const double* option, double, double&, double* k) {
    const double rho = option[0], eps = option[1];
    k[0] = rho;
    k[1] = 1 - rho;
    k[2] = eps;
  }
  template <class Real, class Scalar>
  static ACSS_INLINE Real direction(Real g, Real* s, const Scalar* k) {
    s[0] = k[0] * s[0] + k[1] * g * g;
    const Real delta = root((s[1] + k[2]) / (s[0] + k[2])) * g;
    s[1] = k[0] * s[1] + k[1] * delta * delta;
    return delta;
  }
};

// The two moving averages that Adam and NAdam share.
struct Moments {
  static ACSS_INLINE void prepare(const double* option, double step, double* k) {
    const double beta1 = option[0], beta2 = option[1], eps = option[2];
    k[0] = beta1;
    k[1] = 1 - beta1;
    k[2] = beta2;
    k[3] = 1 - beta2;
    k[4] = 1 / root(1 - power(beta2, step));
    k[5] = eps;
  }
  template <class Real, class Scalar>
  static ACSS_INLINE void advance(Real g, Real* s, const Scalar* k) {
    s[0] = k[0] * s[0] + k[1] * g;
    s[1] = k[2] * s[1] + k[3] * g * g;
  }
};

struct Adam {
  static constexpr const char* kName = "adam";
  static constexpr int kStates = 3;
  static ACSS_INLINE void prepare(const double* option, double step, double&, double* k) {
    const double beta1 = option[0], amsgrad = option[3];
    Moments::prepare(option, step, k);
    k[6] = 1 / (1 - power(beta1, step));
    k[7] = amsgrad;
  }
  template <class Real, class Scalar>
  static ACSS_INLINE Real direction(Real g, Real* s, const Scalar* k) {
    Moments::advance(g, s, k);
    s[2] = s[2] > s[1] ? s[2] : s[1];
    return k[6] * s[0] / (root(k[7] != 0 ? s[2] : s[1]) * k[4] + k[5]);
  }
};

struct Nadam {
  static constexpr const char* kName = "nadam";
  static constexpr int kStates = 2;
  static ACSS_INLINE void prepare(const double* option, double step, double& mu_product, double* k) {
    const double beta1 = option[0], momentum_decay = option[3];
    const double mu = beta1 * (1 - 0.5 * power(0.96, step * momentum_decay));
    const double mu_next = beta1 * (1 - 0.5 * power(0.96, (step + 1) * momentum_decay));
    mu_product *= mu;
    Moments::prepare(option, step, k);
    k[6] = (1 - mu) / (1 - mu_product);
    k[7] = mu_next / (1 - mu_product * mu_next);
  }
  template <class Real, class Scalar>
  static ACSS_INLINE Real direction(Real g, Real* s, const Scalar* k) {
    Moments::advance(g, s, k);
    return (k[6] * g + k[7] * s[0]) / (root(s[1]) * k[4] + k[5]);
  }
};

template <class... Rules>
struct RuleList {
  static constexpr const char* kNames[] = {Rules::kName...};
  template <class Visitor>
  static void with(int64_t index, Visitor&& visit) {
    ((index-- == 0 ? visit(Rules{}) : void()), ...);
  }
};
using AllRules = RuleList<Sgd, Adagrad, Rmsprop, Adadelta, Adam, Nadam>;

}  // namespace acss
