#pragma once

#include <string>

#include "qparity/static.h"

namespace qparity::compiled {

// What an instruction computes, with its attributes: "relu(matmul(%3, %5^T) + %6)".
std::string OperationText(const Instruction& instruction);

// The same after its outputs: "%7 [32, 10] = relu(matmul(%3, %5^T) + %6)".
std::string InstructionText(const Program& program, const Instruction& instruction);

}  // namespace qparity::compiled
