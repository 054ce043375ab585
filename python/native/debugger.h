#pragma once

#include <nanobind/nanobind.h>

namespace qparity::python {

// The debugger of the command, for Result.debug.
void BindDebugger(nanobind::module_& m);

}  // namespace qparity::python
