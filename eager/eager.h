#pragma once  // Public API.

// The define-by-run library; see docs/eager.md.
#include "eager/autograd/runtime.h"
#include "eager/autograd/variable.h"
#include "eager/nn/layers.h"
#include "eager/nn/module.h"
#include "eager/nn/trace.h"
#include "eager/ops/functions.h"
#include "eager/optim/optimizer.h"
