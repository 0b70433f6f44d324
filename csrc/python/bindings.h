// The parts of the Python module.
#pragma once

#include <pybind11/pybind11.h>

namespace acss {

void bind_layouts(pybind11::module_& m);
void bind_tensor_lists(pybind11::module_& m);
void bind_contents(pybind11::module_& m);
void bind_call_filter(pybind11::module_& m);

}  // namespace acss
