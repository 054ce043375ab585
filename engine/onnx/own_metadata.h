#pragma once

#include <string>

// Keys of the metadata in which an export keeps what only further training needs.
namespace qparity::onnx {

// It is there if the initializer holds a parameter that does not train.
inline std::string FrozenKey(const std::string& initializer) {
  return "qparity.frozen:" + initializer;
}

// "-8 7": the levels of the weight with this scale, where their type has more.
inline std::string LevelsKey(const std::string& scale) { return "qparity.levels:" + scale; }

}  // namespace qparity::onnx
