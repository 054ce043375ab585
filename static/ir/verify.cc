#include "static/ir/verify.h"

#include <algorithm>
#include <map>
#include <set>

#include "engine/core/overloaded.h"
#include "qparity/core.h"

namespace qparity::compiled {
namespace {

template <typename... Pieces>
absl::Status Broken(const Pieces&... pieces) {
  return absl::InternalError(absl::StrCat(pieces...));
}

struct Counts {
  int64_t inputs;
  int64_t outputs;
};

Counts CountsOf(const Instruction& instruction) {
  const auto at_least = [&](int64_t least) {
    return std::max<int64_t>(least, std::ssize(instruction.inputs));
  };
  const auto operands = [](const prim::QuantizerUse& use) {
    return 1 + use.buffers + use.parameters;
  };
  return std::visit(Overloaded{
                        [](const prim::ReadBatch&) {
                          return Counts{0, 1};
                        },
                        [](const prim::ReadState&) {
                          return Counts{0, 1};
                        },
                        [](const prim::WriteState&) {
                          return Counts{1, 0};
                        },
                        [&](const prim::Map&) {
                          return Counts{at_least(0), 1};
                        },
                        [](const prim::Reshape&) {
                          return Counts{1, 1};
                        },
                        [&](const prim::Conv&) {
                          return Counts{at_least(2), 1};
                        },
                        [&](const prim::MatMul&) {
                          return Counts{at_least(2), 1};
                        },
                        [](const prim::Sum&) {
                          return Counts{1, 1};
                        },
                        [](const prim::Max&) {
                          return Counts{1, 1};
                        },
                        [](const prim::Permute&) {
                          return Counts{1, 1};
                        },
                        [&](const prim::Concat&) {
                          return Counts{at_least(1), 1};
                        },
                        [](const prim::Slice&) {
                          return Counts{1, 1};
                        },
                        [](const prim::Pool&) {
                          return Counts{1, 1};
                        },
                        [](const prim::PoolGradient& op) {
                          return Counts{op.kind == prim::Pooling::Kind::kMax ? 2 : 1, 1};
                        },
                        [](const prim::CheckIndices&) {
                          return Counts{1, 0};
                        },
                        [](const prim::Gather&) {
                          return Counts{2, 1};
                        },
                        [](const prim::Scatter&) {
                          return Counts{2, 1};
                        },
                        [](const prim::DropoutMask&) {
                          return Counts{0, 1};
                        },
                        [&](const prim::Observe& op) {
                          return Counts{operands(op), op.buffers};
                        },
                        [&](const prim::Quantize& op) {
                          return Counts{operands(op), 1};
                        },
                        [&](const prim::QuantizerGradient& op) {
                          return Counts{operands(op) + 1, 1 + op.parameters};
                        },
                        [](const prim::CallHook&) {
                          return Counts{2, 2};
                        },
                        [](const prim::HookGradient&) {
                          return Counts{2, 1};
                        },
                        [](const prim::AdamFactors&) {
                          return Counts{1, 2};
                        },
                    },
                    instruction.op);
}

absl::Status VerifyFormula(const Program& program, const Instruction& instruction) {
  const bool is_map = instruction.Is<prim::Map>();
  const std::vector<Term>& terms = instruction.Formula()->terms;
  if (is_map && terms.empty()) return Broken("its formula is empty");
  const Shape& shape = program.values[instruction.outputs[0]].shape;
  for (const ValueId input : absl::MakeConstSpan(instruction.inputs).subspan(is_map ? 0 : 2)) {
    const absl::StatusOr<Shape> joint = Broadcast(program.values[input].shape, shape);
    if (!joint.ok() || *joint != shape) {
      return Broken("%", input, " does not broadcast to ", ShapeText(shape));
    }
  }
  const int64_t operands = std::ssize(instruction.inputs) - (is_map ? 0 : 1);
  for (int index = 0; index < std::ssize(terms); ++index) {
    const Term& term = terms[index];
    const bool is_operand = term.function == Function::kOperand;
    for (int i = 0; i < (is_operand ? 1 : Arity(term.function)); ++i) {
      if (term.arguments[i] < 0 || term.arguments[i] >= (is_operand ? operands : index)) {
        return Broken("term ", index, " of its formula reads what is not there");
      }
    }
  }
  return absl::OkStatus();
}

absl::Status VerifyInstruction(const Program& program, const Instruction& instruction,
                               std::vector<bool>& made) {
  const Counts counts = CountsOf(instruction);
  if (std::ssize(instruction.inputs) != counts.inputs ||
      std::ssize(instruction.outputs) != counts.outputs) {
    return Broken("it needs ", counts.inputs, " inputs and ", counts.outputs, " outputs");
  }
  const auto exists = [&](ValueId value) { return value >= 0 && value < std::ssize(made); };
  for (const ValueId input : instruction.inputs) {
    if (!exists(input) || !made[input]) return Broken("it reads %", input, " before it is made");
  }
  for (const ValueId output : instruction.outputs) {
    if (!exists(output) || made[output]) return Broken("%", output, " is not a new value");
    made[output] = true;
  }
  if (instruction.Is<prim::Reshape>() &&
      ElementCount(program.values[instruction.inputs[0]].shape) !=
          ElementCount(program.values[instruction.outputs[0]].shape)) {
    return Broken("it reshapes to another number of elements");
  }
  return instruction.Formula() == nullptr ? absl::OkStatus() : VerifyFormula(program, instruction);
}

absl::Status VerifyWrites(const Program& program, const Graph& graph,
                          absl::Span<const Entry> outline) {
  // By state key: the key of its last update.
  std::map<absl::string_view, absl::string_view> due;
  for (const Entry& entry : outline) {
    if (entry.phase == Phase::kObserve)
      due[graph.nodes[entry.node].buffers[entry.port]] = entry.key;
    if (entry.phase == Phase::kOptimizer) due[entry.key] = entry.key;
  }
  for (const Instruction& instruction : program.instructions) {
    const auto* write = std::get_if<prim::WriteState>(&instruction.op);
    if (write == nullptr) continue;
    const auto found = due.find(write->key);
    if (found == due.end() || found->second != program.values[instruction.inputs[0]].key) {
      return Broken(write->key, " is written with something other than its last update");
    }
    due.erase(found);
  }
  return due.empty() ? absl::OkStatus() : Broken(due.begin()->first, " is never written");
}

}  // namespace

absl::Status VerifyForm(const Program& program) {
  std::vector<bool> made(program.values.size());
  for (size_t index = 0; index < program.instructions.size(); ++index) {
    const Instruction& instruction = program.instructions[index];
    const absl::Status status = VerifyInstruction(program, instruction, made);
    if (!status.ok()) {
      return At(absl::StrCat("instruction ", index, " of layer ", instruction.layer), status);
    }
  }
  return absl::OkStatus();
}

absl::Status VerifyKeys(const Program& program, const Graph& graph,
                        absl::Span<const Entry> outline) {
  const std::vector<int> producers = Producers(program);
  std::set<absl::string_view> settled;
  for (size_t id = 0; id < program.values.size(); ++id) {
    const Value& value = program.values[id];
    if (value.key.empty()) continue;
    const bool made = producers[id] >= 0;
    if (made == program.elided.contains(value.key)) {
      return Broken(value.key,
                    made ? " is both made and fused away" : " is neither made nor fused away");
    }
    if (!made && value.need == Need::kAlways) return Broken(value.key, " cannot be fused away");
    if (!settled.insert(value.key).second) return Broken("two values have the key ", value.key);
  }
  for (const Entry& entry : outline) {
    if (settled.erase(entry.key) == 0) return Broken("no value has the key ", entry.key);
  }
  if (!settled.empty()) return Broken(*settled.begin(), " is not in the outline");
  return VerifyWrites(program, graph, outline);
}

}  // namespace qparity::compiled
