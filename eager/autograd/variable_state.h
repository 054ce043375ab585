#pragma once

#include <memory>
#include <string>

#include "eager/autograd/tape.h"
#include "qparity/eager.h"

namespace qparity::eager {

// What a Variable points to. With an error, the other fields are empty.
struct VariableState {
  absl::Status status;
  Runtime* runtime = nullptr;
  std::string name;
  Value value;
  // Null if the variable takes no gradient.
  std::shared_ptr<TapeNode> history;
};

}  // namespace qparity::eager
