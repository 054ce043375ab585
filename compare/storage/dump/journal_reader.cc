#include <algorithm>
#include <array>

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
  bool rounded() const override { return journal_.version == kFirstFormatVersion; }
  bool finished() const override { return last_.kind == CommitKind::kEnd; }
  const DumpProperties& properties() const override { return properties_; }
  const std::vector<StepContext>& steps() const override { return steps_; }

  absl::StatusOr<std::vector<Stored>> List(int64_t step) override {
    QP_RETURN_IF_ERROR(Seek(step));
    std::vector<Stored> stored;
    stored.reserve(rows_.size());
    for (const IndexRow& row : rows_) {
      stored.push_back({keys_[row.key], row.shape(), row.epsilon, row.type});
    }
    return stored;
  }

  absl::StatusOr<StepRecord> Read(int64_t step) override {
    QP_RETURN_IF_ERROR(Seek(step));
    StepRecord record{*current_, {}};
    QP_RETURN_IF_ERROR(CheckSizes(step));
    // The float32 tensors of a step lie end to end, so one read fills them all.
    std::vector<const Tensor*> tensors(rows_.size());
    std::vector<iovec> pieces;
    pieces.reserve(rows_.size());
    uint64_t begin = 0;
    uint64_t count = 0;
    bool together = true;
    for (size_t i = 0; i < rows_.size(); ++i) {
      const IndexRow& row = rows_[i];
      if (row.type != DType::kFloat32) continue;
      if (pieces.empty()) begin = row.offset;
      together = together && row.offset == begin + count;
      Tensor& tensor = record.tensors[keys_[row.key]] = Tensor::Uninitialized(row.shape());
      count += tensor.size();
      tensors[i] = &tensor;
      pieces.push_back({tensor.data(), tensor.size() * sizeof(float)});
    }
    const bool read = together && !pieces.empty() &&
                      journal_.values.at(DType::kFloat32).Read(begin, absl::MakeSpan(pieces)).ok();
    for (size_t i = 0; i < rows_.size(); ++i) {
      const std::string& key = keys_[rows_[i].key];
      const Tensor* tensor = read ? tensors[i] : nullptr;
      if (tensor != nullptr && HashTensor(step, key, tensor->view()) == rows_[i].hash) continue;
      QP_ASSIGN_OR_RETURN(record.tensors[key], ReadTensor(step, rows_[i]));
    }
    return record;
  }

  absl::StatusOr<Tensor> Read(int64_t step, absl::string_view key) override {
    QP_ASSIGN_OR_RETURN(const IndexRow* row, FindRow(step, key));
    return ReadTensor(step, *row);
  }

  absl::StatusOr<std::vector<double>> ReadExact(int64_t step, absl::string_view key) override {
    QP_ASSIGN_OR_RETURN(const IndexRow* row, FindRow(step, key));
    QP_ASSIGN_OR_RETURN(ExactTensor exact, ReadAs(ToExact, step, *row));
    return std::move(exact.values);
  }

  absl::StatusOr<std::vector<int64_t>> ReadRemainders(int64_t step,
                                                      absl::string_view key) override {
    QP_ASSIGN_OR_RETURN(const IndexRow* row, FindRow(step, key));
    if (row->type != DType::kInt64 && row->type != DType::kUint64) return std::vector<int64_t>();
    QP_ASSIGN_OR_RETURN(ExactTensor exact, ReadAs(ToExact, step, *row));
    return std::move(exact.remainders);
  }

  absl::StatusOr<ExactTensors> ReadWide(int64_t step) override {
    QP_RETURN_IF_ERROR(Seek(step));
    QP_RETURN_IF_ERROR(CheckSizes(step));
    ExactTensors wide;
    for (const IndexRow& row : rows_) {
      if (!IsWide(row.type)) continue;
      QP_ASSIGN_OR_RETURN(wide[keys_[row.key]], ReadAs(ToExact, step, row));
    }
    return wide;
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
          static_cast<size_t>(row.type) >= (rounded() ? 1 : kDTypeCount) || row.rank > kMaxRank ||
          !CheckShape(row.shape()).ok()) {
        return Damaged(kWhat);
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<const IndexRow*> FindRow(int64_t step, absl::string_view key) {
    QP_RETURN_IF_ERROR(Seek(step));
    if (const auto number = numbers_.find(key); number != numbers_.end()) {
      const size_t row = row_of_key_[number->second];
      if (row != kAbsent) return &rows_[row];
    }
    return At(StepPlace(name_, step), NoSuchTensor(key));
  }

  // Fails unless the file could hold so many elements of the row's type. Ask before memory is set
  // aside for them.
  absl::Status CheckSize(int64_t step, const IndexRow& row, uint64_t count) {
    const absl::StatusOr<Stream*> stream = journal_.Values(*disk_, row.type);
    if (!stream.ok()) return AtTensor(step, row, stream.status());
    if (count <= (*stream)->MostElements(file_size_)) return absl::OkStatus();
    return AtTensor(step, row, Damaged("its values"));
  }

  absl::Status CheckSizes(int64_t step) {
    std::array<uint64_t, kDTypeCount> counts = {};
    std::array<std::pair<int64_t, const IndexRow*>, kDTypeCount> largest = {};
    for (const IndexRow& row : rows_) {
      const auto carrier = static_cast<size_t>(CarrierOf(row.type));
      const int64_t count = ElementCount(row.shape());
      counts[carrier] += count;
      if (count >= largest[carrier].first) largest[carrier] = {count, &row};
    }
    for (size_t carrier = 0; carrier < kDTypeCount; ++carrier) {
      const IndexRow* row = largest[carrier].second;
      if (row != nullptr) QP_RETURN_IF_ERROR(CheckSize(step, *row, counts[carrier]));
    }
    return absl::OkStatus();
  }

  // After CheckSize.
  absl::Status ReadInto(int64_t step, const IndexRow& row, void* elements) {
    const TypedView view(row.type, elements, row.shape());
    const absl::Status status = journal_.values.at(CarrierOf(row.type))
                                    .Read(row.offset, ElementCount(view.shape), elements);
    if (status.ok() && HashTensor(step, keys_[row.key], view) == row.hash) return status;
    return AtTensor(step, row, status.ok() ? Damaged("its values") : status);
  }

  template <typename Result>
  absl::StatusOr<Result> ReadAs(Result (*convert)(const TypedView&), int64_t step,
                                const IndexRow& row) {
    const int64_t count = ElementCount(row.shape());
    QP_RETURN_IF_ERROR(CheckSize(step, row, count));
    const auto bytes = std::make_unique_for_overwrite<char[]>(count * ElementBytes(row.type));
    QP_RETURN_IF_ERROR(ReadInto(step, row, bytes.get()));
    return convert({row.type, bytes.get(), row.shape()});
  }

  absl::StatusOr<Tensor> ReadTensor(int64_t step, const IndexRow& row) {
    if (row.type != DType::kFloat32) return ReadAs(ToFloat32, step, row);
    QP_RETURN_IF_ERROR(CheckSize(step, row, ElementCount(row.shape())));
    Tensor tensor = Tensor::Uninitialized(row.shape());
    QP_RETURN_IF_ERROR(ReadInto(step, row, tensor.data()));
    return tensor;
  }

  absl::Status AtTensor(int64_t step, const IndexRow& row, const absl::Status& status) const {
    return At(absl::StrCat(StepPlace(name_, step), ": ", Printable(keys_[row.key])), status);
  }

  std::string name_;
  std::unique_ptr<DiskFile> disk_;
  h5::Handle file_;
  Journal journal_;
  uint64_t file_size_ = 0;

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
