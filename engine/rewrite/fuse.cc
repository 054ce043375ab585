#include <cmath>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "qparity/core.h"
#include "qparity/rewrite.h"

namespace qparity {
namespace {

template <typename Type>
bool Is(const Layer& layer) {
  return std::holds_alternative<Type>(layer.op);
}

bool Reads(const Layer& layer, const Layer& source) {
  return absl::c_linear_search(layer.inputs, source.name);
}

// The layer that could be fused onto `last`; null if there is none.
Layer* Follower(Model& model, const Layer& last) {
  if (Is<ops::Relu>(last)) return nullptr;
  for (Layer& layer : model.layers) {
    const bool fits = Is<ops::Relu>(layer) || (Is<ops::BatchNorm>(layer) && Is<ops::Conv2d>(last));
    if (fits && Reads(layer, last)) return &layer;
  }
  return nullptr;
}

const LayerHook* HookAt(const Layer& layer, When when) {
  const auto found =
      absl::c_find_if(layer.hooks, [&](const LayerHook& each) { return each.when == when; });
  return found == layer.hooks.end() ? nullptr : &*found;
}

// Why `next` cannot be fused onto `last`; empty if it can.
std::string Obstacle(const Model& model, const Layer& last, const Layer& next) {
  for (const auto& [layer, when] : {std::pair(&last, When::kPost), std::pair(&next, When::kPre)}) {
    if (const LayerHook* hook = HookAt(*layer, when)) {
      return absl::StrCat("the hook ", layer->name, ".", WhenName(when), ".", hook->name,
                          " sits between them");
    }
  }
  if (last.quantizers.contains(Role::kOutput) || next.quantizers.contains(Role::kInput)) {
    return "a quantizer sits between them; fuse before preparing";
  }
  if (last.name == model.output || last.name == model.loss) {
    return last.name + " is a result of the model";
  }
  const bool folds = Is<ops::BatchNorm>(next);
  for (const Layer& other : model.layers) {
    if (&other != &next && Reads(other, last)) {
      return absl::StrCat(other.name, " also reads ", last.name);
    }
    for (const Layer* member : {&last, &next}) {
      if (!member->shares.empty() || other.shares == member->name) {
        return member->name + " is called more than once";
      }
      if (folds && (!member->tied_to.empty() || other.tied_to == member->name)) {
        return absl::StrCat("the weight of ", member->name, " is tied to another");
      }
    }
  }
  if (!folds) return "";
  if (last.quantizers.contains(Role::kWeight) || next.quantizers.contains(Role::kWeight)) {
    return "a weight is quantized already; fuse before preparing";
  }
  return next.mode == Mode::kTrain ? next.name + " never uses its running statistics" : "";
}

void FuseOnto(Model& model, const Layer& head, std::vector<FusionDecision>& decisions) {
  FusionDecision fused{{head.name}};
  FusionDecision declined;
  const Layer* last = &head;
  while (Layer* next = Follower(model, *last)) {
    if (next->fusion == Fusion::kNone) {
      declined = {{last->name, next->name}, Obstacle(model, *last, *next)};
      if (!declined.declined.empty()) break;
      next->fusion = Fusion::kJoined;
    }
    fused.layers.push_back(next->name);
    last = next;
  }
  if (fused.layers.size() > 1) decisions.push_back(std::move(fused));
  if (!declined.declined.empty()) decisions.push_back(std::move(declined));
}

// The weight is scaled in the arithmetic of ops::FoldNorm, so that it lands on the levels that it
// was trained on.
absl::Status Fold(const Graph& graph, Layer& conv, Layer& norm, Model& model) {
  QP_ASSIGN_OR_RETURN(Tensor weight, KnownValue(graph, Key(conv.name, "weight")));
  QP_ASSIGN_OR_RETURN(const Tensor gamma, KnownValue(graph, Key(norm.name, "weight")));
  QP_ASSIGN_OR_RETURN(const Tensor beta, KnownValue(graph, Key(norm.name, "bias")));
  QP_ASSIGN_OR_RETURN(const Tensor mean, KnownValue(graph, Key(norm.name, "running_mean")));
  QP_ASSIGN_OR_RETURN(const Tensor variance, KnownValue(graph, Key(norm.name, "running_var")));
  Tensor bias(gamma.shape());
  if (std::exchange(std::get<ops::Conv2d>(conv.op).bias, true)) {
    QP_ASSIGN_OR_RETURN(bias, KnownValue(graph, Key(conv.name, "bias")));
  }
  const auto eps = static_cast<float>(std::get<ops::BatchNorm>(norm.op).eps);
  const int64_t per_channel = weight.size() / bias.size();
  for (int64_t c = 0; c < bias.size(); ++c) {
    const float factor = gamma[c] / std::sqrt(variance[c] + eps);
    for (int64_t i = 0; i < per_channel; ++i) weight[c * per_channel + i] *= factor;
    bias[c] = static_cast<float>((static_cast<double>(bias[c]) - mean[c]) * factor + beta[c]);
  }
  ForgetState(model, norm.name);
  model.weights[Key(conv.name, "weight")] = std::move(weight);
  model.weights[Key(conv.name, "bias")] = std::move(bias);
  norm.fusion = Fusion::kFolded;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<FusedModel> Fuse(Model model, FuseFor purpose) {
  QP_RETURN_IF_ERROR(BuildGraph(model).status());
  std::vector<FusionDecision> decisions;
  for (const Layer& layer : model.layers) {
    if (Is<ops::Conv2d>(layer) || Is<ops::Linear>(layer)) FuseOnto(model, layer, decisions);
  }
  if (purpose == FuseFor::kInference) {
    QP_ASSIGN_OR_RETURN(model, FoldBatchNorms(std::move(model)));
  }
  return FusedModel{std::move(model), std::move(decisions)};
}

absl::StatusOr<Model> FoldBatchNorms(Model model) {
  QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(model));
  for (Layer& norm : model.layers) {
    if (norm.fusion != Fusion::kJoined || !Is<ops::BatchNorm>(norm)) continue;
    for (Layer& conv : model.layers) {
      if (!Reads(norm, conv) || !Is<ops::Conv2d>(conv)) continue;
      QP_RETURN_IF_ERROR(Fold(graph, conv, norm, model));
    }
  }
  return model;
}

std::string FusionsText(const std::vector<FusionDecision>& decisions) {
  std::string text;
  for (const FusionDecision& each : decisions) {
    absl::StrAppend(&text, absl::StrJoin(each.layers, " + "),
                    each.declined.empty() ? ": fused" : ": not fused, as ", each.declined, "\n");
  }
  return text;
}

}  // namespace qparity
