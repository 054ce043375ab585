#pragma once

#include <nanobind/nanobind.h>

namespace qparity::python {

// What tells a quantizer's low-bit format from its inputs and outputs.
void BindFormats(nanobind::module_& m);

}  // namespace qparity::python
