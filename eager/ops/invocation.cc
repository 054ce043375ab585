#include "eager/ops/invocation.h"

#include "qparity/ops.h"

namespace qparity::eager {

int Invocation::operand_count() const {
  return static_cast<int>(call_.inputs.size() + call_.parameters.size());
}

const Variable& Invocation::variable(int port) const {
  const auto inputs = static_cast<int>(call_.inputs.size());
  return port < inputs ? call_.inputs[port] : call_.parameters[port - inputs];
}

bool Invocation::wanted(int port) const {
  return runtime_.recording() && variable(port).takes_gradient() &&
         IsDifferentiable(call_.op, port);
}

std::vector<Value> Invocation::buffers() const {
  std::vector<Value> values;
  values.reserve(call_.buffers.size());
  for (const Variable& buffer : call_.buffers) values.push_back(buffer.state().value);
  return values;
}

void Invocation::CommitBuffers(std::vector<Value>& values) const {
  Listener* listener = runtime_.listener();
  for (int index = 0; index < std::ssize(values); ++index) {
    if (listener != nullptr) listener->OnBuffer(name_, index, values[index].Mutable());
    call_.buffers[index].state().value = values[index];
  }
}

}  // namespace qparity::eager
