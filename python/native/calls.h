#pragma once

#include <nanobind/nanobind.h>

namespace qparity::python {

// The judge of single calls, and what a finding and a verdict say of them.
void BindCalls(nanobind::module_& m);

}  // namespace qparity::python
