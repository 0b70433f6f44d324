// Builds the table from Python lists. It is rebuilt for every call, so it cannot go stale.
#pragma once

#include <array>
#include <optional>
#include <tuple>
#include <vector>

#include "table.h"
#include "tensor_reader.h"

namespace acss {

class HostTable {
 public:
  // `columns`: a list or None for each Column; a list's entries are tensors or None.
  // `groups`: (row count, bit mask of the columns in use, values, lr factor's address, its dtype).
  HostTable(const TensorReader& reader, const pybind11::list& columns, const pybind11::list& groups);

  // Two operands, as (column, row) pairs, that share memory although one is written.
  std::optional<std::array<int64_t, 4>> find_overlap(uint32_t written_columns) const;

  // Sorts the rows by dtype and numbers their chunks. Returns (dtype, first chunk, end chunk) runs.
  std::vector<std::array<int64_t, 3>> plan_for_gpu();
  int64_t image_words() const;
  void write_image(Launch launch, int64_t* image) const;

  std::vector<Row> rows;
  std::vector<Group> groups;
  // Rows that no kernel may see as they are. Python repairs, stages or refuses them.
  std::vector<int64_t> irregular;
  std::optional<std::pair<int, int>> device;  // DLPack's type and index, of the first regular row
  bool mixed_devices = false;

 private:
  bool read_row(const TensorReader& reader, PyObject* const* items, uint32_t used, Row& row);
};

}  // namespace acss
