#include "compare/oracles/referee/ops.h"

#include <utility>

#include "compare/oracles/ops/rules.h"
#include "engine/core/overloaded.h"
#include "qparity/core.h"

namespace qparity::referee {
namespace {

absl::Status CheckShape(absl::string_view what, const Shape& found, const Shape& wanted) {
  if (found == wanted) return absl::OkStatus();
  return BadInput(what, " is ", ShapeText(found), " where ", ShapeText(wanted), " is needed");
}

absl::Status CheckVariables(absl::Span<const Array> found, const std::vector<VariableSpec>& specs) {
  if (found.size() != specs.size()) {
    return BadInput("it has ", found.size(), " variables where its op needs ", specs.size());
  }
  for (size_t i = 0; i < found.size(); ++i) {
    QP_RETURN_IF_ERROR(CheckShape("its " + specs[i].name, found[i].shape, specs[i].shape));
  }
  return absl::OkStatus();
}

absl::Status CheckIndices(const char* noun, const Array& indices, int64_t count) {
  for (const double index : indices.values) {
    if (index >= 0 && index < static_cast<double>(count) && index == std::floor(index)) continue;
    return BadInput("the ", noun, " ", index, " is not a whole number from 0 to ", count - 1);
  }
  return absl::OkStatus();
}

absl::StatusOr<Shape> CheckOperands(const Node& node, const Operands& operands) {
  const auto inputs = absl::MakeConstSpan(operands.inputs);
  std::vector<Shape> shapes;
  for (const Array& input : inputs.subspan(0, node.data_inputs)) shapes.push_back(input.shape);
  QP_ASSIGN_OR_RETURN(const Signature signature, SignatureOf(node.op, shapes));
  QP_RETURN_IF_ERROR(CheckVariables(inputs.subspan(shapes.size()), signature.parameters));
  QP_RETURN_IF_ERROR(CheckVariables(operands.buffers, signature.buffers));
  if (const auto* embedding = std::get_if<ops::Embedding>(&node.op)) {
    QP_RETURN_IF_ERROR(CheckIndices("id", inputs[0], embedding->count));
  }
  if (std::holds_alternative<ops::CrossEntropy>(node.op)) {
    QP_RETURN_IF_ERROR(CheckIndices("label", inputs[1], shapes[0].back()));
  }
  return signature.output;
}

absl::StatusOr<Call> CheckedCall(const Node& node, const Operands& operands) {
  QP_ASSIGN_OR_RETURN(Shape output, OutputShape(node, operands));
  return Call{node.name, operands.inputs, operands.buffers, node.ContextIn(operands.context),
              std::move(output)};
}

QuantizerOperands ForQuantizer(const Call& call) {
  return {call.x(), call.buffers, {call.inputs.begin() + 1, call.inputs.end()}, call.context};
}

absl::StatusOr<Rule> QuantizerRule(const ops::Quantize& op, const Call& call) {
  QP_ASSIGN_OR_RETURN(const std::shared_ptr<QuantizerFormula> formula,
                      FormulaFor(op.quantizer->spec()));
  return Rule{[&, formula] { return formula->Apply(ForQuantizer(call)).output; },
              [&, formula](const Array& dy, int port) {
                return std::move(formula->Gradients(op.role, ForQuantizer(call), dy)[port]);
              },
              [&, formula] { return formula->Observe(ForQuantizer(call)); }};
}

absl::StatusOr<Rule> RuleOf(const Op& op, const Call& call) {
  return std::visit(
      Overloaded{[&](const ops::Quantize& each) { return QuantizerRule(each, call); },
                 [&](const auto& each) -> absl::StatusOr<Rule> { return RuleFor(each, call); }},
      op);
}

}  // namespace

absl::StatusOr<Shape> OutputShape(const Node& node, const Operands& operands) {
  return At("layer " + node.name, CheckOperands(node, operands));
}

absl::StatusOr<std::vector<Expected>> Observe(const Node& node, const Operands& operands) {
  QP_ASSIGN_OR_RETURN(const Call call, CheckedCall(node, operands));
  if (call.buffers.empty()) return std::vector<Expected>();
  QP_ASSIGN_OR_RETURN(const Rule rule, RuleOf(node.op, call));
  return rule.observe();
}

absl::StatusOr<Expected> Forward(const Node& node, const Operands& operands) {
  QP_ASSIGN_OR_RETURN(const Call call, CheckedCall(node, operands));
  QP_ASSIGN_OR_RETURN(const Rule rule, RuleOf(node.op, call));
  return rule.forward();
}

absl::StatusOr<Expected> Backward(const Node& node, const Operands& operands, const Array& dy,
                                  int port) {
  QP_ASSIGN_OR_RETURN(const Call call, CheckedCall(node, operands));
  if (port < 0 || port >= std::ssize(call.inputs) || !IsDifferentiable(node.op, port)) {
    return BadInput("layer ", node.name, ": operand ", port, " takes no gradient");
  }
  QP_RETURN_IF_ERROR(
      At("layer " + node.name, CheckShape("its output's gradient", dy.shape, call.output)));
  QP_ASSIGN_OR_RETURN(const Rule rule, RuleOf(node.op, call));
  return rule.backward(dy, port);
}

absl::StatusOr<Rounding> Inside(const Node& node, const Operands& operands) {
  const auto* op = std::get_if<ops::Quantize>(&node.op);
  if (op == nullptr) return BadInput("layer ", node.name, " is not a quantizer");
  QP_ASSIGN_OR_RETURN(const Call call, CheckedCall(node, operands));
  QP_ASSIGN_OR_RETURN(const auto formula, FormulaFor(op->quantizer->spec()));
  return formula->Apply(ForQuantizer(call));
}

absl::StatusOr<Expected> SumOfParts(const std::vector<Array>& parts) {
  if (parts.empty()) return BadInput("a gradient needs at least one part");
  for (const Array& part : parts) {
    QP_RETURN_IF_ERROR(CheckShape("a part of the gradient", part.shape, parts[0].shape));
  }
  return Tabulate(parts[0].shape, [&](int64_t i) {
    Sum sum;
    for (const Array& part : parts) sum.Add(part[i]);
    return sum.Total();
  });
}

bool IsRectifier(const Op& op) {
  return std::holds_alternative<ops::Relu>(op) || std::holds_alternative<ops::LeakyRelu>(op) ||
         std::holds_alternative<ops::Clip>(op);
}

}  // namespace qparity::referee
