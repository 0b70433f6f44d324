// Runs the CPU kernels without Python, for cross-compiled builds. Every rule and dtype takes a
// probe and two fused steps on exact inputs. SGD is checked against its known result, and a hash
// of all results is printed, which must be the same on every architecture.
#include <cinttypes>
#include <cmath>
#include <cstdio>

#include "cpu.h"
#include "step.h"

using namespace acss;

template <class Storage>
bool check(int64_t rule, int64_t dtype, int64_t size, uint64_t& hash) {
  using Raw = typename Storage::Raw;
  using Real = typename Storage::Real;
  const auto filled = [&](Real value) { return std::vector<Raw>(size + 1, Storage::narrow(value)); };
  auto w = filled(1), g = filled(1), probe_g = filled(0.5), saved = filled(0);
  auto s0 = filled(0), s1 = filled(0), s2 = filled(0);
  std::vector<Raw> low(size + 1);
  float step = 0;
  Real carry = 1;
  std::vector<Row> rows{{{w.data(), g.data(), probe_g.data(), saved.data(), Storage::kHasLowBits ? low.data() : nullptr,
                          s0.data(), s1.data(), s2.data(), &step, &carry}, size, 0, 0, 0, dtype, 1}};
  const std::vector<Group> groups{{0.125, 1, 0, 0, {rule ? 0.5 : 0, rule ? 0.25 : 0, 0.125, 0}, nullptr, 0}};
  Sums sums[2];
  for (int repeat = 0; repeat < 2; ++repeat) {
    Launch launch{};
    launch.rule = rule;
    launch.mode = kProbe;
    run_on_cpu(launch, groups, rows, false, true, 2);
    launch = {rule, kUpdate, 1, 1, 0, 0, 10, 0, sums, 1, nullptr, nullptr, nullptr, nullptr, 0, 0};
    run_on_cpu(launch, groups, rows, true, true, 2);
  }
  bool right = sums[1].a == size && sums[1].b == size / 4.0 && step == 2 && Storage::widen(w[size]) == 1;
  for (int64_t i = 0; i < size; ++i) {
    const float value = float(Storage::join(w[i], low[i]));
    right &= w[i] == w[0] && (rule ? value < 1 : value == 0.5f);
    hash = hash * 31 + bits_of(value);
  }
  if (!right) printf("wrong: rule %" PRId64 ", dtype %" PRId64 ", size %" PRId64 "\n", rule, dtype, size);
  return right;
}

int main() {
  bool right = true;
  for (const std::string& isa : supported_isas()) {
    select_isa(isa);
    uint64_t hash = 0;
    for (int64_t rule = 0; rule < int64_t(std::size(AllRules::kNames)); ++rule)
      for (int64_t dtype = 0; dtype < kDtypes; ++dtype)
        for (const int64_t size : {0, 1, 31, 129, 16385, 70001})
          with_storage(dtype, [&](auto storage) { right &= check<decltype(storage)>(rule, dtype, size, hash); });
    printf("%016" PRIx64 " %s\n", hash, isa.c_str());
  }
  return !right;
}
