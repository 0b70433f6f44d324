#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstddef>

#include "cpu.h"
#include "cuda_launch.h"
#include "host_table.h"
#include "rules.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace py = pybind11;
using namespace acss;

namespace {

Launch make_launch(int64_t rule, int64_t mode, bool from_saved, bool paired, bool per_tensor, bool normalize,
                   double r_max, double max_norm, uintptr_t sums, int64_t total_row, uintptr_t grad_scale,
                   uintptr_t lr_scale, uintptr_t stats) {
  return {rule, mode, from_saved, paired, per_tensor, normalize, r_max, max_norm, reinterpret_cast<Sums*>(sums),
          total_row, reinterpret_cast<double*>(grad_scale), reinterpret_cast<double*>(lr_scale),
          reinterpret_cast<double*>(stats), nullptr, 0, 0};
}

// Where Triton finds each field of the image, in words.
py::dict image_layout() {
  py::dict layout;
#define FIELD(Struct, field) layout[#Struct "." #field] = offsetof(Struct, field) / 8
  FIELD(Launch, mode), FIELD(Launch, from_saved), FIELD(Launch, paired), FIELD(Launch, per_tensor);
  FIELD(Launch, normalize), FIELD(Launch, r_max), FIELD(Launch, sums), FIELD(Launch, total_row);
  FIELD(Launch, grad_scale), FIELD(Launch, lr_scale), FIELD(Launch, stats), FIELD(Launch, partials);
  FIELD(Launch, max_norm), FIELD(Launch, row_count), FIELD(Launch, group_count);
  FIELD(Group, lr), FIELD(Group, sign), FIELD(Group, decay), FIELD(Group, decoupled), FIELD(Group, option);
  FIELD(Group, lr_factor), FIELD(Group, lr_factor_dtype);
  FIELD(Row, size), FIELD(Row, first_chunk), FIELD(Row, group), FIELD(Row, index), FIELD(Row, aligned);
#undef FIELD
  layout["Launch"] = sizeof(Launch) / 8;
  layout["Group"] = sizeof(Group) / 8;
  layout["Row"] = sizeof(Row) / 8;
  layout["chunk"] = kGpuChunk;
  return layout;
}

void advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t begin = (address + kPage - 1) / kPage * kPage, end = (address + bytes) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

PYBIND11_MODULE(_acss_native, m) {
  static const TensorReader reader;
  m.attr("INTERFACE") = 1;  // raise with acss_kernels/native.py when either side's view of the other changes
  m.attr("RULES") = std::vector<std::string>(std::begin(AllRules::kNames), std::end(AllRules::kNames));
  m.attr("LAYOUT") = image_layout();
  m.def("supported_isas", supported_isas);
  m.def("current_isa", current_isa);
  m.def("select_isa", select_isa);
  m.def("advise_huge_pages", advise_huge_pages);

  py::class_<Launch>(m, "Launch").def(py::init(&make_launch));
  py::class_<HostTable>(m, "Table")
      .def(py::init([](const py::list& columns, const py::list& groups) { return HostTable(reader, columns, groups); }))
      .def_readonly("irregular", &HostTable::irregular)
      .def_readonly("device", &HostTable::device)
      .def_readonly("mixed_devices", &HostTable::mixed_devices)
      .def("find_overlap", &HostTable::find_overlap)
      .def("plan_for_gpu", &HostTable::plan_for_gpu)
      .def("image_words", &HostTable::image_words)
      .def("write_image", [](const HostTable& table, Launch launch, uintptr_t partials, uintptr_t image) {
        launch.partials = reinterpret_cast<Sums*>(partials);
        table.write_image(launch, reinterpret_cast<int64_t*>(image));
      })
      .def("run_on_cpu", [](HostTable& table, const Launch& launch, bool sums, bool apply, int threads) {
        run_on_cpu(launch, table.groups, table.rows, sums, apply, threads);
      }, py::call_guard<py::gil_scoped_release>());

#ifdef ACSS_WITH_CUDA
  m.attr("WITH_CUDA") = true;
  m.def("cuda_usable", cuda_usable);
  m.def("launch_cuda", launch_cuda, py::call_guard<py::gil_scoped_release>());
#else
  m.attr("WITH_CUDA") = false;
#endif
}
