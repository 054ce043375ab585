#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "qparity/model.h"

namespace qparity {

// Names the gradients of a training step. It says which exist, and nothing of how to compute them.
//
// A value has a gradient if it depends on a trainable parameter and reaches the loss. Each use of
// it gives a part, `<consumer>/input.grad` (`input2.grad` for the second operand), and their sum
// is `<value's key>.grad`. With a single use the two are one tensor, which has the sum's key for a
// parameter and the part's key otherwise. The loss's own gradient is 1 and has no key.
class GradientKeys {
 public:
  struct Use {
    // Indices into Graph::nodes and Node::inputs.
    int node;
    int port;
  };

  explicit GradientKeys(const Graph& graph);

  // The key of a value's whole gradient. Null if it has none.
  const std::string* Total(absl::string_view value) const;
  // The key of what one use gives. Null if it gives nothing.
  const std::string* Part(int node, int port) const;
  // The uses that give a part, last node first.
  absl::Span<const Use> Uses(absl::string_view value) const;

 private:
  struct Gradient {
    std::string key;
    std::vector<Use> uses;
  };

  std::map<std::string, Gradient, std::less<>> by_value_;
  std::map<std::pair<int, int>, std::string> parts_;
};

}  // namespace qparity
