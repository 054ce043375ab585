#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "compare/storage/dump/h5.h"
#include "qparity/core.h"

// Tells from the names in plain HDF5 where its steps are. Callers hold the h5::Lock.
namespace qparity::dump {

// Paths begin with a slash, and the root's is empty.
struct StepLayout {
  // A group or a dataset that belongs to one step, and its key. A group's may be empty.
  struct Place {
    std::string path;
    std::string key;
  };

  // Empty if the file has no steps.
  std::map<int64_t, std::vector<Place>> steps;
  absl::flat_hash_set<std::string> paths_of_places;
  // The groups whose other members could get the same key as a step's.
  absl::flat_hash_set<std::string> holders;
};

// Gives the shapes of the datasets at or below a path, by their path from there: "./weight".
using ShapesAt = std::function<absl::StatusOr<std::map<std::string, Shape>>(const std::string&)>;

// "steps/3/w" and "epoch_0/step_3/w" are "w" of step 3, and "train/step_3/w" is "train/w". If the
// steps start again in each epoch, the epoch is the step. What lies beside the steps comes last.
// For `top_groups`, see DumpReader::TakeTopGroupsAsSteps.
absl::StatusOr<StepLayout> FindStepLayout(hid_t file, bool top_groups, const ShapesAt& shapes_at);

}  // namespace qparity::dump
