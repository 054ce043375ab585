// Rewrites, which take a model and return one; see docs/cpp.md.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "qparity/model.h"

// ---- Hooks ----

namespace qparity {

// Names a hook. Every rewrite keeps it valid, as none renames a layer.
struct HookHandle {
  std::string layer;
  When when = When::kPost;
  std::string name;
};

// The hook runs after those that are there already. An error changes nothing.
absl::StatusOr<HookHandle> AddHook(Model& model, const std::string& layer, LayerHook hook);

// Fails if the hook is not there.
absl::Status RemoveHook(Model& model, const HookHandle& handle);

// ---- State ----

// Model::weights carries a model's state from an engine through a rewrite to the next engine.

// Takes the model's variables from Engine::ExportState or InitialState, and leaves out the
// optimizer's slots. Fails if one is missing.
absl::StatusOr<Model> WithState(Model model, const TensorMap& state);

// A variable's start value. Fails if that is still to be drawn from a seed.
absl::StatusOr<Tensor> KnownValue(const Graph& graph, absl::string_view key);

// Removes the start values of one layer of the graph, such as "fc.input_quant".
void ForgetState(Model& model, absl::string_view layer);

// ---- Fusing ----

enum class FuseFor {
  // A batch norm goes on training, and the weight quantizer will see the folded weight.
  kTraining,
  // A batch norm is folded into the convolution's weight and bias.
  kInference,
};

struct FusionDecision {
  std::vector<std::string> layers;
  // Why they stay apart; empty if they were fused.
  std::string declined;
};

struct FusedModel {
  Model model;
  std::vector<FusionDecision> decisions;
};

// Fuses each conv2d + batch_norm, conv2d + batch_norm + relu, conv2d + relu and linear + relu.
// Every layer keeps its name, attributes and hooks. For inference the model needs its state.
absl::StatusOr<FusedModel> Fuse(Model model, FuseFor purpose);

// Folds the batch norms that were fused for training. The model needs its state.
absl::StatusOr<Model> FoldBatchNorms(Model model);

// One line for each decision.
std::string FusionsText(const std::vector<FusionDecision>& decisions);

// ---- Preparing for QAT ----

struct LayerFilter {
  // Patterns with `*` and `?`. One that matches "stage1" also matches "stage1.conv".
  std::vector<std::string> layers;
  // Op types: "conv2d".
  std::vector<std::string> ops;
};

// Gives quantizers to the layers that match both lists; an empty list matches every layer. Only
// convolutions, linear layers, matrix products and embeddings have a quantized form. Any other
// layer is reached only by its exact name or by its op type.
struct QuantizationRule {
  LayerFilter where;
  // Null undoes an earlier rule for that role.
  std::map<Role, QuantizerPtr> quantizers;
};

struct QuantizationPlan {
  // Role by role, a later rule beats an earlier one, and a layer's own quantizer beats them all.
  std::vector<QuantizationRule> rules;
  // Layers that match either list stay in float, whatever else is said of them.
  LayerFilter exclude;
};

// What became of one layer.
struct LayerDecision {
  std::string layer;
  std::string op;
  // Empty if it was left in float.
  std::map<Role, QuantizerSpec> quantizers;
  // "rule 2", "excluded by \"fc*\"", "relu has no quantized form"
  std::string reason;
};

struct PreparedModel {
  Model model;
  std::vector<LayerDecision> decisions;
};

// Prepares a model for quantization-aware training, keeping names and weights. A layer's own null
// quantizer keeps that role in float, and calls that share a layer follow it. A name, an op type
// or a rule that matches nothing is an error. Fused layers are quantized, or excluded, as one.
absl::StatusOr<PreparedModel> PrepareForQat(Model model, const QuantizationPlan& plan);

// The index of the rule that an error of PrepareForQat is about; none for the exclusions.
// SettingAtFault gives the part: "layers", "ops" or a role.
std::optional<size_t> RuleAtFault(const absl::Status& status);

// One line for each layer.
std::string DecisionsText(const std::vector<LayerDecision>& decisions);

// ---- Converting ----

// Makes a quantized model with its state into one for inference. Fused batch norms are folded,
// quantizers are frozen, those that only observe are dropped, and weights are put on their levels.
// Hooks stay, and so does a quantizer that no fixed scale can replace. `step` is the number of the
// step that would come next, which decides whether a quantizer with a schedule is on.
absl::StatusOr<PreparedModel> Convert(Model model, int64_t step = 0);

// Replaces each weight that only a frozen quantizer reads by what that quantizer makes of it.
absl::StatusOr<Model> QuantizeParameters(Model model);

// A quantizer that never observes. Its state is `scale` and `zero_point`: one of each, or one for
// each index along `axis`.
absl::StatusOr<QuantizerPtr> FrozenQuantizer(int64_t lowest, int64_t highest,
                                             std::optional<int64_t> axis = std::nullopt);
bool IsFrozen(const Quantizer& quantizer);

// ---- Quantizing after training ----

// Quantization of a float model that has its state. Batch norms that were fused are folded, and
// weights get frozen int8 quantizers with a scale for each index of their first axis.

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

// An odd number of equal bins from -reach to reach.
struct Histogram {
  float reach = 0;
  std::vector<int64_t> counts;

  // `value` must lie within the reach.
  void Add(float value);
};

struct EntropyChoice {
  float threshold = 0;
  float divergence = 0;
};

// The clip that loses least information, by Kullback-Leibler divergence, when the bins within it
// are merged into `levels`, which is odd and at most their number. It equals MXNet's
// calibrate_entropy, and so keeps that op's float32 sums and its treatment of the end bins.
EntropyChoice ChooseByEntropy(const Histogram& histogram, int64_t levels);

}  // namespace qparity
