// The callbacks for `sys.monitoring`, which hand a few calls on to the listeners: see
// acss/probe/call_events.py. In Python they would be slow, and torch.compile would compile them.
#include "python/bindings.h"
#include "python/tensor_reader.h"

namespace acss {
namespace {

py::object id_of(py::handle object) { return owned(PyLong_FromVoidPtr(object.ptr())); }

py::handle running_frame() { return reinterpret_cast<PyObject*>(PyEval_GetFrame()); }

// Null if the running function has none.
py::object first_argument(py::handle code_object) {
  auto* code = reinterpret_cast<PyCodeObject*>(code_object.ptr());
  if (!code->co_argcount) return {};
  const py::tuple names = owned(PyCode_GetVarnames(code));
  PyObject* first = PyFrame_GetVar(PyEval_GetFrame(), names[0].ptr());
  if (!first) PyErr_Clear();  // another tool has deleted it
  return py::reinterpret_steal<py::object>(first);
}

struct CallFilter {
  py::tuple types;
  py::object compiled_entry, disabled_entry, backward_entry;
  py::dict compiled_codes;
  py::object thread;
  py::list border_listeners;
  py::object disable;
  py::str listeners_name = "listeners", ignored_name = "ignored";

  py::object on_start(py::handle code, py::handle) const {
    if (code.is(compiled_entry)) return tell(border_listeners, "enter_compiled");
    if (code.is(disabled_entry)) return tell(border_listeners, "enter_disabled");
    if (code.is(backward_entry)) return tell(listeners(), "start_backward");
    if (compiled_codes.contains(id_of(code))) return tell(listeners(), "run_compiled");
    const py::object first = first_argument(code);
    if (!first || !is_watched(first)) return disable;  // Python will not report this code again
    for (const py::handle listener : listeners())
      if (!py::dict(listener.attr(ignored_name)).contains(id_of(first)))
        listener.attr("use")(first);
    return py::none();
  }

  void on_end(py::handle code, py::handle, py::handle) const {
    if (code.is(compiled_entry) || code.is(disabled_entry)) tell(border_listeners, "leave");
  }

  py::tuple listeners() const { return py::object(thread.attr(listeners_name)); }

  // A list becomes a tuple here, so another thread may change it meanwhile.
  static py::none tell(const py::tuple& listeners, const char* event) {
    for (const py::handle listener : listeners) listener.attr(event)(running_frame());
    return {};
  }

  bool is_watched(py::handle object) const {
    for (const py::handle type : types)
      if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())))
        return true;
    return false;
  }
};

}  // namespace

void bind_call_filter(py::module_& m) {
  py::class_<CallFilter>(m, "CallFilter")
      .def(py::init<py::tuple, py::object, py::object, py::object, py::dict, py::object, py::list,
                    py::object>())
      .def("on_start", &CallFilter::on_start)
      .def("on_end", &CallFilter::on_end);
}

}  // namespace acss
