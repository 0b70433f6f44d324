// Exports the names and offsets in plan.h, rules.h and codecs.h, so that each is defined once.
// acss_kernels/layout.py turns them into enums.
#include <pybind11/stl.h>

#include <cstddef>

#include "decide.h"
#include "python/bindings.h"
#include "python/table.h"

namespace acss {
namespace {

using namespace pybind11::literals;

// Where Triton finds each field of a record, in words.
py::dict word_offsets() {
  py::dict words;
#define SIZE(Record) words[#Record] = py::dict("words"_a = sizeof(Record) / 8)
#define FIELD(Record, field) words[#Record][#field] = offsetof(Record, field) / 8
  SIZE(Row), FIELD(Row, size), FIELD(Row, first_chunk), FIELD(Row, group), FIELD(Row, index);
  FIELD(Row, storage), FIELD(Row, aligned), FIELD(Row, line);
  SIZE(Group), FIELD(Group, lr), FIELD(Group, sign), FIELD(Group, weight_decay);
  FIELD(Group, decoupled_decay), FIELD(Group, options), FIELD(Group, lr_tensor);
  FIELD(Group, lr_format);
  SIZE(RowStep), FIELD(RowStep, coefficients);
  SIZE(Launch), FIELD(Launch, action), FIELD(Launch, from_saved), FIELD(Launch, reduces);
  FIELD(Launch, decides), FIELD(Launch, paired), FIELD(Launch, per_tensor);
  FIELD(Launch, normalize), FIELD(Launch, r_max), FIELD(Launch, max_norm);
  FIELD(Launch, visible_change), FIELD(Launch, sums), FIELD(Launch, measured);
  FIELD(Launch, total_row), FIELD(Launch, curvature), FIELD(Launch, probe_length);
  FIELD(Launch, grad_scale), FIELD(Launch, lr_scale), FIELD(Launch, status), FIELD(Launch, rows);
  FIELD(Launch, row_count), FIELD(Launch, group_count), FIELD(Launch, chunk_count);
  FIELD(Launch, partials), FIELD(Launch, row_steps);
#undef FIELD
#undef SIZE
  return words;
}

py::list rules() {
  py::list rules;
  for (int index = 0; index < AllRules::kCount; ++index)
    AllRules::with(index, [&](auto rule) {
      using Rule = decltype(rule);
      rules.append(py::make_tuple(Rule::kName, Rule::Options::kFields,
                                  Rule::template State<float>::kFields,
                                  Rule::template Coefficients<float>::kFields));
    });
  return rules;
}

std::vector<uint32_t> squares() {
  std::vector<uint32_t> masks;
  for (int index = 0; index < AllRules::kCount; ++index)
    AllRules::with(index, [&](auto rule) { masks.push_back(rule.kSquares); });
  return masks;
}

// For each storage, the format of each column.
std::vector<std::array<int, kColumns>> storages() {
  std::vector<std::array<int, kColumns>> formats(AllStorages::kCount);
  for (int storage = 0; storage < AllStorages::kCount; ++storage)
    for (int column = 0; column < kColumns; ++column)
      formats[storage][column] = column_format(storage, column);
  return formats;
}

}  // namespace

void bind_layouts(py::module_& m) {
  m.attr("NAMES") =
      py::dict("Column"_a = kColumnNames, "Format"_a = kFormatNames, "Action"_a = kActionNames,
               "Phase"_a = kPhaseNames, "Problem"_a = kProblemNames, "Status"_a = Status::kFields,
               "RowStep"_a = RowStep::kFields);
  m.attr("WORDS") = word_offsets();
  m.attr("RULES") = rules();
  m.attr("STORAGES") = storages();
  m.attr("SQUARES") = squares();
  m.attr("BLOCK") = kBlock;
  m.attr("CODED_SLOTS") = kCodedSlots;
  m.attr("STATE_AS_GIVEN") = kStateAsGiven;
  m.attr("WIDE_STATE") = kWideState;
  m.attr("GPU_CHUNK") = kGpuChunk;
  m.attr("MAX_GPU_BLOCKS") = kMaxGpuBlocks;
  m.attr("LONGEST_PROBE") = kLongestProbe;
  m.def("storage_for", storage_for);
  m.def("update_columns", [](int rule, const py::tuple& group, int storage) {
    return update_columns(rule, read_group(group), storage);
  });
}

}  // namespace acss
