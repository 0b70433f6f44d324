// Reports each instance of some classes, the first time that one of its methods runs on this
// thread. It uses Python's profiling hook, where a Python function would double a rehearsal's time.
#include <atomic>
#include <unordered_map>

#include "python/bindings.h"
#include "python/tensor_reader.h"

namespace acss {
namespace {

class MethodWatch {
 public:
  MethodWatch(py::tuple types, py::object report)
      : types_(std::move(types)), report_(std::move(report)) {}

  void start() {
    const PyThreadState* thread = PyThreadState_Get();
    previous_ = thread->c_profilefunc;
    is_chained_ = is_chained_ || previous_;
    previous_argument_ = py::reinterpret_borrow<py::object>(thread->c_profileobj);
    PyEval_SetProfile(on_event, py::cast(this).ptr());
  }

  void stop() {
    if (PyThreadState_Get()->c_profileobj == py::cast(this).ptr())
      PyEval_SetProfile(previous_, previous_argument_.ptr());
  }

 private:
  static int on_event(PyObject* object, PyFrameObject* frame, int what, PyObject* argument) {
    if (what != PyTrace_CALL && !is_chained_) return 0;
    MethodWatch& watch = py::handle(object).cast<MethodWatch&>();
    try {
      if (what == PyTrace_CALL) watch.on_call(frame);
    } catch (py::error_already_set& error) {
      error.restore();
      return -1;
    }
    // A profiler that was already running still gets its events.
    return watch.previous_ ? watch.previous_(watch.previous_argument_.ptr(), frame, what, argument)
                           : 0;
  }

  void on_call(PyFrameObject* frame) {
    const py::object code = owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    if (passed_over_.count(code.ptr())) return;
    py::object first;
    if (reinterpret_cast<PyCodeObject*>(code.ptr())->co_argcount) {
      const py::tuple names =
          owned(PyCode_GetVarnames(reinterpret_cast<PyCodeObject*>(code.ptr())));
      const py::object locals = owned(PyFrame_GetLocals(frame));
      first = py::reinterpret_steal<py::object>(PyObject_GetItem(locals.ptr(), names[0].ptr()));
      if (!first) PyErr_Clear();  // a generator has deleted it
    }
    if (!first || !is_watched(first.ptr()))
      passed_over_.emplace(code.ptr(), code);
    else if (reported_.emplace(first.ptr(), first).second)
      report_(first);
  }

  bool is_watched(PyObject* object) const {
    for (const py::handle type : types_)
      if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.ptr()))) return true;
    return false;
  }

  py::tuple types_;
  py::object report_, previous_argument_;
  Py_tracefunc previous_ = nullptr;
  static inline std::atomic<bool> is_chained_ = false;  // whether any watch has had a previous one
  // Both hold references, so that no address is used again for another object.
  std::unordered_map<PyObject*, py::object> passed_over_, reported_;
};

}  // namespace

void bind_method_watch(py::module_& m) {
  py::class_<MethodWatch>(m, "MethodWatch")
      .def(py::init<py::tuple, py::object>())
      // Code that saves `sys.getprofile()` and sets it again needs something to call.
      .def("__call__", [](const MethodWatch&, const py::args&) {})
      .def("__enter__", &MethodWatch::start)
      .def("__exit__", [](MethodWatch& watch, const py::args&) { watch.stop(); });
}

}  // namespace acss
