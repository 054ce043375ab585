#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "engine/onnx/origin.h"
#include "qparity/onnx.h"

namespace qparity::onnx {

// Decides which stored tensors train, and gathers the reasons why the imported model might train
// unlike the one that was exported. None of them changes an eval step.
class Training {
 public:
  explicit Training(const ImportOptions& options) : options_(options) {}

  bool wanted() const { return options_.trains; }
  // Names the node in the messages that follow.
  void MoveTo(std::string place) { place_ = std::move(place); }

  // `answer` is the origin's for this use. What nothing tells is held against the file.
  bool Trains(const Origin& origin, Origin::Trains answer);
  bool IsListedAsBuffer(const std::string& name) const;
  // `reason` ends with the fix.
  void Refuse(const std::string& reason);

  // Fails on a pattern of the options that matches neither `names` nor a tensor that was asked
  // about.
  absl::Status CheckPatterns(std::vector<std::string> names) const;
  // Fails, with all the reasons, if the model is to train.
  absl::Status Check() const;

 private:
  const ImportOptions& options_;
  std::string place_;
  std::set<std::string> asked_;
  // By tensor: the first node that reads it.
  std::map<std::string, std::string> unknown_;
  std::vector<std::string> refusals_;
};

// The first few lines, each indented on a line of its own.
std::string Itemized(const std::vector<std::string>& lines);

}  // namespace qparity::onnx
