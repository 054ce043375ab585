#include <algorithm>
#include <utility>

#include "qparity/static.h"

namespace qparity::compiled {

bool Instruction::IsAlias() const {
  const auto* reshape = std::get_if<prim::Reshape>(&op);
  return reshape != nullptr && reshape->alias;
}

const Expression* Instruction::Formula() const {
  if (const auto* map = std::get_if<prim::Map>(&op)) return &map->expression;
  if (const auto* conv = std::get_if<prim::Conv>(&op)) return &conv->epilogue;
  if (const auto* product = std::get_if<prim::MatMul>(&op)) return &product->epilogue;
  return nullptr;
}

Expression* Instruction::Formula() {
  return const_cast<Expression*>(std::as_const(*this).Formula());
}

std::vector<int> Producers(const Program& program) {
  std::vector<int> producers(program.values.size(), -1);
  for (int index = 0; index < std::ssize(program.instructions); ++index) {
    for (const ValueId output : program.instructions[index].outputs) producers[output] = index;
  }
  return producers;
}

std::vector<std::vector<int>> Readers(const Program& program) {
  std::vector<std::vector<int>> readers(program.values.size());
  for (int index = 0; index < std::ssize(program.instructions); ++index) {
    for (const ValueId input : program.instructions[index].inputs) {
      if (readers[input].empty() || readers[input].back() != index) readers[input].push_back(index);
    }
  }
  return readers;
}

std::vector<int> LastUses(const Program& program) {
  std::vector<int> last = Producers(program);
  const int end = static_cast<int>(program.instructions.size());
  for (int index = 0; index < end; ++index) {
    const Instruction& instruction = program.instructions[index];
    for (const ValueId input : instruction.inputs) {
      last[input] = std::max(last[input], instruction.Is<prim::WriteState>() ? end : index);
    }
  }
  return last;
}

void Erase(Program& program, const std::vector<bool>& doomed) {
  std::vector<Instruction> kept;
  kept.reserve(program.instructions.size());
  for (size_t index = 0; index < doomed.size(); ++index) {
    if (!doomed[index]) kept.push_back(std::move(program.instructions[index]));
  }
  program.instructions = std::move(kept);
}

}  // namespace qparity::compiled
