// Notes what dicts, lists and sets hold, so that a probe can tell which of a model's attributes an
// evaluation changed. A model has thousands, and nearly none change.
#include <vector>

#include "python/bindings.h"

#ifndef PyAnyDict_Check  // a GPU machine's Python may be older than frozendict
#define PyAnyDict_Check PyDict_Check
#endif

namespace acss {
namespace {

namespace py = pybind11;

constexpr int kMaxDepth = 4;  // which also ends a container that holds itself

py::handle deque_type;  // set on import, and never released

// Visits a dict's keys and values in turn, or another container's items.
template <class Visitor>
void for_each_item(PyObject* container, Visitor&& visit) {
  if (PyAnyDict_Check(container)) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(container, &at, &key, &value);) visit(key), visit(value);
  } else {
    for (const py::handle item : py::handle(container)) visit(item.ptr());
  }
}

class Contents {
 public:
  // Containers inside the given ones are noted too, if they have at most `longest` items and are
  // not under one of the `shallow_keys` of a given dict.
  Contents(Py_ssize_t longest, py::frozenset shallow_keys)
      : longest_(longest), shallow_keys_(std::move(shallow_keys)) {}

  void add(const py::list& containers) {
    for (const py::handle container : containers) note(container.ptr(), 0);
  }

  // (container, what it held) for each one that holds something else now, oldest note first.
  py::list changes() const {
    py::list changed;
    for (const Note& note : notes_) {
      size_t at = note.begin;
      bool is_same = true;
      if (note.begin != note.end || !is_empty_dict(note.container.ptr()))
        for_each_item(note.container.ptr(), [&](PyObject* item) {
          is_same = is_same && at < note.end && items_[at++].ptr() == item;
        });
      if (is_same && at == note.end) continue;
      py::list held;
      for (at = note.begin; at < note.end; ++at) held.append(items_[at]);
      changed.append(py::make_tuple(note.container, held));
    }
    return changed;
  }

 private:
  struct Note {
    py::object container;
    size_t begin, end;
  };

  static bool is_empty_dict(PyObject* object) {
    return PyDict_Check(object) && !PyDict_GET_SIZE(object);
  }

  // Of a container that is worth noting, or else -1. A tuple or a frozendict never changes,
  // but what it holds can.
  Py_ssize_t length(PyObject* object) const {
    if (PyAnyDict_Check(object)) return PyDict_GET_SIZE(object);
    if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) return Py_SIZE(object);
    if (Py_IS_TYPE(object, &PySet_Type)) return PySet_GET_SIZE(object);
    return py::type::handle_of(object).is(deque_type) ? PyObject_Length(object) : -1;
  }

  void note(PyObject* container, int depth) {
    const size_t begin = items_.size();
    if (length(container) != 0)
      for_each_item(container, [&](PyObject* item) {
        items_.push_back(py::reinterpret_borrow<py::object>(item));
      });
    const size_t end = items_.size();
    const bool is_dict = PyAnyDict_Check(container);
    if (is_dict ? PyDict_Check(container) : !PyTuple_Check(container))
      notes_.push_back({py::reinterpret_borrow<py::object>(container), begin, end});
    if (depth == kMaxDepth) return;
    for (size_t at = begin + is_dict; at < end; at += 1 + is_dict) {
      if (is_dict && depth == 0 && PySet_Contains(shallow_keys_.ptr(), items_[at - 1].ptr()))
        continue;
      PyObject* item = items_[at].ptr();
      if (const Py_ssize_t size = length(item); size >= 0 && size <= longest_)
        note(item, depth + 1);
    }
  }

  Py_ssize_t longest_;
  py::frozenset shallow_keys_;
  std::vector<Note> notes_;
  std::vector<py::object> items_;
};

}  // namespace

void bind_contents(py::module_& m) {
  deque_type = py::object(py::module_::import("collections").attr("deque")).release();
  py::class_<Contents>(m, "Contents")
      .def(py::init<Py_ssize_t, py::frozenset>())
      .def("add", &Contents::add)
      .def("changes", &Contents::changes);
}

}  // namespace acss
