#include "tests/support/finite_differences.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/match.h"
#include "compare/oracles/referee/ops.h"
#include "engine/model/gradient_keys.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using referee::Array;

class Float64Model {
 public:
  Float64Model(const Graph& graph, const StepRecord& record) : graph_(graph), record_(record) {
    for (const ModelInput& input : graph.inputs) {
      values_[InputKey(input.name)] = Recorded(InputKey(input.name));
    }
    for (const Variable& variable : graph.variables) {
      values_[variable.key] = Recorded(BeforeKey(variable.key));
    }
  }

  Array& value(const std::string& key) { return values_.at(key); }

  double Loss() {
    for (const Node& node : graph_.nodes) {
      const bool needed =
          node.output() == graph_.loss || gradients_.Total(node.output()) != nullptr;
      if (!needed && values_.contains(node.output())) continue;
      referee::Operands operands{.context = record_.context};
      for (const std::string& key : node.inputs) operands.inputs.push_back(values_.at(key));
      for (size_t i = 0; i < node.buffers.size(); ++i) {
        operands.buffers.push_back(Recorded(node.BufferRecord(i)));
      }
      values_[node.output()] = std::holds_alternative<ops::Quantize>(node.op)
                                   ? Surrogate(node, operands.inputs)
                                   : Must(referee::Forward(node, operands)).value;
    }
    return values_.at(graph_.loss)[0];
  }

 private:
  // A parameter as the step found it, and anything else as the step made it.
  Array Base(const std::string& key) const {
    return Recorded(graph_.FindVariable(key) != nullptr ? BeforeKey(key) : key);
  }
  Array Recorded(const std::string& key) const { return Array(record_.tensors.at(key)); }

  // Real rounding has no slope, so this keeps each element's rounding residual (in levels), and
  // whether it was clipped, as they were in the record. Paddle's gradient ignores the clip.
  Array Surrogate(const Node& node, const std::vector<Array>& inputs) const {
    const std::string kind = std::get<ops::Quantize>(node.op).quantizer->spec().kind;
    const Array x0 = Base(node.inputs[0]);
    const Array y0 = Recorded(node.output());
    Array y = inputs[0];
    if (absl::StartsWith(kind, "paddle.")) {
      for (int64_t i = 0; i < y.size(); ++i) y[i] += y0[i] - x0[i];
      return y;
    }
    const bool learned = inputs.size() > 1;
    const double scale0 = (learned ? Base(node.inputs[1]) : Recorded(Key(node.name, "scale")))[0];
    const double scale = learned ? inputs[1][0] : scale0;
    const double shift = learned ? inputs[2][0] - Base(node.inputs[2])[0] : 0;
    for (int64_t i = 0; i < y.size(); ++i) {
      const double residual = (y0[i] - x0[i]) / scale0;
      y[i] = std::abs(residual) <= 0.5 ? y[i] + residual * scale : (y0[i] / scale0 - shift) * scale;
    }
    return y;
  }

  const Graph& graph_;
  const StepRecord& record_;
  GradientKeys gradients_{graph_};
  std::map<std::string, Array> values_;
};

}  // namespace

Array CentralDifferences(Array& x, const std::function<double()>& f) {
  constexpr double kStep = 1e-6;
  Array gradient(x.shape);
  for (int64_t i = 0; i < x.size(); ++i) {
    const double base = x[i];
    x[i] = base + kStep;
    const double above = f();
    x[i] = base - kStep;
    gradient[i] = (above - f()) / (2 * kStep);
    x[i] = base;
  }
  return gradient;
}

std::string GradientErrors(const Graph& graph, const StepRecord& record) {
  Float64Model model(graph, record);
  std::map<std::string, Array> gradients;
  double largest = 0;
  for (const Variable* parameter : TrainedParameters(graph)) {
    const Array& gradient = gradients[parameter->key + ".grad"] =
        CentralDifferences(model.value(parameter->key), [&] { return model.Loss(); });
    for (const double value : gradient.values) largest = std::max(largest, std::abs(value));
  }
  if (largest == 0) return "every gradient is zero, so nothing was checked";
  // The record went through a few float32 ops, each of which errs by about 1e-7 of its operands.
  const double tolerance = 1e-5 * largest;
  std::string errors;
  for (const auto& [key, wanted] : gradients) {
    const Tensor& found = record.tensors.at(key);
    for (int64_t i = 0; i < wanted.size(); ++i) {
      if (std::abs(found[i] - wanted[i]) <= tolerance) continue;
      absl::StrAppend(&errors, key, "[", i, "] is ", found[i], ", not ", wanted[i], "\n");
      break;
    }
  }
  return errors;
}

}  // namespace qparity::testing
