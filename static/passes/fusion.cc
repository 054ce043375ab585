#include <algorithm>
#include <utility>

#include "qparity/static.h"

namespace qparity::compiled {
namespace {

// So little work that each reader is better off repeating it than loading its result.
bool IsCheap(const Expression& expression) {
  int operations = 0;
  for (const Term& term : expression.terms) {
    if (Arity(term.function) == 0) continue;
    const bool simple = term.function == Function::kAdd || term.function == Function::kSubtract ||
                        term.function == Function::kMultiply;
    if (!simple || ++operations > 2) return false;
  }
  return true;
}

// The term that reads `value`, which joins `operands` if it is not among them.
int OperandTerm(ValueId value, Expression& expression, std::vector<ValueId>& operands) {
  const auto position = std::find(operands.begin(), operands.end(), value) - operands.begin();
  if (position == std::ssize(operands)) operands.push_back(value);
  return expression.InternOperand(static_cast<int>(position));
}

class Fuser {
 public:
  explicit Fuser(Program& program)
      : program_(program),
        producers_(Producers(program)),
        readers_(Readers(program)),
        absorbed_(program.instructions.size()) {}

  void JoinChains() && {
    for (size_t index = 0; index < absorbed_.size(); ++index) {
      Instruction& map = program_.instructions[index];
      if (!map.Is<prim::Map>()) continue;
      InlineAbsorbedInputs(map);
      const ValueId output = map.outputs[0];
      absorbed_[index] =
          MayVanish(output) && (readers_[output].size() == 1 || IsCheap(*map.Formula()));
    }
    Finish();
  }

  void AttachEpilogues() && {
    for (Instruction& map : program_.instructions) {
      if (!map.Is<prim::Map>()) continue;
      const auto product = std::find_if(map.inputs.begin(), map.inputs.end(), [&](ValueId input) {
        const Expression* epilogue = ProducerOf(input).Formula();
        return epilogue != nullptr && epilogue->empty() && readers_[input].size() == 1 &&
               MayVanish(input);
      });
      if (product != map.inputs.end()) AttachTo(*product, map);
    }
    Finish();
  }

 private:
  const Instruction& ProducerOf(ValueId value) const {
    return program_.instructions[producers_[value]];
  }

  // Whether only formulas read it, each element once, and nobody has to see it.
  bool MayVanish(ValueId id) const {
    const Value& value = program_.values[id];
    if (readers_[id].empty() || (!value.key.empty() && value.need != Need::kUnlessFused)) {
      return false;
    }
    return std::all_of(readers_[id].begin(), readers_[id].end(), [&](int index) {
      const Instruction& reader = program_.instructions[index];
      return reader.Is<prim::Map>() && program_.values[reader.outputs[0]].shape == value.shape;
    });
  }

  static void NoteLayers(const Instruction& member, Instruction& fused) {
    std::vector<std::string> layers = member.fused_layers;
    layers.push_back(member.layer);
    for (const std::string& layer : layers) {
      std::vector<std::string>& known = fused.fused_layers;
      if (layer == fused.layer || std::count(known.begin(), known.end(), layer) > 0) continue;
      known.push_back(layer);
    }
  }

  void InlineAbsorbedInputs(Instruction& map) const {
    Expression joined;
    std::vector<ValueId> operands;
    std::vector<int> terms;
    for (const ValueId input : map.inputs) {
      if (!absorbed_[producers_[input]]) {
        terms.push_back(OperandTerm(input, joined, operands));
        continue;
      }
      const Instruction& member = ProducerOf(input);
      std::vector<int> inner;
      for (const ValueId value : member.inputs)
        inner.push_back(OperandTerm(value, joined, operands));
      terms.push_back(joined.Splice(*member.Formula(), inner));
      NoteLayers(member, map);
    }
    joined.Splice(*map.Formula(), terms);
    map.op = prim::Map{std::move(joined)};
    map.inputs = std::move(operands);
  }

  // Turns `map` into the instruction that makes `product`, with the formula as its epilogue.
  void AttachTo(ValueId product, Instruction& map) {
    Expression epilogue;
    std::vector<ValueId> operands = {product};
    std::vector<int> terms;
    for (const ValueId input : map.inputs) terms.push_back(OperandTerm(input, epilogue, operands));
    epilogue.Splice(*map.Formula(), terms);

    const Instruction& member = ProducerOf(product);
    map.op = member.op;
    *map.Formula() = std::move(epilogue);
    map.inputs = member.inputs;
    map.inputs.insert(map.inputs.end(), operands.begin() + 1, operands.end());
    NoteLayers(member, map);
    absorbed_[producers_[product]] = true;
  }

  void Finish() {
    for (size_t index = 0; index < absorbed_.size(); ++index) {
      if (!absorbed_[index]) continue;
      const std::string& key = program_.values[program_.instructions[index].outputs[0]].key;
      if (!key.empty()) program_.elided[key] = kFusion;
    }
    Erase(program_, absorbed_);
  }

  Program& program_;
  const std::vector<int> producers_;
  const std::vector<std::vector<int>> readers_;
  // By instruction: whether its readers now do its work.
  std::vector<bool> absorbed_;
};

}  // namespace

void Fuse(Program& program) {
  Fuser(program).JoinChains();
  Fuser(program).AttachEpilogues();
}

}  // namespace qparity::compiled
