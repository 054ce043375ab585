#include <algorithm>
#include <numeric>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "qparity/static.h"
#include "static/ir/print.h"

namespace qparity::compiled {
namespace {

// Whether the one output follows from the inputs and from the attributes that are printed.
bool IsPure(const Instruction& instruction) {
  return instruction.outputs.size() == 1 && !instruction.Is<prim::Observe>() &&
         !instruction.Is<prim::Quantize>() && !instruction.Is<prim::QuantizerGradient>() &&
         !instruction.Is<prim::HookGradient>() && !instruction.Is<prim::DropoutMask>();
}

std::vector<ValueId> EachItself(const Program& program) {
  std::vector<ValueId> values(program.values.size());
  std::iota(values.begin(), values.end(), 0);
  return values;
}

}  // namespace

void RemoveDeadOps(Program& program) {
  std::vector<bool> read(program.values.size());
  std::vector<bool> dead(program.instructions.size());
  const auto needed = [&](ValueId id) {
    const Value& value = program.values[id];
    return read[id] || (!value.key.empty() && value.need == Need::kAlways);
  };
  for (size_t index = dead.size(); index-- > 0;) {
    const Instruction& instruction = program.instructions[index];
    const std::vector<ValueId>& outputs = instruction.outputs;
    // An instruction without outputs is there for its effect.
    if (outputs.empty() || std::any_of(outputs.begin(), outputs.end(), needed)) {
      for (const ValueId input : instruction.inputs) read[input] = true;
      continue;
    }
    dead[index] = true;
    for (const ValueId output : outputs) {
      const std::string& key = program.values[output].key;
      if (!key.empty()) program.elided[key] = kDeadOpRemoval;
    }
  }
  Erase(program, dead);
}

void MergeCommonSubexpressions(Program& program) {
  std::vector<ValueId> renamed = EachItself(program);
  absl::flat_hash_map<std::string, ValueId> known;
  std::vector<bool> merged(program.instructions.size());
  for (size_t index = 0; index < merged.size(); ++index) {
    Instruction& instruction = program.instructions[index];
    for (ValueId& input : instruction.inputs) input = renamed[input];
    if (!IsPure(instruction)) continue;
    const ValueId output = instruction.outputs[0];
    const Value& value = program.values[output];
    if (!value.key.empty()) continue;
    const auto [first, is_new] =
        known.try_emplace(ShapeText(value.shape) + OperationText(instruction), output);
    renamed[output] = first->second;
    merged[index] = !is_new;
  }
  Erase(program, merged);
}

void AliasReshapes(Program& program) {
  std::vector<ValueId> owner = EachItself(program);
  // By owner: the last use of its memory, under any shape given to it so far.
  std::vector<int> busy_until = LastUses(program);
  const int end = static_cast<int>(program.instructions.size());
  for (int index = 0; index < end; ++index) {
    Instruction& instruction = program.instructions[index];
    if (instruction.Is<prim::ReadState>()) busy_until[instruction.outputs[0]] = end;
    auto* reshape = std::get_if<prim::Reshape>(&instruction.op);
    if (reshape == nullptr) continue;
    const ValueId source = owner[instruction.inputs[0]];
    const ValueId output = instruction.outputs[0];
    reshape->alias = program.values[output].key.empty() || busy_until[source] <= index;
    if (!reshape->alias) continue;
    owner[output] = source;
    busy_until[source] = std::max(busy_until[source], busy_until[output]);
  }
}

}  // namespace qparity::compiled
