#pragma once

#include <vector>

#include "compare/dump/dump.h"
#include "compare/dump/h5.h"

// Reads a dataset that somebody else wrote. Callers hold the h5::Lock.
namespace qparity::dump {

// Sets the Worker's limits for one more object, with values of this size in this many chunks. They
// are far above what a sound file needs.
void AllowWork(double bytes = 0, double chunks = 0);

// All but the key. Refuses a dataset that HDF5 would misread or cannot read.
absl::StatusOr<DumpReader::Stored> DescribeDataset(hid_t dataset);

// A text gives its bytes, with a zero after each string.
absl::StatusOr<std::vector<double>> ReadDataset(hid_t dataset, const DumpReader::Stored& stored);

}  // namespace qparity::dump
