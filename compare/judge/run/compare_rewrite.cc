#include <algorithm>
#include <cmath>
#include <map>

#include "compare/judge/pair/engine_pair.h"
#include "compare/judge/verdict/mismatch.h"
#include "compare/oracles/referee/ops.h"
#include "qparity/compare.h"
#include "qparity/core.h"

namespace qparity {
namespace {

using referee::Array;
using referee::kEpsilon;

constexpr int kBefore = kFollower;
constexpr int kAfter = kLeader;

template <typename Type>
bool Is(const Node& node) {
  return std::holds_alternative<Type>(node.op);
}

// Every key must be in the record.
referee::Operands OperandsOf(const Node& node, const StepRecord& record) {
  referee::Operands operands{.context = record.context};
  for (const std::string& key : node.inputs) {
    const Tensor* variable = record.Find(BeforeKey(key));
    operands.inputs.emplace_back(variable != nullptr ? *variable : *record.Used(key));
  }
  for (size_t i = 0; i < node.buffers.size(); ++i) {
    operands.buffers.emplace_back(*record.Used(node.BufferRecord(i)));
  }
  return operands;
}

// The first hook that one graph runs where the other runs another, or none.
std::optional<Finding> MisplacedHook(const Graph& before, const Graph& after) {
  Both<std::vector<std::string>> hooks;
  for (const int side : {kBefore, kAfter}) {
    for (const Node& node : (side == kBefore ? before : after).nodes) {
      if (Is<ops::Hook>(node)) hooks[side].push_back(node.name);
    }
    hooks[side].emplace_back();
  }
  if (hooks[kBefore] == hooks[kAfter]) return std::nullopt;
  const auto [was, is] = std::mismatch(hooks[kBefore].begin(), hooks[kBefore].end(),
                                       hooks[kAfter].begin(), hooks[kAfter].end());
  const std::string& layer = was->empty() ? *is : *was;
  const auto named = [](const std::string& hook) { return hook.empty() ? "no more" : hook; };
  return Finding{.kind = Finding::Kind::kMissing,
                 .layer = layer,
                 .tensor = Key(layer, "calls"),
                 .detail = absl::StrCat("the next hook to run was ", named(*was), ", and is now ",
                                        named(*is))};
}

class RewriteJudge {
 public:
  RewriteJudge(const Graph& before, const Graph& after, Verdict& verdict)
      : before_(before), verdict_(verdict) {
    for (const Node& node : before.nodes) {
      if (const Node* same = after.FindNode(node.name)) {
        twins_[&node] = same;
      } else if (Is<ops::BatchNorm>(node)) {
        // It was folded, so the convolution before it now gives its value.
        const Node* conv = &node;
        while (conv != nullptr && !twins_.contains(conv)) conv = ProducerOf(*conv);
        if (conv != nullptr) twins_[&node] = twins_.extract(conv).mapped();
      }
    }
  }

  // What `before` goes on from, under its own keys.
  StepRecord ToAdopt(const StepRecord& after, const TensorMap& start) const {
    StepRecord adopted{after.context};
    for (const auto& [node, twin] : twins_) {
      if (const Tensor* value = after.Find(twin->output()))
        adopted.tensors[node->output()] = *value;
      const bool frozen = Is<ops::Quantize>(*node) && OpSettings(node->op) != OpSettings(twin->op);
      if (!frozen || std::get<ops::Quantize>(node->op).role == Role::kWeight) continue;
      // An observer that would follow this batch is held where it was frozen.
      for (size_t i = 0; i < node->buffers.size(); ++i) {
        adopted.tensors[node->BufferRecord(i)] = start.at(node->buffers[i]);
      }
    }
    return adopted;
  }

  std::optional<Finding> Judge(const Both<StepRecord>& records) {
    for (const Entry& entry : Outline(before_, Mode::kEval)) {
      const Node& node = before_.nodes[entry.node];
      const auto twin = twins_.find(&node);
      const bool is_output = entry.phase == Phase::kForward;
      if (twin == twins_.end()) {
        verdict_.elided += is_output ? 1 : 0;
        continue;
      }
      if (!is_output && (Is<ops::Quantize>(node) || twin->second->name != node.name)) continue;
      const Tensor* a = records[kBefore].Find(entry.key);
      const Tensor* b = records[kAfter].Find(is_output ? twin->second->output() : entry.key);
      const StepContext& context = records[kBefore].context;
      ++verdict_.compared;
      if (auto finding = LayoutFinding(context, entry, verdict_.sides,
                                       {a ? &a->shape() : nullptr, b ? &b->shape() : nullptr})) {
        return finding;
      }
      if (Identical(a->view(), b->view())) continue;
      Array bound(a->shape());
      if (is_output) AddBound(node, *twin->second, records, bound);
      if (const auto mismatch = FindMismatch(*a, *b, [&](int64_t i) { return bound[i]; })) {
        return ValueFinding(context, entry, a->shape(), *mismatch);
      }
    }
    return std::nullopt;
  }

 private:
  const Node* ProducerOf(const Node& node) const {
    return node.inputs.empty() ? nullptr : before_.FindNode(LayerOf(node.inputs[0]));
  }

  // Only a folded batch norm and a frozen quantizer compute in another way than they did.
  void AddBound(const Node& node, const Node& twin, const Both<StepRecord>& records, Array& bound) {
    if (Is<ops::Quantize>(node)) {
      const auto inside = referee::Inside(node, OperandsOf(node, records[kBefore]));
      if (inside.ok() && inside->active)
        AllowTies(*inside, *records[kAfter].Find(twin.output()), bound);
    } else if (twin.name != node.name) {
      const absl::StatusOr<Array> chain = ChainBound(node, records[kBefore]);
      const auto folded = referee::Forward(twin, OperandsOf(twin, records[kAfter]));
      if (!chain.ok() || !folded.ok()) return;
      // The folded weight and bias were rounded, which costs less than the sum over them does.
      for (int64_t i = 0; i < bound.size(); ++i) bound[i] = (*chain)[i] + 2 * folded->bound[i];
    }
  }

  // The bound of a batch norm's output, with the errors since the convolution carried through.
  absl::StatusOr<Array> ChainBound(const Node& node, const StepRecord& record) const {
    referee::Operands operands = OperandsOf(node, record);
    QP_ASSIGN_OR_RETURN(referee::Expected own, referee::Forward(node, operands));
    if (!Is<ops::BatchNorm>(node) && !Is<ops::FoldNorm>(node)) return own.bound;
    const Node* producer = ProducerOf(node);
    if (producer == nullptr) return own.bound;
    QP_ASSIGN_OR_RETURN(const Array carried, ChainBound(*producer, record));
    // Both ops are affine in each element.
    for (int64_t i = 0; i < carried.size(); ++i) operands.inputs[0][i] += carried[i];
    QP_ASSIGN_OR_RETURN(const referee::Expected moved, referee::Forward(node, operands));
    for (int64_t i = 0; i < carried.size(); ++i) {
      own.bound[i] += std::abs(moved.value[i] - own.value[i]);
    }
    return own.bound;
  }

  // Each of the two formulas rounds up to four times on its way to the axis of levels, or from it.
  void AllowTies(const referee::Rounding& inside, const Tensor& after, Array& bound) {
    for (int64_t i = 0; i < bound.size(); ++i) {
      const double position = inside.position[i];
      const double slack = 4 * kEpsilon * (inside.highest[i] - inside.lowest[i]);
      const bool tie = std::abs(position - std::floor(position) - 0.5) <= slack;
      bound[i] = (slack + (tie ? 1 : 0)) * inside.spacing[i];
      if (tie && std::abs(inside.output.value[i] - after[i]) > inside.spacing[i] / 2) {
        ++verdict_.near_ties;
      }
    }
  }

  const Graph& before_;
  Verdict& verdict_;
  // For a node of `before`: the node of `after` that gives its value.
  std::map<const Node*, const Node*> twins_;
};

}  // namespace

absl::StatusOr<Verdict> CompareRewrite(const Graph& before, const Graph& after,
                                       const EngineFactory& factory, const Steps& steps) {
  Verdict verdict{.sides = {"before", "after"}, .first = MisplacedHook(before, after)};
  RewriteJudge judge(before, after, verdict);
  while (verdict.steps < steps.count && !verdict.first) {
    const Step step = steps.at(verdict.steps);
    QP_ASSIGN_OR_RETURN(const std::unique_ptr<Engine> old, factory(before, step.context.seed));
    QP_ASSIGN_OR_RETURN(const std::unique_ptr<Engine> fresh, factory(after, step.context.seed));
    if (!old->Elided(step.context.mode).empty() || !fresh->Elided(step.context.mode).empty()) {
      return BadInput("a rewrite is checked on every tensor; use an engine that elides none");
    }
    Both<StepRecord> records;
    QP_ASSIGN_OR_RETURN(records[kAfter], At("after", RecordStep(*fresh, step)));
    const StepRecord adopted = judge.ToAdopt(records[kAfter], old->ExportState());
    QP_ASSIGN_OR_RETURN(records[kBefore], At("before", RecordStep(*old, step, &adopted)));
    verdict.first = judge.Judge(records);
    if (verdict.first) verdict.first->step = verdict.steps;
    ++verdict.steps;
  }
  if (verdict.first) verdict.first->explanation = "the rewrite changed what the model computes";
  verdict.Conclude();
  return verdict;
}

}  // namespace qparity
