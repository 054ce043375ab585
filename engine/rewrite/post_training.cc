#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "qparity/core.h"
#include "qparity/rewrite.h"

namespace qparity {
namespace {

// MXNet's.
constexpr size_t kBins = 8001;

absl::StatusOr<PreparedModel> Select(Model model, Selection selection, bool dynamic) {
  for (const Layer& layer : model.layers) {
    if (!layer.quantizers.empty()) {
      return BadInput("layer ", layer.name, " is quantized already; start from the float model");
    }
  }
  QuantizationRule rule{std::move(selection.where)};
  QP_ASSIGN_OR_RETURN(rule.quantizers[Role::kWeight], FrozenQuantizer(-127, 127, /*axis=*/0));
  if (dynamic) {
    rule.where.ops = {ops::Linear::kType};
    QP_ASSIGN_OR_RETURN(rule.quantizers[Role::kInput],
                        MakeQuantizer({"torch.fake_quantize", {{"averaging_constant", 1.0}}}));
  } else {
    QP_ASSIGN_OR_RETURN(rule.quantizers[Role::kInput], FrozenQuantizer(0, 255));
  }
  return PrepareForQat(std::move(model), {{std::move(rule)}, std::move(selection.exclude)});
}

// The nodes that Select added for one role.
std::vector<const Node*> Added(const Graph& quantized, const Graph& plain, Role role) {
  std::vector<const Node*> nodes;
  for (const Node& node : quantized.nodes) {
    const auto* op = std::get_if<ops::Quantize>(&node.op);
    if (op != nullptr && op->role == role && plain.FindNode(node.name) == nullptr) {
      nodes.push_back(&node);
    }
  }
  return nodes;
}

// Where a quantizer's state is kept, which further calls of a layer share.
std::string HomeOf(const Node& node) { return std::string(LayerOf(node.buffers[0])); }

// A range too small to divide by holds nothing but zeros, for which any scale will do.
float ScaleFor(float reach, float levels) {
  return reach / levels >= std::numeric_limits<float>::min() ? reach / levels : 1;
}

absl::Status ScaleWeights(const Graph& quantized, const Graph& plain, Model& model) {
  for (const Node* node : Added(quantized, plain, Role::kWeight)) {
    QP_ASSIGN_OR_RETURN(const Tensor weight, KnownValue(quantized, node->inputs[0]));
    Tensor& scale = model.weights[Key(HomeOf(*node), "scale")] = Tensor(Shape{weight.shape()[0]});
    const int64_t per_channel = weight.size() / scale.size();
    for (int64_t i = 0; i < weight.size(); ++i) {
      if (!std::isfinite(weight[i])) return BadInput(node->inputs[0], " is not finite; retrain");
      scale[i / per_channel] = std::max(scale[i / per_channel], std::abs(weight[i]));
    }
    for (float& reach : scale) reach = ScaleFor(reach, 127);
  }
  return absl::OkStatus();
}

// What one quantizer would have seen.
struct Seen {
  bool negative = false;
  bool finite = true;
  // Its counts are empty in the pass that finds its reach.
  Histogram histogram;

  void Add(const ConstView& x) {
    for (const float value : x) {
      if (!std::isfinite(value)) {
        finite = false;
      } else if (!histogram.counts.empty()) {
        histogram.Add(std::clamp(value, -histogram.reach, histogram.reach));
      } else {
        negative = negative || value < 0;
        histogram.reach = std::max(histogram.reach, std::abs(value));
      }
    }
  }
};

class RangeCollector : public Tap {
 public:
  explicit RangeCollector(const std::vector<const Node*>& quantizers) {
    for (const Node* node : quantizers) readers_.emplace(node->inputs[0], &seen_[HomeOf(*node)]);
  }

  void Record(absl::string_view key, const View& value) override {
    const auto [begin, end] = readers_.equal_range(key);
    for (auto reader = begin; reader != end; ++reader) reader->second->Add(value);
  }

  absl::Status Pass(const Graph& graph, const EngineFactory& factory, const CalibrationData& data) {
    QP_ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine, factory(graph, /*seed=*/0));
    for (int64_t index = 0; index < data.batches; ++index) {
      Step step{{index, Mode::kEval}, data.batch(index)};
      for (auto& [key, tensor] : step.batch) Record(key, tensor.view());
      QP_RETURN_IF_ERROR(engine->RunStep(step, this));
    }
    return absl::OkStatus();
  }

  // By HomeOf.
  std::map<std::string, Seen>& seen() { return seen_; }

 private:
  std::map<std::string, Seen> seen_;
  std::multimap<std::string, Seen*, std::less<>> readers_;
};

}  // namespace

absl::StatusOr<PreparedModel> QuantizeStatically(Model model, const Selection& selection,
                                                 Calibration method, const EngineFactory& factory,
                                                 const CalibrationData& data) {
  if (data.batches < 1 || !data.batch) return BadInput("calibration needs 1 batch or more");
  QP_ASSIGN_OR_RETURN(model, FoldBatchNorms(std::move(model)));
  QP_ASSIGN_OR_RETURN(const Graph plain, BuildGraph(model));
  for (const Variable& each : plain.variables) {
    QP_RETURN_IF_ERROR(KnownValue(plain, each.key).status());
  }
  QP_ASSIGN_OR_RETURN(PreparedModel prepared, Select(std::move(model), selection, false));
  QP_ASSIGN_OR_RETURN(const Graph quantized, BuildGraph(prepared.model));
  QP_RETURN_IF_ERROR(ScaleWeights(quantized, plain, prepared.model));

  RangeCollector collector(Added(quantized, plain, Role::kInput));
  QP_RETURN_IF_ERROR(collector.Pass(plain, factory, data));
  if (method == Calibration::kEntropy) {
    for (auto& entry : collector.seen()) entry.second.histogram.counts.resize(kBins);
    QP_RETURN_IF_ERROR(collector.Pass(plain, factory, data));
  }
  for (const auto& [home, seen] : collector.seen()) {
    if (!seen.finite) {
      return BadInput(home, " would see a value that is not finite, so it has no range; fix the ",
                      "data or the weights, or exclude the layer");
    }
    // Without negative values half of the bins are empty, and so are half of 511 levels.
    const float reach = method == Calibration::kEntropy
                            ? ChooseByEntropy(seen.histogram, seen.negative ? 255 : 511).threshold
                            : seen.histogram.reach;
    TensorMap& weights = prepared.model.weights;
    weights[Key(home, "scale")] = Tensor::Scalar(ScaleFor(reach, seen.negative ? 127 : 255));
    weights[Key(home, "zero_point")] = Tensor::Scalar(seen.negative ? 128 : 0);
  }
  return prepared;
}

absl::StatusOr<PreparedModel> QuantizeDynamically(Model model, const Selection& selection) {
  QP_ASSIGN_OR_RETURN(model, FoldBatchNorms(std::move(model)));
  QP_ASSIGN_OR_RETURN(const Graph plain, BuildGraph(model));
  QP_ASSIGN_OR_RETURN(PreparedModel prepared, Select(std::move(model), selection, true));
  QP_ASSIGN_OR_RETURN(const Graph quantized, BuildGraph(prepared.model));
  QP_RETURN_IF_ERROR(ScaleWeights(quantized, plain, prepared.model));
  return prepared;
}

absl::Status CheckSelection(const Model& model, const Selection& selection, bool dynamic) {
  return Select(model, selection, dynamic).status();
}

}  // namespace qparity
