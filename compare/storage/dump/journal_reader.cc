#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "compare/storage/dump/format.h"
#include "compare/storage/dump/readers.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::dump {
namespace {

constexpr uint64_t kCommitsPerRead = 4096;
constexpr size_t kAbsent = SIZE_MAX;

absl::Status Damaged(absl::string_view what) {
  return absl::DataLossError(absl::StrCat("damage in ", what, "; copy or record the dump again"));
}

class JournalReader final : public DumpReader {
 public:
  JournalReader(std::string name, std::unique_ptr<DiskFile> disk, h5::Handle file)
      : name_(std::move(name)), disk_(std::move(disk)), file_(std::move(file)) {}

  absl::Status Load() {
    QP_ASSIGN_OR_RETURN(journal_, Journal::Open(*disk_, file_));
    file_size_ = disk_->size();
    most_values_ = journal_.values.MostElements(file_size_);
    if (journal_.commits.size() == 0) return Damaged("the list of steps");
    for (const Stream::Part& part : journal_.commits.parts()) {
      for (uint64_t done = 0; done < part.size; done += kCommitsPerRead) {
        std::vector<Commit> commits(std::min(kCommitsPerRead, part.size - done));
        QP_RETURN_IF_ERROR(
            At("the list of steps",
               journal_.commits.Read(part.begin + done, commits.size(), commits.data())));
        for (const Commit& commit : commits) QP_RETURN_IF_ERROR(Accept(commit));
      }
    }
    return absl::OkStatus();
  }

  bool plain() const override { return false; }
  bool finished() const override { return last_.kind == CommitKind::kEnd; }
  const DumpProperties& properties() const override { return properties_; }
  const std::vector<StepContext>& steps() const override { return steps_; }

  absl::StatusOr<std::vector<Stored>> List(int64_t step) override {
    QP_RETURN_IF_ERROR(Seek(step));
    std::vector<Stored> stored;
    stored.reserve(rows_.size());
    for (const IndexRow& row : rows_) stored.push_back({keys_[row.key], row.shape(), row.epsilon});
    return stored;
  }

  absl::StatusOr<StepRecord> Read(int64_t step) override {
    QP_RETURN_IF_ERROR(Seek(step));
    StepRecord record{*current_, {}};
    // The tensors of a step lie end to end, so one read fills them all.
    std::vector<const Tensor*> tensors;
    std::vector<iovec> pieces;
    tensors.reserve(rows_.size());
    pieces.reserve(rows_.size());
    uint64_t count = 0;
    bool together = true;
    for (const IndexRow& row : rows_) {
      Shape shape = row.shape();
      together = together && row.offset == rows_[0].offset + count;
      count += ElementCount(shape);
      if (count > most_values_) return AtTensor(step, row, Damaged("its values"));
      Tensor& tensor = record.tensors[keys_[row.key]] = Tensor::Uninitialized(std::move(shape));
      tensors.push_back(&tensor);
      pieces.push_back({tensor.data(), tensor.size() * sizeof(float)});
    }
    const bool read = together && !rows_.empty() &&
                      journal_.values.Read(rows_[0].offset, absl::MakeSpan(pieces)).ok();
    for (size_t i = 0; i < rows_.size(); ++i) {
      const std::string& key = keys_[rows_[i].key];
      if (read && HashTensor(step, key, tensors[i]->view()) == rows_[i].hash) continue;
      QP_ASSIGN_OR_RETURN(record.tensors[key], ReadTensor(step, rows_[i]));
    }
    return record;
  }

  absl::StatusOr<Tensor> Read(int64_t step, absl::string_view key) override {
    QP_RETURN_IF_ERROR(Seek(step));
    if (const auto number = numbers_.find(key); number != numbers_.end()) {
      const size_t row = row_of_key_[number->second];
      if (row != kAbsent) return ReadTensor(step, rows_[row]);
    }
    return At(StepPlace(name_, step), NoSuchTensor(key));
  }

  absl::StatusOr<std::vector<double>> ReadExact(int64_t step, absl::string_view key) override {
    QP_ASSIGN_OR_RETURN(const Tensor tensor, Read(step, key));
    return std::vector<double>(tensor.begin(), tensor.end());
  }

 private:
  // A step's rows in the index.
  struct Table {
    uint64_t begin;
    uint64_t size;
    uint64_t hash;
  };

  // Hashes catch accidents. The other checks are for a file that was made to mislead.
  absl::Status Accept(const Commit& commit) {
    const bool is_step = commit.kind == CommitKind::kTrain || commit.kind == CommitKind::kEval;
    const bool in_order = begun_ ? !finished() && (is_step || commit.kind == CommitKind::kEnd)
                                 : commit.kind == CommitKind::kBegin;
    const Table table = {last_.index_end, commit.index_end - last_.index_end, commit.index_hash};
    if (commit.hash != HashCommit(commit, last_.hash) || !in_order ||
        table.size > (is_step ? kMaxTensorsPerStep : 0) ||
        (is_step && !steps_.empty() && commit.step <= steps_.back().step)) {
      return Damaged(steps_.empty()
                         ? "the list of steps"
                         : absl::StrCat("the list of steps, after step ", steps_.back().step));
    }
    if (!AcceptTexts(commit)) {
      return Damaged(is_step ? absl::StrCat("the tensor names of step ", commit.step)
                             : "the properties");
    }
    if (is_step) {
      const Mode mode = commit.kind == CommitKind::kTrain ? Mode::kTrain : Mode::kEval;
      steps_.push_back({commit.step, mode, commit.seed});
      tables_.push_back(table);
    }
    last_ = commit;
    begun_ = true;
    return absl::OkStatus();
  }

  bool AcceptTexts(const Commit& commit) {
    const uint64_t size = commit.texts_end - last_.texts_end;
    if (size > std::min<uint64_t>(kMaxTextBytes, journal_.texts.MostElements(file_size_)))
      return false;
    std::string bytes(size, '\0');
    if (!journal_.texts.Read(last_.texts_end, size, bytes.data()).ok() ||
        HashBytes(bytes.data(), size) != commit.texts_hash) {
      return false;
    }
    const absl::StatusOr<std::vector<std::string>> texts = SplitTexts(bytes);
    if (!texts.ok()) return false;
    if (commit.kind == CommitKind::kBegin || commit.kind == CommitKind::kEnd) {
      DumpProperties more;
      for (size_t i = 0; i + 1 < texts->size(); i += 2) more[(*texts)[i]] = (*texts)[i + 1];
      for (const auto& [name, value] : more) properties_[name] = value;
      return texts->size() == 2 * more.size();
    }
    for (const std::string& key : *texts) {
      numbers_.emplace(key, keys_.size());
      keys_.push_back(key);
    }
    return numbers_.size() == keys_.size();
  }

  // Makes `rows_` those of `step`.
  absl::Status Seek(int64_t step) {
    if (current_ != nullptr && current_->step == step) return absl::OkStatus();
    current_ = nullptr;
    const std::string place = StepPlace(name_, step);
    QP_ASSIGN_OR_RETURN(const size_t position, At(place, FindStep(steps_, step)));
    QP_RETURN_IF_ERROR(At(place, ReadRows(tables_[position])));
    current_ = &steps_[position];
    return absl::OkStatus();
  }

  absl::Status ReadRows(const Table& table) {
    constexpr char kWhat[] = "its list of tensors";
    if (table.size > journal_.index.MostElements(file_size_)) return Damaged(kWhat);
    rows_.assign(table.size, {});
    QP_RETURN_IF_ERROR(At(kWhat, journal_.index.Read(table.begin, table.size, rows_.data())));
    if (HashBytes(rows_.data(), rows_.size() * sizeof(IndexRow)) != table.hash) {
      return Damaged(kWhat);
    }
    row_of_key_.assign(keys_.size(), kAbsent);
    for (size_t i = 0; i < rows_.size(); ++i) {
      const IndexRow& row = rows_[i];
      if (row.key >= keys_.size() || std::exchange(row_of_key_[row.key], i) != kAbsent ||
          row.rank > kMaxRank || !CheckShape(row.shape()).ok()) {
        return Damaged(kWhat);
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Tensor> ReadTensor(int64_t step, const IndexRow& row) {
    const std::string& key = keys_[row.key];
    const Shape shape = row.shape();
    absl::Status status;
    if (static_cast<uint64_t>(ElementCount(shape)) <= most_values_) {
      Tensor tensor = Tensor::Uninitialized(shape);
      status = journal_.values.Read(row.offset, tensor.size(), tensor.data());
      if (status.ok() && HashTensor(step, key, tensor.view()) == row.hash) return tensor;
    }
    return AtTensor(step, row, status.ok() ? Damaged("its values") : status);
  }

  absl::Status AtTensor(int64_t step, const IndexRow& row, const absl::Status& status) const {
    return At(absl::StrCat(StepPlace(name_, step), ": ", Printable(keys_[row.key])), status);
  }

  std::string name_;
  std::unique_ptr<DiskFile> disk_;
  h5::Handle file_;
  Journal journal_;
  uint64_t file_size_ = 0;
  uint64_t most_values_ = 0;

  bool begun_ = false;
  Commit last_;
  DumpProperties properties_;
  std::vector<StepContext> steps_;
  std::vector<Table> tables_;
  std::vector<std::string> keys_;
  absl::flat_hash_map<std::string, uint64_t> numbers_;

  const StepContext* current_ = nullptr;
  std::vector<IndexRow> rows_;
  std::vector<size_t> row_of_key_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<DumpReader>> OpenJournal(std::string name,
                                                        std::unique_ptr<DiskFile> disk,
                                                        h5::Handle file) {
  auto reader = std::make_unique<JournalReader>(std::move(name), std::move(disk), std::move(file));
  QP_RETURN_IF_ERROR(reader->Load());
  return reader;
}

}  // namespace qparity::dump
