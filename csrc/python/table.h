// The native half of a plan: it reads every operand afresh for each call, so it cannot go stale,
// and is the one judge of what a kernel may be given.
#pragma once

#include <tuple>
#include <vector>

#include "cpu/run.h"
#include "python/overlap.h"
#include "python/tensor_reader.h"

namespace acss {

// Why a kernel cannot take an operand as it is.
ACSS_ENUM(Problem, kUnreadable, kFreed, kDevice, kFormat, kShape, kLayout);

// In place of a state's Format, a group may leave it to each row's tensors, or ask for 32 bits or
// more. Anything else that is not offered, such as -1, gives the default.
constexpr int kStateAsGiven = -2, kWideState = -3;

// The storage for these formats, or -1.
int storage_for(int weight, int grad, int state);
Format column_format(int storage, int column);
// The columns that an update touches with these options, as a bit mask.
uint32_t update_columns(int rule, const Group& group, int storage);

// From (size, lr, options, state format, lr's tensor or None).
Group read_group(py::handle description);

class Table {
 public:
  using Misfit = std::tuple<int64_t, int, int>;  // a row, a Column and a Problem

  // `columns` has a list or None for each Column. A row without gradients is left alone.
  std::vector<Misfit> bind(int rule, const py::list& columns, const py::list& groups);

  // The rows as bytes, sorted by storage, and the (storage, first chunk, end chunk) of each run.
  std::pair<py::bytes, std::vector<std::array<int64_t, 3>>> for_gpu() const;

  std::vector<Row> rows;
  std::vector<Group> groups;
  int64_t first_live_row = -1;
  bool spans_devices = false;
  AddressBook addresses;
  CpuScratch scratch;

 private:
  void read_row(int rule, int state_format, PyObject* const* items, Row& row,
                std::vector<Misfit>& misfits);

  std::pair<int, int> device_;  // DLPack's type and index, of the first live row
};

}  // namespace acss
