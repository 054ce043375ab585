#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "qparity/quantizer.h"

// Reads what scripts/golden/common.py writes. The format is described there.
namespace qparity::testing {

struct GoldenStep {
  Mode mode = Mode::kTrain;
  // "input", "output_gradient" and "parameter.NAME" are given to the quantizer. "output",
  // "buffer.NAME", "gradient" and "gradient.NAME" are what the framework gave.
  TensorMap tensors;
  // Per element, for those of the framework's tensors that need not be met bit for bit.
  TensorMap bounds;
};

struct GoldenCase {
  // "paddle/abs_max_8_bits": the file, then the case.
  std::string name;
  std::string package;
  QuantizerSpec spec;
  Role role = Role::kInput;
  // The sum or transcendental for which the referee's bounds apply. Empty means bit for bit.
  std::string inexact;
  std::vector<GoldenStep> steps;
};

// Throws if the file is damaged.
std::string Gunzip(const std::filesystem::path& path);

// The cases of every file in fixtures/golden/. Throws if a file is damaged.
const std::vector<GoldenCase>& GoldenCases();

}  // namespace qparity::testing
