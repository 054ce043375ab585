#pragma once

#include <cstdint>
#include <vector>

#include "compare/storage/dump/dump.h"
#include "compare/storage/dump/h5.h"

// Reads a dataset or an attribute that somebody else wrote. Callers hold the h5::Lock.
namespace qparity::dump {

// Sets the Worker's limits for one more object, with values of this size in this many chunks. They
// are far above what a sound file needs.
void AllowWork(double bytes = 0, double chunks = 0);

absl::StatusOr<bool> HoldsNumbers(hid_t attribute);

// Its type and its shape. Refuses what HDF5 would misread or cannot read.
absl::StatusOr<DumpReader::Stored> DescribeValues(hid_t source);

struct PlainValues {
  // A text gives its bytes, with a zero after each string, and a pair of opaque bytes its bits.
  std::vector<double> values;
  // See DumpReader::ReadRemainders.
  std::vector<int64_t> remainders;
  // How many rows at the end hold only the fill value, after one that does not.
  int64_t fill_rows = 0;
};
absl::StatusOr<PlainValues> ReadValues(hid_t source, const DumpReader::Stored& stored);

}  // namespace qparity::dump
