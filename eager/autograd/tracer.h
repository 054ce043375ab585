#pragma once

#include <map>
#include <string>
#include <vector>

#include "qparity/eager.h"
#include "qparity/model.h"

namespace qparity::eager {

// Writes down the calls of one forward pass as a Model. While it lives it is its runtime's tracer,
// and ops compute nothing: their results have a shape alone. See eager::Trace.
class Tracer {
 public:
  explicit Tracer(Runtime& runtime);
  // From then on the pass's variables hold an error.
  ~Tracer();
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;

  Variable Input(const ModelInput& input, int64_t batch_size);
  // For a call whose operands fit its op.
  Variable Record(const Call& call, const std::string& name, const Shape& output);
  // Gives the layer that was just recorded what the module `owner` holds beside its op.
  void Dress(const std::string& owner, std::map<Role, QuantizerPtr> quantizers,
             std::vector<LayerHook> hooks, const std::vector<Variable>& variables);
  // Fails the trace, whatever the caller does with the error that it returns.
  absl::Status Refuse(const absl::Status& why);

  // Each layer's `mode` is the one that it was called in. `loss` may be null.
  absl::StatusOr<Model> Finish(const Variable& output, const Variable* loss);

 private:
  using Identity = const VariableState*;

  Variable Placeholder(const std::string& name, const std::string& key, const Shape& shape);
  absl::Status AddLayer(const Call& call, const std::string& name);
  // The layer or input that gives a value; a variable from outside gets a layer of its own.
  absl::StatusOr<std::string> SourceOf(const Variable& variable);
  absl::Status BindVariables(const Call& call, Layer& layer);
  absl::Status CheckOwnValue(const Variable& variable) const;

  Runtime& runtime_;
  absl::Status status_;
  Model model_;
  // Every variable that has been met, so that no other can take its address.
  std::vector<Variable> made_;
  std::vector<Variable> met_;
  std::map<Identity, std::string> sources_;
  // The key under which the model holds a parameter or a buffer.
  std::map<Identity, std::string> keys_;
};

// OK unless the variable's runtime is tracing. `action` is what was tried: "reads".
absl::Status RefuseInTrace(const Variable& variable, const char* action);

}  // namespace qparity::eager
