// Runs the CPU kernels without Python, for cross-compiled builds. Every rule and dtype takes a
// probe and two fused steps on exact inputs. SGD is checked against its known result, and a hash
// of all results is printed, which must be the same on every architecture.
#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <cstdio>

#include "cpu/run.h"
#include "decide.h"

using namespace acss;

template <class Codec>
auto filled(int64_t size, typename Codec::Real value) {
  return std::vector<typename Codec::Raw>(size + 1, Codec::narrow(value));
}

template <class Storage>
bool check(int64_t rule, int64_t storage, int64_t size, uint64_t& hash) {
  using Weight = typename Storage::Weight;
  auto w = filled<Weight>(size, 1), saved = filled<Weight>(size, 0);
  std::vector<typename Storage::LowRaw> low(size + 1);
  std::vector<uint16_t> scales(size + kCodedSlots);
  auto g = filled<typename Storage::Grad>(size, 1),
       probe_g = filled<typename Storage::Grad>(size, 0.5);
  auto s0 = filled<typename Storage::State>(size, 0), s1 = s0, s2 = s0;
  float step = 0;
  typename Storage::Real mu_product = 1;
  void* low_bits = Weight::kHasLowBits ? low.data() : nullptr;
  std::vector<Row> rows{{{w.data(), g.data(), probe_g.data(), saved.data(), low_bits, s0.data(),
                          s1.data(), s2.data(), scales.data(), &step, &mu_product},
                         size,
                         0,
                         0,
                         0,
                         storage,
                         1,
                         size ? size : 1}};
  const std::vector<Group> groups{
      {0.125, 1, 0, 0, {rule ? 0.5 : 0, rule ? 0.25 : 0, 0.125, 0}, nullptr, 0}};
  Sums sums[2];
  CpuScratch scratch;
  for (int repeat = 0; repeat < 2; ++repeat) {
    Launch launch{};
    launch.action = kProbe;
    launch.decides = true;
    std::vector<Row> stateless = rows;
    std::fill(stateless[0].data + kState0, stateless[0].data + kColumns, nullptr);
    run_on_cpu(launch, {{0.125, 1, 0, 0, {}, nullptr, 0}}, stateless, scratch, 2);
    launch.rule = rule;
    launch.action = kUpdate;
    launch.from_saved = launch.reduces = launch.paired = true;
    launch.r_max = 10;
    launch.sums = sums;
    launch.total_row = 1;
    launch.measured = sums + 1;
    run_on_cpu(launch, groups, rows, scratch, 2);
  }
  bool right =
      sums[1].a == size && sums[1].b == size / 4.0 && step == 2 && Weight::widen(w[size]) == 1;
  for (int64_t i = 0; i < size; ++i) {
    float value = float(Weight::widen(w[i]));
    if constexpr (Weight::kHasLowBits) value = Weight::join(w[i], sign_extend(low[i]));
    // 8-bit state has another dither at each place in a block.
    right &= w[i] == w[Storage::kIsCoded ? i % kBlock : 0] && (rule ? value < 1 : value == 0.5f);
    hash = hash * 31 + bits_of(value);
  }
  if (!right)
    printf("wrong: rule %" PRId64 ", storage %" PRId64 ", size %" PRId64 "\n", rule, storage, size);
  return right;
}

int main() {
  bool right = true;
  for (const std::string& isa : supported_isas()) {
    select_isa(isa);
    uint64_t hash = 0;
    for (int64_t rule = 0; rule < AllRules::kCount; ++rule)
      for (int64_t index = 0; index < AllStorages::kCount; ++index)
        for (const int64_t size : {0, 1, 31, 129, 16385, 70001})
          AllStorages::with(index, [&](auto storage) {
            right &= check<decltype(storage)>(rule, index, size, hash);
          });
    printf("%016" PRIx64 " %s\n", hash, isa.c_str());
  }
  return !right;
}
