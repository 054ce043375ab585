#pragma once

#include <string>
#include <vector>

#include "eager/autograd/variable_state.h"
#include "qparity/eager.h"

namespace qparity::eager {

// A call whose shapes fit, as an op's rule sees it. Ports count the inputs, then the parameters.
class Invocation {
 public:
  Invocation(const Call& call, const std::string& name, Shape output_shape, Runtime& runtime)
      : call_(call), name_(name), output_shape_(std::move(output_shape)), runtime_(runtime) {}

  const std::string& name() const { return name_; }
  Runtime& runtime() const { return runtime_; }
  Kernels& kernels() const { return runtime_.kernels(); }
  StepContext context() const { return {runtime_.step(), call_.mode, runtime_.seed()}; }

  int operand_count() const;
  const Variable& variable(int port) const;
  const Value& operator[](int port) const { return variable(port).state().value; }
  // Whether the backward pass may ask for this operand's gradient.
  bool wanted(int port) const;
  // An operand for a closure to capture; empty unless the gradient that reads it is wanted.
  Value Save(int port, int for_gradient) const {
    return wanted(for_gradient) ? (*this)[port] : Value();
  }

  const Shape& output_shape() const { return output_shape_; }
  Value NewOutput() const { return Value::Uninitialized(output_shape_); }

  std::vector<Value> buffers() const;
  // Shows the buffers' new values to the listener and stores them. An op that has buffers calls it
  // once, changed or not, and goes on from what it leaves in `values`.
  void CommitBuffers(std::vector<Value>& values) const;

 private:
  const Call& call_;
  const std::string& name_;
  Shape output_shape_;
  Runtime& runtime_;
};

}  // namespace qparity::eager
