// Every name that the manual shows, but for the matchers of gtest.h.
#pragma once

#include "qparity/compare.h"
#include "qparity/core.h"
#include "qparity/eager.h"
#include "qparity/kernels.h"
#include "qparity/model.h"
#include "qparity/onnx.h"
#include "qparity/ops.h"
#include "qparity/quantizer.h"
#include "qparity/rewrite.h"
#include "qparity/scenario.h"
#include "qparity/static.h"
