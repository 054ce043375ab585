#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/onnx/fx_metadata.h"
#include "engine/onnx/origin.h"
#include "qparity/onnx.h"

namespace qparity::onnx {

// Tells the origins of a file's stored tensors from the habits of the program that wrote it.
class Origins {
 public:
  // It needs the initializers' values only here.
  explicit Origins(const File& file);

  // Empty unless the node's input `port` is a stored tensor.
  std::optional<Origin> Of(const Node& node, size_t port) const;
  // Every name that an origin may have.
  std::vector<std::string> Names() const;
  const FxMetadata& fx() const { return fx_; }

 private:
  enum class Writer { kQparity, kTorchScript, kOther };

  // An initializer, the output of a Constant node, or an Identity of either.
  struct Stored {
    std::string name;
    Type type = Type::kFloat;
    bool in_node = false;
    bool is_number = false;
    // New layers start with such tensors, so several of a model are equal.
    bool is_uniform = false;
  };

  static Stored Describe(const std::string& name, const Constant& constant, bool in_node);
  void AddAlias(const Node& identity);
  Origin FromQparity(const Stored& stored) const;
  Origin FromTorchScript(const Stored& stored, const Node& node) const;
  Origin FromOther(const Stored& stored) const;
  bool HasFoldedWeight(const Node& node) const;

  const File& file_;
  const FxMetadata fx_;
  Writer writer_ = Writer::kOther;
  // Some exporters write no initializers, and put the weights into Constant nodes.
  bool weights_in_nodes_ = false;
  std::map<std::string, Stored> stored_;
  // By scope: the types of the nodes that compute something.
  std::map<std::string, std::vector<std::string>> types_in_;
  // Tensors that a bias is added to.
  std::set<std::string> biased_;
};

}  // namespace qparity::onnx
