#pragma once

#include <string>

namespace qparity::onnx {

// What a stored tensor was in the model that was exported. ONNX has no word for it: a parameter, a
// buffer and a literal are stored alike, and exporters merge equal tensors and copy tied ones.
struct Origin {
  // kUnknownUnlessNumber takes a single number for a literal.
  enum class Trains { kNo, kYes, kUnknown, kUnknownUnlessNumber };
  enum class Identity {
    kExact,   // two uses are of one tensor just if they have one name
    kMerged,  // the name may stand for several equal tensors
    kCopied,  // each use has a name of its own, even if they are of one tensor
  };

  static Origin Parameter(const std::string& name) { return {name, Trains::kYes, Trains::kYes}; }

  std::string name;
  // As the weight or the bias of a layer, and as any other operand.
  Trains as_weight = Trains::kNo;
  Trains elsewhere = Trains::kNo;
  Identity identity = Identity::kExact;
  // Tells one slice of the tensor from another. Empty for the whole.
  std::string part;
  // The batch norm that was folded into it, if any. Each makes another tensor of it.
  std::string norm;
  // The scope of the node that reads it, if the file has scopes: "/layer1/layer1.0/conv1".
  std::string module;
  // Why training the stored tensor is not the same as training the parameter. Empty if it is.
  std::string flaw;
};

}  // namespace qparity::onnx
