#include "python/bindings.h"

#include <pybind11/stl.h>

#include "cuda/launch.h"
#include "python/table.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace acss {
namespace {

template <class T>
T* address_of(const py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  TensorView view;
  if (!TensorReader::instance().read(tensor.ptr(), view))
    throw py::type_error("a launch's scalars must be plain tensors");
  return reinterpret_cast<T*>(view.address());
}

// From acss_kernels.launch.Launch, whose tensors must outlive the call.
Launch read_launch(const py::handle from, const Table& table) {
#define ATTRIBUTE(name)                              \
  [&] {                                              \
    static PyObject* key = interned(#name);          \
    return owned(PyObject_GetAttr(from.ptr(), key)); \
  }()
#define NUMBER(name) launch.name = ATTRIBUTE(name).cast<decltype(launch.name)>()
#define TENSOR(name) \
  launch.name = address_of<std::remove_pointer_t<decltype(launch.name)>>(ATTRIBUTE(name))
  Launch launch{};
  NUMBER(rule), NUMBER(action), NUMBER(from_saved), NUMBER(reduces), NUMBER(decides);
  NUMBER(paired), NUMBER(per_tensor), NUMBER(normalize), NUMBER(r_max), NUMBER(max_norm);
  NUMBER(visible_change), NUMBER(total_row);
  TENSOR(sums), TENSOR(measured), TENSOR(curvature), TENSOR(probe_length), TENSOR(grad_scale);
  TENSOR(lr_scale), TENSOR(status);
  if (launch.measured && !launch.per_tensor) {
    TensorView view;
    TensorReader::instance().read(ATTRIBUTE(measured).ptr(), view);
    launch.measured += view.shape[0] - 1;
  }
#undef TENSOR
#undef NUMBER
#undef ATTRIBUTE
  launch.row_count = int64_t(table.rows.size());
  launch.group_count = int64_t(table.groups.size());
  return launch;
}

void run(Table& table, py::handle from, int threads) {
  const Launch launch = read_launch(from, table);
  const py::gil_scoped_release release;
  run_on_cpu(launch, table.groups, table.rows, table.scratch, threads);
}

// For the plain-torch backend. `counters` and `row_steps` are float64 tensors on the CPU.
void decide(const Table& table, py::handle from, py::handle counters, py::handle row_steps) {
  Launch launch = read_launch(from, table);
  launch.rows = table.rows.data();
  launch.row_steps = address_of<RowStep>(row_steps);
  decide_on_cpu(launch, table.groups.data(), address_of<Counters>(counters));
}

// The launch and then the groups, as a GPU's kernels read them.
py::bytes gpu_launch(const Table& table, py::handle from, py::handle rows, int64_t chunk_count,
                     py::handle partials, py::handle row_steps) {
  Launch launch = read_launch(from, table);
  launch.rows = address_of<Row>(rows);
  launch.chunk_count = chunk_count;
  launch.partials = address_of<Sums>(partials);
  launch.row_steps = address_of<RowStep>(row_steps);
  std::string bytes(reinterpret_cast<const char*>(&launch), sizeof launch);
  bytes.append(reinterpret_cast<const char*>(table.groups.data()),
               table.groups.size() * sizeof(Group));
  return bytes;
}

std::optional<std::array<int, 4>> find_overlap(Table& table) {
  const auto cells = table.addresses.find_overlap();
  if (!cells) return std::nullopt;
  const auto [first, second] = *cells;
  return {{first.column, first.row, second.column, second.row}};
}

// For the plain-torch backend: each row's storage, and a bit mask of the columns that it touches.
std::vector<std::pair<int64_t, uint32_t>> row_summaries(const Table& table) {
  std::vector<std::pair<int64_t, uint32_t>> summaries;
  for (const Row& row : table.rows) {
    uint32_t columns = 0;
    for (int column = 0; column < kColumns; ++column) columns |= bool(row.data[column]) << column;
    summaries.emplace_back(row.storage, columns);
  }
  return summaries;
}

void advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t begin = (address + kPage - 1) / kPage * kPage;
  const uintptr_t end = (address + bytes) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace
}  // namespace acss

PYBIND11_MODULE(_acss_native, m) {
  using namespace acss;
  TensorReader::instance();
  // Raise it, and the one in acss_kernels/native.py, when either side's view of the other changes.
  m.attr("INTERFACE") = 4;
  bind_layouts(m);
  bind_tensor_lists(m);
  bind_contents(m);
  bind_call_filter(m);
  m.def("supported_isas", supported_isas);
  m.def("current_isa", current_isa);
  m.def("select_isa", select_isa);
  m.def("advise_huge_pages", advise_huge_pages);

  using Sizes = std::vector<int64_t>;
  py::class_<TensorDescription>(m, "TensorDescription")
      .def(py::init<uintptr_t, int64_t, int32_t, uint8_t, uint8_t, Sizes, Sizes>());
  py::class_<Table>(m, "Table")
      .def(py::init())
      .def("bind", &Table::bind)
      .def_readonly("spans_devices", &Table::spans_devices)
      .def("find_overlap", find_overlap)
      .def("run_on_cpu", run)
      .def("decide_on_cpu", decide)
      .def("row_summaries", row_summaries)
      .def("for_gpu", &Table::for_gpu)
      .def("gpu_launch", gpu_launch);

#ifdef ACSS_WITH_CUDA
  m.attr("WITH_CUDA") = true;
  m.def("cuda_obstacle", cuda_obstacle);
  m.def("launch_cuda", launch_cuda, py::call_guard<py::gil_scoped_release>());
#else
  m.attr("WITH_CUDA") = false;
#endif
}
