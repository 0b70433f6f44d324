#include "python/table.h"

#include <algorithm>

#include "decide.h"

namespace acss {
namespace {

constexpr int kNone = -1;

// Stands for the address of an empty tensor, since null means an absent one.
alignas(64) char no_elements;

// A complex number counts as two of its parts.
int format_of(const TensorView& view) {
  const bool is_complex = view.type_code == TensorView::kComplex;
  if (view.type_code == TensorView::kFloat || is_complex) {
    const int bits = view.type_bits >> is_complex;
    return bits == 32 ? kFloat32 : bits == 64 ? kFloat64 : view.type_bits == 16 ? kFloat16 : kNone;
  }
  if (view.type_bits == 8 && view.type_code == TensorView::kInt) return kInt8;
  if (view.type_bits != 16) return kNone;
  if (view.type_code == TensorView::kBrainFloat) return kBfloat16;
  return view.type_code == TensorView::kInt ? kInt16 : kNone;
}

bool is_complex(const TensorView& view) { return view.type_code == TensorView::kComplex; }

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

bool same_shape(const TensorView& x, const TensorView& y) {
  if (x.rank != y.rank) return false;
  for (int d = 0; d < x.rank; ++d)
    if (x.shape[d] != y.shape[d]) return false;
  return true;
}

bool same_strides(const TensorView& x, const TensorView& y) {
  for (int d = 0; d < x.rank; ++d)
    if (x.shape[d] > 1 && x.strides[d] != y.strides[d]) return false;
  return true;
}

// A tensor, or the description of one.
struct Operand {
  PyObject* object;
  const TensorDescription* description = nullptr;
  TensorView view;
  bool is_readable;

  explicit Operand(PyObject* item)
      : object(item), is_readable(TensorReader::instance().read(item, view)) {
    if (is_readable || item == Py_None || !py::isinstance<TensorDescription>(item)) return;
    description = py::handle(item).cast<const TensorDescription*>();
    view = description->view();
    is_readable = true;
  }

  bool has_memory() const {
    if (!description) return TensorReader::has_memory(object, view);
    return !view.reach() || view.reach() <= description->bytes_available;
  }

  // Public functions make negated views only with gaps, which only one element can hide.
  bool is_lazy_view(int64_t size) const {
    return !description && (size == 1 || is_complex(view)) && TensorReader::is_lazy_view(object);
  }

  // Weights mapped from a safetensors file can start at any byte, which only the CPU loops allow.
  bool is_addressable(bool is_scalar) const {
    if (description || (view.device_type == TensorView::kCpu && !is_scalar)) return true;
    return reinterpret_cast<uintptr_t>(view.address()) % (view.type_bits / 8) == 0;
  }
};

// Of the first state tensor, or else as the low bits suggest.
int given_state_format(int rule, const Group& group, PyObject* const* items) {
  PyObject* item = items[update_columns(rule, group, 0) >> kState0 & 1 ? kState0 : kLowBits];
  if (!item) return kNone;
  const Operand state(item);
  return state.is_readable ? format_of(state.view) : kNone;
}

// The scales' shape is (lines, blocks in a line, coded slots).
bool read_lines(int rule, const TensorView& scales, Row& row) {
  int slots = 0;
  AllRules::with(rule, [&](auto own) { slots = kCodedSlotsOf<decltype(own)>; });
  if (scales.rank != 3 || scales.shape[2] != slots) return false;
  if (!row.size) return true;
  if (!scales.shape[0] || row.size % scales.shape[0]) return false;
  row.line = row.size / scales.shape[0];
  for (int64_t d = 2, stride = 1; d >= 0; stride *= scales.shape[d--])
    if (scales.shape[d] > 1 && scales.strides[d] != stride) return false;
  return scales.shape[1] == Lines(row.line).blocks;
}

}  // namespace

int storage_for(int weight, int grad, int state) {
  int fallback = kNone;
  for (int storage = 0; storage < AllStorages::kCount; ++storage) {
    const Formats formats = formats_of(storage);
    if (formats.weight != weight || formats.grad != grad) continue;
    if (state == kWideState ? !formats.is_dithered() : formats.state == state) return storage;
    if (fallback == kNone) fallback = storage;
  }
  return fallback;
}

Format column_format(int storage, int column) {
  const Formats formats = formats_of(storage);
  switch (column) {
    case kParam:
    case kSaved:
      return formats.weight;
    case kGrad:
    case kProbeGrad:
      return formats.grad;
    case kLowBits:
      return formats.state == kInt8 ? kInt8 : kInt16;
    case kScales:
      return kInt16;
    case kStep:
      return kFloat32;
    case kMuProduct:
      return mu_product_format(formats);
    default:
      return formats.state;
  }
}

uint32_t update_columns(int rule_index, const Group& group, int storage) {
  const Formats formats = formats_of(storage);
  uint32_t columns = (formats.weight == kBfloat16 || formats.weight == kFloat16) << kLowBits;
  AllRules::with(rule_index,
                 [&](auto rule) { columns |= rule.columns(options_of<decltype(rule)>(group)); });
  if (formats.state != kInt8) return columns;
  // The count seeds the dither, which a low byte needs even without other state.
  return columns | (columns ? kCountsSteps : 0) | (columns >> kState0 & 1) << kScales;
}

Group read_group(py::handle description) {
  const auto fields = description.cast<py::tuple>();
  const auto options = fields[2].cast<py::tuple>();
  double values[3 + kMaxOptions] = {};
  if (options.size() > std::size(values)) throw py::value_error("a group has too many options");
  for (size_t i = 0; i < options.size(); ++i) values[i] = options[i].cast<double>();
  Group group{fields[1].cast<double>(), values[0], values[1], values[2], {}, nullptr, 0};
  std::copy(values + 3, std::end(values), group.options);
  if (const py::object lr = fields[4]; !lr.is_none()) {
    TensorView view;
    if (!TensorReader::instance().read(lr.ptr(), view)) throw py::type_error("lr is unreadable");
    group.lr_tensor = view.address();
    group.lr_format = format_of(view);
  }
  return group;
}

std::vector<Table::Misfit> Table::bind(int rule, const py::list& columns,
                                       const py::list& descriptions) {
  const auto size_of = [](py::handle group) { return group.cast<py::tuple>()[0].cast<uint32_t>(); };
  int64_t count = 0;
  for (const py::handle description : descriptions) count += size_of(description);
  PyObject* lists[kColumns];
  for (int c = 0; c < kColumns; ++c) {
    PyObject* list = py::object(columns[c]).ptr();
    if (list != Py_None && (!PyList_Check(list) || PyList_GET_SIZE(list) != count))
      throw py::value_error("every column must be a list with an entry for each row");
    lists[c] = list == Py_None ? nullptr : list;
  }
  rows.assign(count, {});
  groups.clear();
  addresses.start(count);
  first_live_row = kNone;
  spans_devices = false;

  std::vector<Misfit> misfits;
  int64_t index = 0;
  for (const py::handle description : descriptions) {
    groups.push_back(read_group(description));
    const int state_format = description.cast<py::tuple>()[3].cast<int>();
    for (const int64_t end = index + size_of(description); index < end; ++index) {
      PyObject* items[kColumns];
      for (int c = 0; c < kColumns; ++c) {
        items[c] = lists[c] ? PyList_GET_ITEM(lists[c], index) : nullptr;
        if (lists[c]) TensorReader::prefetch_ahead(lists[c], index);
      }
      rows[index].index = index;
      rows[index].group = int64_t(groups.size()) - 1;
      read_row(rule, state_format, items, rows[index], misfits);
    }
  }
  return misfits;
}

void Table::read_row(int rule, int state_format, PyObject* const* items, Row& row,
                     std::vector<Misfit>& misfits) {
  const auto is_given = [&](int column) { return items[column] && items[column] != Py_None; };
  const auto refuse = [&](int column, Problem why) {
    misfits.emplace_back(row.index, column, why);
  };
  if (!is_given(kGrad) && !is_given(kProbeGrad)) return;
  // A parameter without g is not updated. Every other operand must be like the leading one.
  const bool moves = items[kParam] && is_given(kGrad);
  const int grad_column = is_given(kGrad) ? kGrad : kProbeGrad;
  const int lead_column = moves ? kParam : grad_column;
  const Operand lead(items[lead_column]), grad(items[grad_column]);
  if (!lead.is_readable) return refuse(lead_column, kUnreadable);
  const int weight_format = format_of(lead.view);
  if (state_format == kStateAsGiven) state_format = given_state_format(rule, groups.back(), items);
  if (is_complex(lead.view) && (state_format == kBfloat16 || state_format == kInt8))
    state_format = kFloat32;  // torch has no narrower complex dtype with the range
  int storage =
      grad.is_readable ? storage_for(weight_format, format_of(grad.view), state_format) : kNone;
  if (storage == kNone) storage = storage_for(weight_format, weight_format, state_format);
  if (storage == kNone) return refuse(lead_column, kFormat);

  const std::pair<int, int> device{lead.view.device_type, lead.view.device_index};
  if (first_live_row == kNone) first_live_row = row.index, device_ = device;
  spans_devices |= device != device_;
  const int64_t size = lead.view.size();
  const bool lead_is_dense = is_dense(lead.view, size);
  row.storage = storage;
  row.size = size << is_complex(lead.view);
  row.aligned = true;
  row.line = std::max<int64_t>(row.size, 1);

  uint32_t used = is_given(kGrad) << kGrad | is_given(kProbeGrad) << kProbeGrad;
  if (moves) used |= 1 << kParam | 1 << kSaved | update_columns(rule, groups.back(), storage);
  // SGD counts steps only to tell the first from the rest, and to seed the dither.
  if (rule == 0 && !is_given(kStep) && !formats_of(storage).is_dithered()) used &= ~kCountsSteps;

  for (int column = 0; column < kColumns; ++column) {
    if (!(used >> column & 1) || !items[column]) continue;
    const Operand operand = column == lead_column   ? lead
                            : column == grad_column ? grad
                                                    : Operand(items[column]);
    if (!operand.is_readable) {
      refuse(column, kUnreadable);
      continue;
    }
    const TensorView& view = operand.view;
    const bool is_scalar = column >= kStep;
    const bool is_uncodable = formats_of(storage).state == kInt8 &&
                              (column == kState2 || (column == kState0 && !items[kScales]));
    const AddressBook::Cell cell{int32_t(row.index), column};
    const int64_t reach = view.reach();
    // A storage that is freed or shrunk moves, so one that has not moved is still whole.
    if (!addresses.knows(cell, view.address(), reach) && !operand.has_memory()) {
      refuse(column, kFreed);
    } else if (std::pair{view.device_type, view.device_index} != device) {
      refuse(column, kDevice);
    } else if (format_of(view) != column_format(storage, column) || is_uncodable ||
               is_complex(view) != (is_complex(lead.view) && !is_scalar)) {
      refuse(column, kFormat);
    } else if (column == kScales) {
      if (!read_lines(rule, view, row)) {
        refuse(column, kShape);
        continue;
      }
      addresses.note(cell, view.address(), reach);
      row.data[column] = reach ? view.address() : &no_elements;
    } else if (is_scalar ? view.size() != 1 : !same_shape(view, lead.view)) {
      refuse(column, kShape);
    } else if (!operand.is_addressable(is_scalar) ||
               (!is_scalar && size &&
                (!lead_is_dense || !same_strides(view, lead.view) || operand.is_lazy_view(size)))) {
      refuse(column, kLayout);
    } else {
      addresses.note(cell, view.address(), reach);
      row.data[column] = reach ? view.address() : &no_elements;
      if (!is_scalar && reinterpret_cast<uintptr_t>(row.data[column]) % 16) row.aligned = false;
    }
  }
}

std::pair<py::bytes, std::vector<std::array<int64_t, 3>>> Table::for_gpu() const {
  std::vector<Row> sorted = rows;
  // Rows without gradients join a storage that is launched anyway.
  for (Row& row : sorted)
    if (first_live_row != kNone && !row.data[kGrad] && !row.data[kProbeGrad])
      row.storage = rows[first_live_row].storage;
  const auto by_storage = [](const Row& x, const Row& y) { return x.storage < y.storage; };
  if (!std::is_sorted(sorted.begin(), sorted.end(), by_storage))
    std::stable_sort(sorted.begin(), sorted.end(), by_storage);

  std::vector<std::array<int64_t, 3>> runs;
  int64_t chunks = 0;
  for (Row& row : sorted) {
    if (runs.empty() || runs.back()[0] != row.storage)
      runs.push_back({row.storage, chunks, chunks});
    row.first_chunk = chunks;
    runs.back()[2] = chunks += chunks_in(row.size, kGpuChunk);
  }
  return {py::bytes(reinterpret_cast<const char*>(sorted.data()), sorted.size() * sizeof(Row)),
          runs};
}

}  // namespace acss
