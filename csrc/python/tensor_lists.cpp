// The loops over an optimizer's tensors that every step runs. In Python they would cost a small
// model more than its kernels do.
#include <pybind11/stl.h>

#include <cstring>
#include <unordered_map>

#include "python/bindings.h"
#include "python/tensor_reader.h"

namespace acss {
namespace {

PyObject* item(const py::list& list, size_t index) { return PyList_GET_ITEM(list.ptr(), index); }

// For loops that go on to read the tensor.
PyObject* tensor_at(const py::list& list, size_t index) {
  TensorReader::prefetch_ahead(list.ptr(), index);
  return item(list, index);
}

void put(const py::list& list, size_t index, py::object value) {
  PyList_SET_ITEM(list.ptr(), index, value.release().ptr());
}

void require_same_length(const py::list& first, const py::list& second) {
  if (first.size() != second.size()) throw py::value_error("the lists differ in length");
}

// Whether each group lists the very same parameters as its entry in `listed`.
bool lists_same(const py::list& groups, const py::list& listed) {
  static PyObject* key = interned("params");
  if (groups.size() != listed.size()) return false;
  for (size_t g = 0; g < groups.size(); ++g) {
    const py::list now = owned(PyObject_GetItem(item(groups, g), key)), before = listed[g];
    if (now.size() != before.size()) return false;
    for (size_t i = 0; i < now.size(); ++i)
      if (item(now, i) != item(before, i)) return false;
  }
  return true;
}

py::list attributes(const py::list& objects, const py::str& name) {
  const py::list values(objects.size());
  for (size_t i = 0; i < objects.size(); ++i) {
    PyObject* object = tensor_at(objects, i);
    put(values, i, object == Py_None ? py::none() : owned(PyObject_GetAttr(object, name.ptr())));
  }
  return values;
}

void set_gradients(const py::list& params, const std::optional<py::list>& grads) {
  static PyObject* grad = interned("grad");
  if (grads) require_same_length(params, *grads);
  for (size_t i = 0; i < params.size(); ++i)
    if (PyObject_SetAttr(tensor_at(params, i), grad, grads ? tensor_at(*grads, i) : Py_None))
      throw py::error_already_set();
}

// The entries of `values` whose entry in `present` is not None.
py::list where_present(const py::list& values, const py::list& present) {
  require_same_length(values, present);
  py::list kept;
  for (size_t i = 0; i < values.size(); ++i)
    if (item(present, i) != Py_None) kept.append(item(values, i));
  return kept;
}

// Whether every entry is None or a plain tensor that is not sparse.
bool all_plain(const py::list& tensors) {
  static PyObject* is_sparse = interned("is_sparse");
  for (const py::handle tensor : tensors)
    if (!tensor.is_none() && (!TensorReader::instance().is_plain(tensor.ptr()) ||
                              owned(PyObject_GetAttr(tensor.ptr(), is_sparse)).ptr() == Py_True))
      return false;
  return true;
}

// False if the tensor's storage has been freed or shrunk, so that reading it would crash.
bool has_memory(py::handle tensor) {
  TensorView view;
  return !TensorReader::instance().read(tensor.ptr(), view) ||
         TensorReader::has_memory(tensor.ptr(), view);
}

// A weak reference to each tensor's storage. There is only one for each, so they compare by
// identity.
py::list storage_references(const py::list& tensors) {
  static PyObject* storage = interned("untyped_storage");
  const py::list references(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    PyObject* tensor = tensor_at(tensors, i);
    put(references, i,
        tensor == Py_None ? py::none()
                          : owned(PyWeakref_NewRef(call(tensor, storage).ptr(), nullptr)));
  }
  return references;
}

// Whether the two tensors of any position start at the same address.
bool any_same_address(const py::list& first, const py::list& second) {
  require_same_length(first, second);
  const TensorReader& reader = TensorReader::instance();
  TensorView x, y;
  for (size_t i = 0; i < first.size(); ++i)
    if (reader.read(tensor_at(first, i), x) && reader.read(tensor_at(second, i), y) && x.size() &&
        x.address() == y.address())
      return true;
  return false;
}

// For each key, `state[param].get(key)` of every parameter.
py::list look_up_state(const py::dict& state, const py::list& params, const py::list& keys) {
  // Hashing a tensor runs Python code, so the entries are matched by identity. They mostly lie in
  // the parameters' order.
  std::vector<PyObject*> entries(params.size());
  std::unordered_map<PyObject*, PyObject*> out_of_order;
  size_t next = 0;
  for (const auto [param, entry] : state) {
    if (next < params.size() && param.ptr() == item(params, next))
      entries[next++] = entry.ptr();
    else
      out_of_order[param.ptr()] = entry.ptr();
  }
  for (; next < params.size() && !out_of_order.empty(); ++next)
    if (const auto found = out_of_order.find(item(params, next)); found != out_of_order.end())
      entries[next] = found->second;

  std::vector<py::list> columns;
  for (size_t k = 0; k < keys.size(); ++k) columns.emplace_back(params.size());
  for (size_t i = 0; i < params.size(); ++i) {
    if (entries[i] && !PyDict_Check(entries[i]))
      throw py::type_error("a parameter's entry in the optimizer's state must be a dict");
    for (size_t k = 0; k < columns.size(); ++k) {
      PyObject* value = entries[i] ? PyDict_GetItem(entries[i], item(keys, k)) : nullptr;
      put(columns[k], i, py::reinterpret_borrow<py::object>(value ? value : Py_None));
    }
  }
  return py::cast(columns);
}

void find_unknown_leaves(PyObject* value, const py::dict& ours, const py::dict& others,
                         py::list& found) {
  static PyObject *requires_grad = interned("requires_grad"), *is_leaf = interned("is_leaf");
  if (PyTuple_Check(value) || PyList_Check(value)) {
    for (const py::handle each : py::handle(value))
      find_unknown_leaves(each.ptr(), ours, others, found);
  } else if (TensorReader::instance().is_tensor(value) &&
             owned(PyObject_GetAttr(value, is_leaf)).ptr() == Py_True &&
             owned(PyObject_GetAttr(value, requires_grad)).ptr() == Py_True) {
    const py::object id = owned(PyLong_FromVoidPtr(value));
    if (!ours.contains(id) && !others.contains(id)) found.append(value);
  }
}

// A call's arguments that will get a gradient, and whose ids are in neither dict.
py::list unknown_leaves(const py::object& args, const py::dict& kwargs, const py::dict& ours,
                        const py::dict& others) {
  py::list found;
  find_unknown_leaves(args.ptr(), ours, others, found);
  for (const auto [key, value] : kwargs) find_unknown_leaves(value.ptr(), ours, others, found);
  return found;
}

// For one-dimensional tensors of bytes on the CPU. A foreach copy takes ten times as long on a norm
// layer's buffers.
void copy_bytes(const py::list& targets, const py::list& sources) {
  require_same_length(targets, sources);
  const TensorReader& reader = TensorReader::instance();
  TensorView to, from;
  for (size_t i = 0; i < targets.size(); ++i) {
    if (!reader.read(tensor_at(targets, i), to) || !reader.read(tensor_at(sources, i), from) ||
        to.device_type != TensorView::kCpu || from.device_type != TensorView::kCpu ||
        to.reach() != from.reach())
      throw py::value_error("copy_bytes takes CPU tensors of equal sizes");
    if (to.reach()) memcpy(to.address(), from.address(), to.reach());
  }
}

}  // namespace

void bind_tensor_lists(py::module_& m) {
  m.def("lists_same", lists_same);
  m.def("attributes", attributes);
  m.def("set_gradients", set_gradients);
  m.def("where_present", where_present);
  m.def("is_plain", [](py::handle t) { return TensorReader::instance().is_plain(t.ptr()); });
  m.def("has_memory", has_memory);
  m.def("all_plain", all_plain);
  m.def("storage_references", storage_references);
  m.def("any_same_address", any_same_address);
  m.def("look_up_state", look_up_state);
  m.def("unknown_leaves", unknown_leaves);
  m.def("copy_bytes", copy_bytes);
}

}  // namespace acss
