#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/onnx/origin.h"
#include "qparity/onnx.h"

namespace qparity::onnx {

// What PyTorch's newer exporter notes: the model's parameters and buffers, and for each node the
// call that it came from. Unlike the initializers' names, these survive its optimizer.
class FxMetadata {
 public:
  explicit FxMetadata(const File& file);

  bool empty() const { return state_.empty(); }
  std::vector<std::string> StateNames() const;

  // Of the node's input `port`, which is `initializer`. Empty if the metadata does not tell.
  std::optional<Origin> OriginOf(const Node& node, size_t port, const std::string& initializer,
                                 bool is_number) const;
  // The parameter or buffer that the initializer is named after.
  std::optional<Origin> Named(const std::string& initializer) const;
  // A bias that the call had and the node lacks: the optimizer drops one that is all zeros.
  std::optional<Origin> DroppedBias(const Node& node) const;
  // Parameters, other than those of layers, of which the file has no trace.
  std::vector<std::string> DroppedParameters() const;

 private:
  std::optional<Origin> Folded(const std::string& argument, const std::string& initializer,
                               bool is_number) const;

  const File& file_;
  // By the name that calls use, "p_fc_weight". And that name by the model's own, "fc.weight".
  std::map<std::string, Origin> state_;
  std::map<std::string, std::string> arguments_;
};

}  // namespace qparity::onnx
