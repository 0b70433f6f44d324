#include "host_table.h"

#include <algorithm>
#include <cstring>

namespace py = pybind11;

namespace acss {
namespace {

constexpr int kInt16 = kDtypes, kUnsupported = -1;
constexpr int kCpuDevice = 1;  // in DLPack
constexpr int64_t kBytes[] = {4, 8, 2, 2, 2};

// Stands for the address of an empty tensor, since null means an absent one.
alignas(64) char no_elements;

int dtype_of(const TensorView& view) {
  constexpr int kSigned = 0, kFloat = 2, kBrainFloat = 4;
  if (view.type_code == kFloat)
    return view.type_bits == 32 ? kFloat32 : view.type_bits == 64 ? kFloat64 : view.type_bits == 16 ? kFloat16 : kUnsupported;
  if (view.type_bits != 16) return kUnsupported;
  return view.type_code == kBrainFloat ? kBfloat16 : view.type_code == kSigned ? kInt16 : kUnsupported;
}

int expected_dtype(int column, int dtype) {
  if (column == kLowBits) return kInt16;
  if (column == kStep) return kFloat32;
  if (column == kCarry) return dtype == kFloat64 ? kFloat64 : kFloat32;
  return column >= kState0 && dtype == kFloat16 ? kBfloat16 : dtype;
}

int64_t size_of(const TensorView& view) {
  int64_t size = 1;
  for (int d = 0; d < view.rank; ++d) size *= view.shape[d];
  return size;
}

// Whether the elements fill one range of memory, in any order of the dimensions.
bool is_dense(const TensorView& view, int64_t size) {
  for (int64_t filled = 1; filled < size;) {
    int d = view.rank - 1;
    while (d >= 0 && (view.shape[d] == 1 || view.strides[d] != filled)) --d;
    if (d < 0) return false;
    filled *= view.shape[d];
  }
  return true;
}

bool same_layout(const TensorView& x, const TensorView& y, int64_t size) {
  if (x.rank != y.rank) return false;
  for (int d = 0; d < x.rank; ++d)
    if (x.shape[d] != y.shape[d] || (size && x.shape[d] > 1 && x.strides[d] != y.strides[d])) return false;
  return true;
}

struct Extent {
  uintptr_t begin, end;
  int32_t column, row;
};

Extent extent_of(const Row& row, int column) {
  const auto begin = reinterpret_cast<uintptr_t>(row.data[column]);
  const int64_t size = column >= kStep ? 1 : row.size;
  return {begin, begin + size * kBytes[expected_dtype(column, int(row.dtype))], column, int32_t(row.index)};
}

uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

Group read_group(const py::tuple& description) {
  const auto values = description[2].cast<py::tuple>();
  double numbers[4 + kOptions] = {};
  if (values.size() > std::size(numbers)) throw py::value_error("a group has too many options");
  for (size_t i = 0; i < values.size(); ++i) numbers[i] = values[i].cast<double>();
  Group group{numbers[0], numbers[1], numbers[2], numbers[3], {},
              reinterpret_cast<const void*>(description[3].cast<uintptr_t>()), description[4].cast<int64_t>()};
  std::copy(numbers + 4, std::end(numbers), group.option);
  return group;
}

}  // namespace

HostTable::HostTable(const TensorReader& reader, const py::list& columns, const py::list& descriptions) {
  int64_t count = 0;
  for (const py::handle description : descriptions) count += description.cast<py::tuple>()[0].cast<uint32_t>();
  PyObject* lists[kColumns];
  for (int c = 0; c < kColumns; ++c) {
    lists[c] = py::object(columns[c]).ptr();
    if (lists[c] == Py_None) lists[c] = nullptr;
    else if (!PyList_Check(lists[c]) || PyList_GET_SIZE(lists[c]) != count)
      throw py::value_error("every column must be a list with an entry for each row");
  }
  rows.resize(count);
  int64_t index = 0;
  for (const py::handle handle : descriptions) {
    const auto description = handle.cast<py::tuple>();
    const auto used = description[1].cast<uint32_t>();
    for (const int64_t end = index + description[0].cast<uint32_t>(); index < end; ++index) {
      PyObject* items[kColumns];
      for (int c = 0; c < kColumns; ++c) items[c] = lists[c] ? PyList_GET_ITEM(lists[c], index) : nullptr;
      for (PyObject* list : lists) {
        if (!list || index + 4 >= count) continue;
        __builtin_prefetch(PyList_GET_ITEM(list, index + 4));
        reader.prefetch_metadata(PyList_GET_ITEM(list, index + 2));
      }
      Row& row = rows[index];
      if (!read_row(reader, items, used, row)) {
        row = {};
        irregular.push_back(index);
      }
      row.index = index;
      row.group = int64_t(groups.size());
    }
    groups.push_back(read_group(description));
  }
}

bool HostTable::read_row(const TensorReader& reader, PyObject* const* items, uint32_t used, Row& row) {
  const auto given = [&](int column) { return items[column] && items[column] != Py_None; };
  const int lead_column = given(kGrad) ? kGrad : kProbeGrad;
  if (!given(lead_column)) return true;
  TensorView lead, other;
  if (!reader.read(items[lead_column], lead)) return false;
  const int dtype = dtype_of(lead);
  row.size = size_of(lead);
  row.dtype = dtype;
  if (dtype == kUnsupported || dtype == kInt16 || !is_dense(lead, row.size)) return false;

  if (lead_column == kProbeGrad) used = 0;  // a parameter without g is not updated
  used |= 1 << lead_column | given(kProbeGrad) << kProbeGrad;
  if (kBytes[dtype] != 2) used &= ~(1u << kLowBits);
  uintptr_t address_bits = 0;
  for (int c = 0; c < kColumns; ++c) {
    if (!(used >> c & 1) || !items[c]) continue;
    if (c != lead_column && !reader.read(items[c], other)) return false;
    const TensorView& view = c == lead_column ? lead : other;
    const int expected = expected_dtype(c, dtype);
    const bool is_scalar = c >= kStep, is_empty = !is_scalar && !row.size;
    if (dtype_of(view) != expected || view.device_type != lead.device_type || view.device_index != lead.device_index)
      return false;
    if (is_scalar ? size_of(view) != 1 : !same_layout(lead, view, row.size)) return false;
    // Public functions make negated views only with gaps, which only one element can hide.
    if (!is_scalar && row.size == 1 && reader.is_negated(items[c])) return false;
    if (!is_empty && reinterpret_cast<uintptr_t>(view.data) < 4096) return false;  // freed storage
    row.data[c] = is_empty ? &no_elements : view.data + view.byte_offset;
    const auto address = reinterpret_cast<uintptr_t>(row.data[c]);
    // Weights mapped from a safetensors file can start at any byte, which the CPU loops allow.
    if (address & (kBytes[expected] - 1) && (is_scalar || view.device_type != kCpuDevice)) return false;
    if (!is_scalar) address_bits |= address;
  }
  row.aligned = address_bits % 16 == 0;
  const std::pair<int, int> here{lead.device_type, lead.device_index};
  if (!device) device = here;
  mixed_devices |= *device != here;
  return true;
}

std::optional<std::array<int64_t, 4>> HostTable::find_overlap(uint32_t written_columns) const {
  const auto for_each_extent = [&](uint32_t columns, auto&& visit) {
    for (const Row& row : rows)
      for (int c = 0; c < kColumns; ++c)
        if (columns >> c & 1 && row.data[c] && (row.size || c >= kStep)) visit(extent_of(row, c));
  };
  // Sorting costs more than the rest of the table. What is written rarely moves, so its sorted
  // extents are kept for the last few sets of addresses, with the last inputs found clear of them.
  struct Checked {
    uint64_t written_hash = 0, read_hash = 0;
    std::vector<Extent> sorted;
  };
  static thread_local std::array<Checked, 4> recent;
  uint64_t hashes[2] = {1, 1};
  for_each_extent(~0u, [&](const Extent& e) {
    uint64_t& hash = hashes[written_columns >> e.column & 1];
    hash = mix(hash, e.begin + e.end * 0xff51afd7ed558ccd + e.column);
  });
  auto found = std::find_if(recent.begin(), recent.end() - 1, [&](const Checked& c) { return c.written_hash == hashes[1]; });
  std::rotate(recent.begin(), found, found + 1);
  Checked& checked = recent.front();
  std::vector<Extent>& sorted = checked.sorted;

  if (checked.written_hash != hashes[1]) {
    checked = {};
    for_each_extent(written_columns, [&](const Extent& e) { sorted.push_back(e); });
    std::sort(sorted.begin(), sorted.end(), [](const Extent& x, const Extent& y) { return x.begin < y.begin; });
    for (size_t i = 1; i < sorted.size(); ++i)
      if (sorted[i].begin < sorted[i - 1].end)
        return {{sorted[i - 1].column, sorted[i - 1].row, sorted[i].column, sorted[i].row}};
    checked.written_hash = hashes[1];
  }
  std::optional<std::array<int64_t, 4>> overlap;
  if (checked.read_hash == hashes[0]) return overlap;
  for_each_extent(~written_columns, [&](const Extent& e) {
    const auto next = std::partition_point(sorted.begin(), sorted.end(), [&](const Extent& x) { return x.end <= e.begin; });
    if (next != sorted.end() && next->begin < e.end) overlap = {{next->column, next->row, e.column, e.row}};
  });
  if (!overlap) checked.read_hash = hashes[0];
  return overlap;
}

std::vector<std::array<int64_t, 3>> HostTable::plan_for_gpu() {
  // Rows without gradients join a dtype that is launched anyway.
  const auto has_gradient = [](const Row& row) { return row.data[kGrad] || row.data[kProbeGrad]; };
  const auto live = std::find_if(rows.begin(), rows.end(), has_gradient);
  for (Row& row : rows)
    if (live != rows.end() && !has_gradient(row)) row.dtype = live->dtype;
  const auto by_dtype = [](const Row& x, const Row& y) { return x.dtype < y.dtype; };
  if (!std::is_sorted(rows.begin(), rows.end(), by_dtype)) std::stable_sort(rows.begin(), rows.end(), by_dtype);

  std::vector<std::array<int64_t, 3>> runs;
  int64_t chunks = 0;
  for (Row& row : rows) {
    if (runs.empty() || runs.back()[0] != row.dtype) runs.push_back({row.dtype, chunks, chunks});
    row.first_chunk = chunks;
    runs.back()[2] = chunks += chunk_count(row.size, kGpuChunk);
  }
  return runs;
}

int64_t HostTable::image_words() const {
  return int64_t((sizeof(Launch) + groups.size() * sizeof(Group) + rows.size() * sizeof(Row)) / 8 + rows.size() + 1);
}

void HostTable::write_image(Launch launch, int64_t* image) const {
  launch.row_count = int64_t(rows.size());
  launch.group_count = int64_t(groups.size());
  const auto append = [&](const auto* items, size_t count) {
    if (count) memcpy(image, items, count * sizeof *items);
    image += count * sizeof *items / 8;
  };
  append(&launch, 1);
  append(groups.data(), groups.size());
  append(rows.data(), rows.size());
  std::fill_n(image, rows.size() + 1, 0);
}

}  // namespace acss
