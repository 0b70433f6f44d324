// What an update or a probe does to one element, or on the CPU to a vector of them.
#pragma once

#include "codecs.h"
#include "rules.h"

namespace acss {

// A RowStep in the precision of the arithmetic.
template <class Rule, class Real>
struct Factors {
  using Coefficients = typename Rule::template Coefficients<Real>;
  Real prescale, gain, weight_decay, shrink, lr;
  Coefficients rule;
  uint32_t dither;
  bool is_probe;

  ACSS_INLINE Factors(const RowStep& step, bool probes)
      : prescale(Real(step.prescale)),
        gain(Real(step.gain)),
        weight_decay(Real(step.weight_decay)),
        shrink(Real(step.shrink)),
        lr(Real(step.lr)),
        dither(uint32_t(step.dither)),
        is_probe(probes) {
    constexpr int kCount = sizeof(Coefficients) / sizeof(Real);
    Real values[kCount];
    for (int i = 0; i < kCount; ++i) values[i] = Real(step.coefficients[i]);
    memcpy(&rule, values, sizeof rule);
  }
};

// The stored values that a step changes.
template <class Weights, class Lows, class States>
struct Element {
  Weights weight;
  Lows low_bits;
  States state[kSlots];
};

template <class Rule, class Storage, class Weights, class Lows, class States, class Grads>
ACSS_INLINE void advance(Element<Weights, Lows, States>& element, Grads raw_grad,
                         const Factors<Rule, typename Storage::Real>& k) {
  using Weight = typename Storage::Weight;
  using Reals = decltype(Weight::widen(element.weight));
  Reals w = Weight::widen(element.weight);
  if constexpr (Storage::kHasLowByte)
    w = Weight::join(element.weight, sign_extend(element.low_bits) << Weight::kDroppedBits);
  else if constexpr (Weight::kHasLowBits)
    w = Weight::join(element.weight, sign_extend(element.low_bits));
  const Reals given = Storage::Grad::widen(raw_grad);
  const Reals scaled = given * k.prescale * k.gain;
  const Reals g = k.weight_decay != 0 ? scaled + k.weight_decay * w : scaled;

  using Widened = decltype(Storage::State::widen(element.state[0]));
  typename Rule::template State<Reals> state;
  Reals* const slots = reinterpret_cast<Reals*>(&state);
  for (int i = 0; i < kSlotsOf<Rule>; ++i)
    slots[i] = converted(Storage::State::widen(element.state[i]), Reals{});
  const Reals moved = k.shrink * w - k.lr * Rule::direction(g, state, k.rule);
  for (int i = 0; i < kSlotsOf<Rule>; ++i)
    element.state[i] = Storage::State::dithered(converted(slots[i], Widened{}), k.dither);

  // A weight that would overflow stays where it is. Only an update that nobody checked lets a
  // non-finite gradient through, as torch.optim does.
  const Reals fallback = k.is_probe ? w : is_finite(given) ? w : moved;
  Reals kept = magnitude(moved) <= Weight::kLargest ? moved : fallback;
  if constexpr (Storage::kHasLowByte) kept = Weight::coarsened(kept, k.dither);
  element.weight = Weight::narrow(kept);
  if constexpr (Storage::kHasLowByte)
    element.low_bits = to_bytes(Weight::low_bits(kept, element.weight) >> Weight::kDroppedBits);
  else if constexpr (Weight::kHasLowBits)
    element.low_bits = truncate(Weight::low_bits(kept, element.weight));
}

// The addresses that a row's update reads and writes. Null ones are left out.
struct Streams {
  const void *source, *grad;
  void *weight, *copy, *low_bits, *state[kSlots];
  uint16_t* scales;

  ACSS_INLINE Streams(const Launch& launch, const Row& row)
      : source(row.data[launch.from_saved ? kSaved : kParam]),
        grad(row.data[kGrad]),
        weight(row.data[kParam]),
        copy(launch.action == kProbe && !launch.from_saved ? row.data[kSaved] : nullptr),
        low_bits(row.data[kLowBits]),
        state{row.data[kState0], row.data[kState1], row.data[kState2]},
        scales(static_cast<uint16_t*>(row.data[kScales])) {}

  // Where the weights of a row that does not move must go: back to the parameter, into a probe's
  // copy, or nowhere.
  ACSS_INLINE void* unmoved_destination() const { return source == weight ? copy : weight; }
};

}  // namespace acss
