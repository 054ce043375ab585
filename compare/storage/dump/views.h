#pragma once

#include <string>
#include <vector>

#include "compare/storage/dump/disk_file.h"
#include "compare/storage/dump/format.h"
#include "qparity/core.h"

namespace qparity::dump {

// What a writer remembers of its journal.
struct Contents {
  struct Step {
    StepContext context;
    uint64_t tensors = 0;
  };
  struct Key {
    std::string name;
    // Encloses every shape that it had.
    Shape largest;
    // Of its view: its carrier, or float64 if it had several.
    DType type = DType::kFloat32;
  };

  std::vector<Step> steps;
  // By number.
  std::vector<Key> keys;
};

// Grows `largest` to hold `shape`. A lower rank gains leading axes of length 1, as in broadcasting.
void Enclose(const Shape& shape, Shape& largest);

// Adds a virtual dataset for each key, with a row for each step, and "@steps" and "@modes", which
// label the rows. Stops early if `disk` fails. Beyond 1,024 steps a view joins shorter ones under
// "@segments". A key that cannot be a path ("x//y", ".", "@x", or "a" beside "a/b") lies under
// "@escaped", with %, /, NUL and a lone dot percent-encoded.
absl::Status AddViews(hid_t file, Journal& journal, const Contents& contents, const DiskFile& disk);

}  // namespace qparity::dump
