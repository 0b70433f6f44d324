// Reads a torch tensor's address and layout without linking to libtorch, through the C exchange
// API of DLPack 1.x. Only the parts of that ABI that are used here are declared.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <vector>

namespace acss {

namespace py = pybind11;

// DLPack's DLTensor.
struct TensorView {
  static constexpr int kCpu = 1, kInt = 0, kFloat = 2, kBrainFloat = 4, kComplex = 5;

  char* data;
  int32_t device_type, device_index;
  int32_t rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;

  char* address() const { return data + byte_offset; }

  int64_t size() const {
    int64_t size = 1;
    for (int d = 0; d < rank; ++d) size *= shape[d];
    return size;
  }

  // The bytes from the first element to the end of the last.
  int64_t reach() const {
    int64_t last = 0;
    for (int d = 0; d < rank; ++d) {
      if (!shape[d]) return 0;
      last += (shape[d] - 1) * strides[d];
    }
    return (last + 1) * (type_bits / 8);
  }
};

// A name that is looked up often. It is never released, since it outlives the module.
inline PyObject* interned(const char* name) { return PyUnicode_InternFromString(name); }

inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object call(PyObject* object, PyObject* method) {
  return owned(PyObject_CallMethodNoArgs(object, method));
}

class TensorReader {
 public:
  // The module makes it while it is imported, so that no thread waits for it with the GIL.
  static const TensorReader& instance() {
    static const TensorReader reader;
    return reader;
  }

  // False for anything but a strided tensor with its own memory. The view lasts until the tensor is
  // next changed.
  bool read(PyObject* object, TensorView& view) const {
    if (!is_plain(object)) return false;
    if (view_(object, &view) != 0) {
      PyErr_Clear();
      return false;
    }
    return view.rank == 0 || view.strides;
  }

  // Going through a long list is bound by cache misses, so this fetches a later entry early.
  static void prefetch_ahead(PyObject* list, Py_ssize_t index) {
    if (index + 8 < PyList_GET_SIZE(list)) __builtin_prefetch(PyList_GET_ITEM(list, index + 8));
  }

  bool is_tensor(PyObject* object) const {
    return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_));
  }

  // Whether it is a tensor whose operations no subclass takes over, as DTensor does.
  bool is_plain(PyObject* object) const {
    auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    if (type == tensor_ || type == parameter_) return true;
    return is_tensor(object) && default_dispatch_.is(py::getattr(type, "__torch_dispatch__"));
  }

  // Whether the tensor's storage, which can be resized, still holds all of its elements.
  static bool has_memory(PyObject* tensor, const TensorView& view) {
    static PyObject *storage = interned("untyped_storage"), *nbytes = interned("nbytes"),
                    *offset = interned("storage_offset");
    if (!view.reach()) return true;
    const int64_t start = call(tensor, offset).cast<int64_t>() * (view.type_bits / 8);
    return view.data &&
           start + view.reach() <= call(call(tensor, storage).ptr(), nbytes).cast<int64_t>();
  }

  // Whether it is a lazily negated or conjugated view, which DLPack does not report.
  static bool is_lazy_view(PyObject* tensor) {
    static PyObject *is_neg = interned("is_neg"), *is_conj = interned("is_conj");
    return call(tensor, is_neg).ptr() == Py_True || call(tensor, is_conj).ptr() == Py_True;
  }

 private:
  TensorReader() {
    const auto torch = py::module_::import("torch");
    const py::object tensor = torch.attr("Tensor");
    // Never released: these outlive the module.
    tensor_ = tensor.inc_ref().ptr();
    parameter_ = py::object(torch.attr("nn").attr("Parameter")).release().ptr();
    default_dispatch_ = py::object(tensor.attr("__torch_dispatch__")).release();
    const auto capsule = tensor.attr("__dlpack_c_exchange_api__").cast<py::capsule>();
    const auto* api = capsule.get_pointer<ExchangeApi>();
    while (api && api->major != 1) api = api->older;
    if (!api || !api->view) throw py::import_error("this torch does not offer DLPack 1.x views");
    view_ = api->view;
  }

  using ViewFunction = int (*)(void* tensor, TensorView* out);
  struct ExchangeApi {
    uint32_t major, minor;
    const ExchangeApi* older;
    void* owning_functions[3];
    ViewFunction view;
  };

  PyObject *tensor_, *parameter_;
  py::handle default_dispatch_;
  ViewFunction view_;
};

// What the plain-torch backend gives in place of a tensor, whose memory it never addresses.
// acss_kernels/reference/describe.py fills it in.
struct TensorDescription {
  uintptr_t address;
  int64_t bytes_available;
  int32_t device;
  uint8_t type_code, type_bits;
  std::vector<int64_t> shape, strides;

  TensorView view() const {
    return {reinterpret_cast<char*>(address),
            0,
            device,
            int32_t(shape.size()),
            type_code,
            type_bits,
            1,
            shape.data(),
            strides.data(),
            0};
  }
};

}  // namespace acss
