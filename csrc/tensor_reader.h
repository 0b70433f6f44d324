// Reads a torch tensor's address and layout without linking to libtorch, through the C exchange
// API of DLPack 1.x. Only the parts of that ABI that are used here are declared.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace acss {

struct TensorView {
  char* data;
  int32_t device_type, device_index;
  int32_t rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

class TensorReader {
 public:
  TensorReader() {
    const auto torch = pybind11::module_::import("torch");
    // Never released: these types outlive the module.
    tensor_ = pybind11::object(torch.attr("Tensor")).release().ptr();
    parameter_ = pybind11::object(torch.attr("nn").attr("Parameter")).release().ptr();
    is_neg_ = pybind11::object(torch.attr("Tensor").attr("is_neg")).release().ptr();
    const auto capsule = torch.attr("Tensor").attr("__dlpack_c_exchange_api__").cast<pybind11::capsule>();
    const auto* api = capsule.get_pointer<ExchangeApi>();
    while (api && api->major != 1) api = api->older;
    if (!api || !api->view) throw pybind11::import_error("this torch does not offer DLPack 1.x tensor views");
    view_ = api->view;
  }

  // False for anything but a plain strided tensor. The view lasts until the tensor is next changed.
  bool read(PyObject* object, TensorView& view) const {
    if (!is_plain(object)) return false;
    if (view_(object, &view) != 0) {
      PyErr_Clear();
      return false;
    }
    return view.rank == 0 || view.strides;
  }

  // Reading a long list is bound by cache misses. A tensor's first field points to its metadata.
  void prefetch_metadata(PyObject* object) const {
    if (!is_plain(object)) return;
    const auto metadata = *reinterpret_cast<const uintptr_t*>(object + 1);
    for (int at = 0; at < 192; at += 64) __builtin_prefetch(reinterpret_cast<const void*>(metadata + at));
  }

  // A lazily negated view, which DLPack does not report.
  bool is_negated(PyObject* object) const {
    const auto result = pybind11::reinterpret_steal<pybind11::object>(PyObject_CallOneArg(is_neg_, object));
    if (!result) throw pybind11::error_already_set();
    return result.ptr() == Py_True;
  }

 private:
  bool is_plain(PyObject* object) const {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    return type == tensor_ || type == parameter_;
  }

  using ViewFunction = int (*)(void* tensor, TensorView* out);
  struct ExchangeApi {
    uint32_t major, minor;
    const ExchangeApi* older;
    void* owning_functions[3];
    ViewFunction view;
  };

  PyObject *tensor_, *parameter_, *is_neg_;
  ViewFunction view_;
};

}  // namespace acss
