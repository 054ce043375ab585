#include <bit>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "engine/core/text.h"
#include "qparity/static.h"

namespace qparity::compiled {
namespace {

struct Notation {
  const char* name;
  int arity;
  bool infix = false;
};

// In the order of Function.
constexpr std::array<Notation, 19> kNotations = {{
    {"operand", 0},    {"constant", 0}, {"+", 2, true},  {"-", 2, true},    {"*", 2, true},
    {"/", 2, true},    {"sqrt", 1},     {"exp", 1},      {"log", 1},        {"tanh", 1},
    {"sigmoid", 1},    {"erf", 1},      {"relu", 1},     {"leaky_relu", 2}, {"clip", 3},
    {"hard_swish", 1}, {"<", 2, true},  {"<=", 2, true}, {"select", 3},
}};
static_assert(kNotations.size() == static_cast<size_t>(Function::kSelect) + 1);

const Notation& NotationOf(Function function) { return kNotations[static_cast<size_t>(function)]; }

std::string TermText(const Expression& expression, const Term& term,
                     absl::Span<const std::string> operands, bool bracket) {
  if (term.function == Function::kOperand) return operands[term.arguments[0]];
  if (term.function == Function::kConstant) return NumberText(term.constant);
  const Notation& notation = NotationOf(term.function);
  std::vector<std::string> arguments(notation.arity);
  for (int i = 0; i < notation.arity; ++i) {
    arguments[i] =
        TermText(expression, expression.terms[term.arguments[i]], operands, notation.infix);
  }
  if (!notation.infix) return absl::StrCat(notation.name, "(", absl::StrJoin(arguments, ", "), ")");
  const std::string text = absl::StrCat(arguments[0], " ", notation.name, " ", arguments[1]);
  return bracket ? absl::StrCat("(", text, ")") : text;
}

}  // namespace

int Arity(Function function) { return NotationOf(function).arity; }

int Expression::Intern(const Term& term) {
  for (int index = 0; index < std::ssize(terms); ++index) {
    const Term& known = terms[index];
    if (known.function == term.function && known.arguments == term.arguments &&
        std::bit_cast<uint32_t>(known.constant) == std::bit_cast<uint32_t>(term.constant)) {
      return index;
    }
  }
  terms.push_back(term);
  return static_cast<int>(terms.size()) - 1;
}

int Expression::Splice(const Expression& other, absl::Span<const int> operands) {
  std::vector<int> moved;
  for (Term term : other.terms) {
    for (int i = 0; i < Arity(term.function); ++i) term.arguments[i] = moved[term.arguments[i]];
    moved.push_back(term.function == Function::kOperand ? operands[term.arguments[0]]
                                                        : Intern(term));
  }
  return moved.back();
}

std::string ExpressionText(const Expression& expression, absl::Span<const std::string> operands) {
  return TermText(expression, expression.terms.back(), operands, /*bracket=*/false);
}

}  // namespace qparity::compiled
