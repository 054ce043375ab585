#pragma once

#include <filesystem>
#include <string>

#include "compare/storage/dump/dump.h"
#include "gtest/gtest.h"

// A made-up run in which every value follows from its step, key and index.
namespace qparity::testing {

// Keys come and go, shapes change, every fourth step is an eval step, and numbers skip.
StepRecord ExampleStep(int64_t position, int64_t bulk = 300);
DumpProperties ExampleProperties();

// With `typed`, it adds integers and float64 that follow from the step too.
absl::Status AppendRecord(DumpWriter& writer, const StepRecord& record, bool typed = false);
absl::Status WriteExample(const std::filesystem::path& path, int64_t steps);

// An error from the reader is passed on. A value that is read but wrong is kInternal.
absl::Status CheckExample(DumpReader& reader, int64_t bulk = 300, bool typed = false);

std::string FileBytes(const std::filesystem::path& path);
void SetFileBytes(const std::filesystem::path& path, const std::string& bytes);

// How often a random test tries: the environment's `variable`, if set.
int Tries(const char* variable, int usual);

class DumpTest : public ::testing::Test {
 protected:
  DumpTest();
  ~DumpTest() override;

  std::filesystem::path folder_;
  std::filesystem::path path_;
};

}  // namespace qparity::testing
