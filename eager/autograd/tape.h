#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "eager/autograd/value.h"
#include "qparity/eager.h"

namespace qparity::eager {

struct TapeNode;

// Where a backward closure leaves the gradients of its call's operands.
class Gradients {
 public:
  Gradients(const TapeNode& node, Kernels& kernels);

  Kernels& kernels() const { return kernels_; }
  // False too for a port that the call does not have, such as an absent bias.
  bool wanted(int port) const;
  // Each wanted gradient must be given; others are ignored.
  Value& operator[](int port) { return parts_[port]; }
  // Gives a new gradient, for the closure to write whole.
  View New(int port, const Shape& shape) {
    return (parts_[port] = Value::Uninitialized(shape)).Mutable();
  }

 private:
  const TapeNode& node_;
  Kernels& kernels_;
  std::vector<Value> parts_;
};

// It owns `dy`, and may turn it into an operand's gradient in place.
using BackwardFunction = std::function<void(Value dy, Gradients& out)>;

// The history of one variable that takes a gradient. It holds no value but what its closure saved.
struct TapeNode {
  ~TapeNode();

  bool is_leaf() const { return order == 0; }

  std::string variable;
  // The call that made the variable. A leaf has none.
  std::string call;
  int64_t order = 0;
  // Null for an operand that takes no gradient.
  std::vector<std::shared_ptr<TapeNode>> operands;
  // Dropped, with all it saved, once it has run.
  BackwardFunction backward;
  // Outlasts the backward pass in a leaf alone.
  Value gradient;
};

// Runs the closures behind `root`, latest first. An error changes nothing.
absl::Status Backpropagate(const std::shared_ptr<TapeNode>& root, Value gradient, Runtime& runtime);

}  // namespace qparity::eager
