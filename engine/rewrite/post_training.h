#pragma once  // Public API.

#include <cstdint>
#include <functional>

#include "absl/status/statusor.h"
#include "engine/model/engine.h"
#include "engine/rewrite/prepare.h"

// Quantization of a float model that has its state. Batch norms that were fused are folded, and
// weights get frozen int8 quantizers with a scale for each index of their first axis.
namespace qparity {

// The layers to quantize, as in a QuantizationPlan with one rule.
struct Selection {
  LayerFilter where;
  LayerFilter exclude;
};

enum class Calibration { kMinMax, kEntropy };

struct CalibrationData {
  int64_t batches = 0;
  // By input key. It must give the same batch whenever it is asked.
  std::function<TensorMap(int64_t)> batch;
};

// Gives each selected layer's input a frozen 8-bit quantizer, whose range comes from running the
// float model in eval mode: once over the batches for min-max, and twice for entropy. As in MXNet,
// the range is from 0 if no value was negative, and symmetric otherwise.
absl::StatusOr<PreparedModel> QuantizeStatically(Model model, const Selection& selection,
                                                 Calibration method, const EngineFactory& factory,
                                                 const CalibrationData& data);

// Gives each selected linear layer's input an 8-bit quantizer that takes its range from each batch.
absl::StatusOr<PreparedModel> QuantizeDynamically(Model model, const Selection& selection = {});

// Whether one of the two would accept the selection. RuleAtFault is empty for the exclusions.
absl::Status CheckSelection(const Model& model, const Selection& selection, bool dynamic);

}  // namespace qparity
