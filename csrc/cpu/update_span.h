// The CPU's update of a part of one row.
#pragma once

#include "cpu/spans.h"
#include "update.h"

namespace acss {
namespace {

bool starts_a_line(const void* data) { return reinterpret_cast<uintptr_t>(data) % 64 == 0; }

// Updates a vector of weights at a time. The loops take a copy of it, which no store can alias, so
// that it stays in registers.
template <class Rule, class Storage>
struct Updater {
  using Weight = typename Storage::Weight;
  using WeightRaw = typename Weight::Raw;
  using LowRaw = typename Storage::LowRaw;
  using StateRaw = typename Storage::State::Raw;
  static constexpr int kWidth = kVectorBytes / sizeof(typename Storage::Real);
  // The narrow state of float64 weights fills only half of its vector.
  using States = Vector<StateRaw, kVectorBytes / sizeof(typename Storage::State::Real)>;

  Streams row;
  Factors<Rule, typename Storage::Real> k;
  bool streams_weights, streams_copy;

  Updater(const Streams& own, const RowStep& step, bool is_probe, bool streams)
      : row(own),
        k(step, is_probe),
        streams_weights(streams && row.source != row.weight && starts_a_line(row.weight)),
        streams_copy(streams && starts_a_line(row.copy)) {}

  // Takes the state as it was, and leaves it as it should be stored.
  ACSS_INLINE void operator()(int64_t at, int64_t count, States (&state)[kSlots]) const {
    const bool has_low_bits = Weight::kHasLowBits && row.low_bits;
    Element<Vector<WeightRaw, kWidth>, Vector<LowRaw, kWidth>, States> element{
        {}, {}, {state[0], state[1], state[2]}};
    const auto before = element.weight = read<WeightRaw, kWidth>(row.source, at, count);
    if (has_low_bits) element.low_bits = read<LowRaw, kWidth>(row.low_bits, at, count);
    advance<Rule, Storage>(element, read<typename Storage::Grad::Raw, kWidth>(row.grad, at, count),
                           k);
    for (int s = 0; s < kSlotsOf<Rule>; ++s) state[s] = element.state[s];
    write(row.weight, at, count, element.weight, streams_weights);
    if (k.is_probe) {
      if (row.copy) write(row.copy, at, count, before, streams_copy);
    } else if (has_low_bits) {
      write(row.low_bits, at, count, element.low_bits);
    }
  }
};

// The state's addresses are those of the element `state_start`.
template <class Rule, class Storage>
ACSS_INLINE void sweep(const Updater<Rule, Storage> update, int64_t begin, int64_t end,
                       int64_t state_start) {
  using Own = Updater<Rule, Storage>;
  using Raw = typename Own::StateRaw;
  const auto& slots = update.row.state;
  for_each_vector<Own::kWidth>(begin, end, [&](int64_t at, int64_t count) ACSS_LAMBDA {
    typename Own::States state[kSlots] = {};
    for (int s = 0; s < kSlotsOf<Rule>; ++s)
      if (slots[s])
        state[s] = read<Raw, sizeof state[s] / sizeof(Raw)>(slots[s], at - state_start, count);
    prefetch<typename Own::WeightRaw>(update.row.source, at);
    prefetch<typename Storage::Grad::Raw>(update.row.grad, at);
    update(at, count, state);
    for (int s = 0; s < kSlotsOf<Rule>; ++s)
      if (slots[s]) write(slots[s], at - state_start, count, state[s]);
  });
}

// A branch for each option costs as much as plain SGD's arithmetic. So what is known here is
// assigned as a constant, and the compiler leaves those branches out of the loop. If this were
// inlined into its caller, the loop would get fewer registers.
template <class Rule, class Storage>
__attribute__((noinline)) void update_span(Updater<Rule, Storage> update, int64_t begin,
                                           int64_t end, int64_t state_start = 0) {
  if constexpr (std::is_same_v<Rule, Sgd>) {
    if (update.k.rule.momentum == 0) {
      update.k.rule = {};
      update.row.state[0] = nullptr;
      if (update.k.is_probe) return sweep(update, begin, end, 0);
      update.k.is_probe = false;
      return sweep(update, begin, end, 0);
    }
  }
  update.k.is_probe = false;  // a probe is always plain SGD
  if constexpr (std::is_same_v<Rule, Adam>) {
    const bool is_usual = update.k.rule.amsgrad == 0 && update.k.weight_decay == 0;
    if (is_usual && update.row.state[0] && update.row.state[1]) {
      update.k.rule.amsgrad = update.k.weight_decay = 0;
      update.row.state[2] = nullptr;
      return sweep(update, begin, end, state_start);
    }
  }
  sweep(update, begin, end, state_start);
}

}  // namespace
}  // namespace acss
