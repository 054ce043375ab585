#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "qparity/static.h"

// The primitives that have no shared kernel. qparity/static.h says what each does.
namespace qparity::compiled {

void RunMax(const prim::Max& op, const ConstView& x, const View& y);

// `scratch` and `winners` each have room for one image of dy.
void RunMaxPoolGradient(const prim::Pooling& op, const ConstView& dy, const ConstView& x,
                        const View& dx, float* scratch, int32_t* winners);
void RunAvgPoolGradient(const prim::Pooling& op, const ConstView& dy, const View& dx);

absl::Status RunCheckIndices(const prim::CheckIndices& op, const ConstView& indices);
void RunGather(const prim::Gather& op, const ConstView& table, const ConstView& indices,
               const View& y);
void RunScatter(const prim::Scatter& op, const ConstView& dy, const ConstView& indices,
                const View& table);

void RunDropoutMask(const prim::DropoutMask& op, const StepContext& context, const View& mask);

}  // namespace qparity::compiled
