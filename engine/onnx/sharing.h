#pragma once

#include <map>
#include <set>
#include <string>

#include "engine/onnx/origin.h"
#include "engine/onnx/training.h"
#include "qparity/model.h"

// What an imported model's layers have in common, once all of them are there.
namespace qparity::onnx {

// By layer and variable, for the variables that a training step moves.
using VariableOrigins = std::map<std::string, std::map<std::string, Origin>>;

// Each layer comes with its own copy of its variables. Makes those one that were one in the
// exported model, and tells `training` where that cannot be known or done.
void ShareVariables(Model& model, VariableOrigins origins, Training& training);

// A QDQ pair that only one convolution or linear layer reads becomes that layer's input quantizer.
// The layers in `outputs` stay.
void AttachQuantizers(Model& model, const std::set<std::string>& outputs);

}  // namespace qparity::onnx
