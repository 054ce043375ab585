#include "compare/tools/debug/stored_step.h"

#include "compare/judge/diff/named_pair.h"
#include "compare/storage/dump/suffixes.h"
#include "qparity/core.h"

namespace qparity::debug {

absl::StatusOr<std::shared_ptr<StoredStep>> StoredStep::Open(const Both<OpenedDump>& dumps,
                                                             const StepContext& context) {
  std::shared_ptr<StoredStep> self(new StoredStep(dumps));
  for (const int side : {kFollower, kLeader}) {
    self->records_[side].context = context;
    QP_ASSIGN_OR_RETURN(const auto listed, dumps[side].reader->List(context.step));
    for (const DumpReader::Stored& each : listed) {
      if (!self->stored_[kFollower].contains(each.key)) self->keys_.push_back(each.key);
      self->stored_[side][each.key] = each;
    }
  }
  return self;
}

void StoredStep::Name(const std::string& name, const calls::StoredAs& stored) {
  names_[name] = stored;
}

std::string StoredStep::StoredKey(int side, const std::string& name) const {
  const auto named = names_.find(name);
  const std::string& key = named == names_.end() ? name : named->second[side];
  if (stored_[side].contains(key)) return key;
  return stored_[side].contains(key + kComputedSuffix) ? key + kComputedSuffix : "";
}

bool StoredStep::Holds(const std::string& name) const {
  return !StoredKey(kFollower, name).empty() || !StoredKey(kLeader, name).empty();
}

void StoredStep::Replace(int side, const std::string& key, ExactTensor tensor) {
  replaced_[side][key] = std::move(tensor);
}

bool StoredStep::Replaced(const std::string& name) const {
  return replaced_[kFollower].contains(StoredKey(kFollower, name)) ||
         replaced_[kLeader].contains(StoredKey(kLeader, name));
}

DType StoredStep::TypeOf(int side, const std::string& name) const {
  const std::string key = StoredKey(side, name);
  return key.empty() ? DType::kFloat32 : stored_[side].at(key).type.value_or(DType::kFloat32);
}

void StoredStep::Fetch(const std::string& name) {
  if (!fetched_.insert(name).second) return;
  for (const int side : {kFollower, kLeader}) {
    const std::string key = StoredKey(side, name);
    const absl::Status status =
        key.empty() ? absl::OkStatus() : Read(side, name, stored_[side][key]);
    if (!status.ok()) fetched_.erase(name);
    error_.Update(status);
  }
}

absl::Status StoredStep::Read(int side, const std::string& name, const DumpReader::Stored& stored) {
  DumpReader& reader = *dumps_[side].reader;
  const int64_t step = records_[side].context.step;
  const auto replaced = replaced_[side].find(stored.key);
  const bool exact = stored.wide() && !OneIsRounded(dumps_);
  Tensor tensor;
  if (replaced == replaced_[side].end()) {
    QP_ASSIGN_OR_RETURN(tensor, reader.Read(step, stored.key));
    if (exact) {
      QP_ASSIGN_OR_RETURN(wide_[side][name], ReadAllDigits(reader, step, stored));
    }
  } else {
    const ExactTensor& given = replaced->second;
    tensor = ToFloat32({DType::kFloat64, given.values.data(), given.shape});
    if (exact) wide_[side][name] = given;
  }
  // One side may make a call on a tensor whose axes the other has merged.
  const Tensor* first = records_[kFollower].Find(name);
  if (IsCallValue(stored.key) && first != nullptr && first->size() == tensor.size()) {
    tensor = Tensor(ConstView{tensor.data(), first->shape()});
    if (exact) wide_[side][name].shape = tensor.shape();
  }
  records_[side].tensors[name] = std::move(tensor);
  return absl::OkStatus();
}

}  // namespace qparity::debug
