#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "qparity/static.h"

namespace qparity::compiled {

class Builder;

// A value of a program under construction, or a constant. Arithmetic on it emits instructions.
struct Sym {
  Sym() = default;
  // Rounds to float32.
  Sym(double number) : constant(static_cast<float>(number)) {}
  Sym(Builder* owner, ValueId value) : builder(owner), id(value) {}

  bool is_value() const { return id != kNoValue; }
  Shape shape() const;

  Builder* builder = nullptr;
  ValueId id = kNoValue;
  float constant = 0;
};

// Appends instructions to a program.
class Builder {
 public:
  explicit Builder(Program& program) : program_(program) {}

  Program& program() { return program_; }
  // The layer of the instructions that follow.
  void SetLayer(absl::string_view layer) { layer_ = std::string(layer); }

  std::vector<Sym> EmitMany(Primitive op, const std::vector<Sym>& inputs,
                            const std::vector<Shape>& shapes);
  Sym Emit(Primitive op, const std::vector<Sym>& inputs, const Shape& shape) {
    return EmitMany(std::move(op), inputs, {shape})[0];
  }
  // Broadcasts a value or a constant.
  Sym Expand(Sym x, const Shape& shape);

  // A variable or slot as the step finds it. It is read once, however often it is asked for.
  Sym ReadState(const std::string& key, const Shape& shape);
  void WriteState(const std::string& key, Sym value);

  // Gives `x` a key. If it is not a temporary that was just computed, a copy gets the key.
  Sym Name(Sym x, const std::string& key, Need need = Need::kAlways);

 private:
  Program& program_;
  std::string layer_;
  absl::flat_hash_map<std::string, Sym> state_;
};

// At least one argument must be a value, and their shapes must broadcast.
Sym Apply(Function function, const std::vector<Sym>& arguments);
inline Sym operator+(Sym a, Sym b) { return Apply(Function::kAdd, {a, b}); }
inline Sym operator-(Sym a, Sym b) { return Apply(Function::kSubtract, {a, b}); }
inline Sym operator*(Sym a, Sym b) { return Apply(Function::kMultiply, {a, b}); }
inline Sym operator/(Sym a, Sym b) { return Apply(Function::kDivide, {a, b}); }
inline Sym Sqrt(Sym x) { return Apply(Function::kSqrt, {x}); }
inline Sym Exp(Sym x) { return Apply(Function::kExp, {x}); }

Sym Reshape(Sym x, const Shape& shape);
// Sums or averages over the axes along which `shape` broadcasts to x.
Sym SumTo(Sym x, const Shape& shape);
Sym MeanTo(Sym x, const Shape& shape);

}  // namespace qparity::compiled
