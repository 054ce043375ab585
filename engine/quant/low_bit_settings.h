#pragma once

#include <string>
#include <vector>

#include "engine/kernels/blocks.h"
#include "qparity/core.h"

namespace qparity::low_bit {

// Each list of keywords is in the order of the kernel's enum.
struct Keywords {
  using List = std::vector<std::string>;

  List elements = {"e4m3", "e4m3fnuz", "e5m2", "e5m2fnuz",    "e3m2",
                   "e2m3", "e2m1",     "int4", "int4_narrow", "uint4"};
  List scales = {"floor", "ceil",    "even",     "rceil",   "rceil_log2", "nearest",
                 "e4m3",  "e4m3_up", "bfloat16", "float16", "float32"};
  List tensor_scales = {"none", "joint", "first", "last"};
  List arithmetics = {"divide", "reciprocal", "inverse"};
  List zero_points = {"none", "integer", "float", "tinygemm"};
  List roundings = {"nearest", "truncate", "stochastic"};
  List ties = {"even", "away", "toward_zero", "up", "down"};
  List overflows = {"saturate", "nan", "unclamped"};
  List subnormals = {"keep", "flush", "flush_first", "unlimited"};
};

const Keywords& AllKeywords();

// The settings of every low-bit kind. The kinds differ only in their defaults.
struct Options {
  std::string element = "e4m3";
  std::string per = "block";
  int64_t block_size = 32;
  int64_t axis = -1;
  std::string scale = "float32";
  double target = 0;
  double min_amax = 0;
  double min_scale = 0;
  std::string tensor_scale = "none";
  std::string arithmetic = "divide";
  std::string zero_point = "none";
  std::string rounding = "nearest";
  std::string ties = "even";
  std::string overflow = "saturate";
  std::string subnormals = "keep";
  std::string zeros = "keep";
  int64_t history = 0;
  bool delayed = true;
  std::string gradient = "straight_through";

  template <typename Visit>
  void Fields(Visit& visit) {
    const Keywords& keywords = AllKeywords();
    visit("element", element, keywords.elements);
    visit("per", per, {"block", "tile", "row", "tensor"});
    visit("block_size", block_size);
    visit("axis", axis);
    visit("scale", scale, keywords.scales);
    visit("target", target);
    visit("min_amax", min_amax);
    visit("min_scale", min_scale);
    visit("tensor_scale", tensor_scale, keywords.tensor_scales);
    visit("arithmetic", arithmetic, keywords.arithmetics);
    visit("zero_point", zero_point, keywords.zero_points);
    visit("rounding", rounding, keywords.roundings);
    visit("ties", ties, keywords.ties);
    visit("overflow", overflow, keywords.overflows);
    visit("subnormals", subnormals, keywords.subnormals);
    visit("zeros", zeros, {"keep", "nan"});
    visit("history", history);
    visit("delayed", delayed);
    visit("gradient", gradient, {"straight_through", "masked"});
  }

  // Refuses settings that contradict each other, or that would have no effect.
  absl::Status Check() const;
  kernels::BlockRule Rule() const;
};

}  // namespace qparity::low_bit
