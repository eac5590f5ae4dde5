// Shared by the files that define the Python module.
#pragma once

#include <exception>

#include "paddle/utils/pybind.h"

namespace pm::binding {

// pybind11's guard is unsafe here. Reacquiring the GIL ends a daemon thread if Python is exiting,
// and doing that inside a destructor would abort the process.
template <class Work>
void without_gil(const Work& work) {
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (error && PyErr_Occurred()) throw py::error_already_set();  // from a communicator's callback
  if (error) std::rethrow_exception(error);
}

// Has a GPU's kernel variants chosen, unless they have been. The caller must hold the GIL.
void prepare_device(const Tensor& on_device);

void define_device_functions(py::module_& module);
void define_communicators(py::module_& module);

}  // namespace pm::binding
