#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "compare/tools/calls/listing.h"

namespace qparity::debug {

// One step of two dumps that share no graph. It may hold gigabytes, so a tensor is read when it is
// first asked for.
class StoredStep {
 public:
  // `dumps` must outlive it.
  static absl::StatusOr<std::shared_ptr<StoredStep>> Open(const Both<OpenedDump>& dumps,
                                                          const StepContext& context);

  // As the dumps list them, the first side's first.
  const std::vector<std::string>& keys() const { return keys_; }
  // From now on `name` stands for these.
  void Name(const std::string& name, const calls::StoredAs& stored);
  // Empty if the side lacks it.
  std::string StoredKey(int side, const std::string& name) const;
  bool Holds(const std::string& name) const;
  // Stands in for what a dump holds under `key`. It must come before any Fetch.
  void Replace(int side, const std::string& key, ExactTensor tensor);
  bool Replaced(const std::string& name) const;

  // Puts it into `records` and `wide`, where a side has it.
  void Fetch(const std::string& name);
  const Both<StepRecord>& records() const { return records_; }
  const Both<ExactTensors>& wide() const { return wide_; }
  DType TypeOf(int side, const std::string& name) const;
  // The first failure of a Fetch since this was last asked.
  absl::Status TakeError() { return std::exchange(error_, absl::OkStatus()); }

 private:
  explicit StoredStep(const Both<OpenedDump>& dumps) : dumps_(dumps) {}

  absl::Status Read(int side, const std::string& name, const DumpReader::Stored& stored);

  const Both<OpenedDump>& dumps_;
  Both<std::map<std::string, DumpReader::Stored>> stored_;
  std::vector<std::string> keys_;
  std::map<std::string, calls::StoredAs> names_;
  Both<ExactTensors> replaced_;
  std::set<std::string> fetched_;
  Both<StepRecord> records_;
  Both<ExactTensors> wide_;
  absl::Status error_;
};

}  // namespace qparity::debug
