#include "absl/container/flat_hash_map.h"
#include "compare/storage/dump/driver.h"
#include "compare/storage/dump/dump.h"
#include "compare/storage/dump/format.h"
#include "compare/storage/dump/readers.h"
#include "compare/storage/dump/views.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity {
namespace dump {
namespace {

std::string TextsOf(const DumpProperties& properties) {
  std::string texts;
  for (const auto& [name, value] : properties) {
    AppendText(name, texts);
    AppendText(value, texts);
  }
  return texts;
}

class JournalWriter final : public DumpWriter {
 public:
  explicit JournalWriter(std::string name) : name_(std::move(name)) {}

  absl::Status Begin(const std::filesystem::path& path, const DumpProperties& properties,
                     DumpTypes types) {
    const int64_t version =
        properties.contains(kCheckpointProperty) ? kFirstFormatVersion : kFormatVersion;
    QP_ASSIGN_OR_RETURN(disk_, DiskFile::CreateBeside(path));
    const h5::Lock lock;
    QP_ASSIGN_OR_RETURN(file_, CreateHdf5(*disk_));
    QP_ASSIGN_OR_RETURN(journal_, Journal::Create(*disk_, file_, version, types));
    QP_RETURN_IF_ERROR(WriteCommit({.kind = CommitKind::kBegin}, {}, TextsOf(properties)));
    return disk_->Publish(path, IsDump);
  }

  absl::Status Append(const StepContext& context, const std::vector<KeyedView>& tensors) override {
    QP_RETURN_IF_ERROR(status_);
    if (closed_) return absl::FailedPreconditionError(absl::StrCat(name_, ": it is closed"));
    return Settle(At(absl::StrCat("step ", context.step), WriteStep(context, tensors)));
  }

  void AddProperties(const DumpProperties& last) override {
    for (const auto& [name, value] : last) last_properties_[name] = value;
  }

  absl::Status Close() override {
    if (!status_.ok() || closed_) return status_;
    closed_ = true;
    return Settle(Finish());
  }

 private:
  absl::Status WriteStep(const StepContext& context, const std::vector<KeyedView>& tensors) {
    if (!contents_.steps.empty() && context.step <= contents_.steps.back().context.step) {
      return BadInput("steps must rise, and the last was ", contents_.steps.back().context.step);
    }
    if (tensors.size() > kMaxTensorsPerStep) {
      return BadInput("a step holds at most ", kMaxTensorsPerStep, " tensors");
    }
    std::vector<IndexRow> rows;
    rows.reserve(tensors.size());
    std::string new_keys;
    for (const KeyedView& tensor : tensors) {
      const absl::StatusOr<IndexRow> row = RowFor(context.step, tensor, new_keys);
      if (!row.ok()) return At(Printable(tensor.key.substr(0, 200)), row.status());
      rows.push_back(*row);
    }
    for (auto& [carrier, stream] : journal_.values) {
      QP_RETURN_IF_ERROR(PutValues(carrier, stream, tensors, rows));
    }
    const CommitKind kind = context.training() ? CommitKind::kTrain : CommitKind::kEval;
    QP_RETURN_IF_ERROR(
        WriteCommit({.kind = kind, .step = context.step, .seed = context.seed}, rows, new_keys));
    contents_.steps.push_back({context, rows.size()});
    return absl::OkStatus();
  }

  // Appends the tensors of one carrier, and gives their rows their offsets.
  absl::Status PutValues(DType carrier, Stream& stream, const std::vector<KeyedView>& tensors,
                         std::vector<IndexRow>& rows) {
    std::vector<iovec> pieces;
    for (const KeyedView& tensor : tensors) {
      if (CarrierOf(tensor.value.type) != carrier) continue;
      pieces.push_back(PieceOf(tensor.value.data, tensor.value.bytes()));
    }
    if (pieces.empty()) return absl::OkStatus();
    QP_ASSIGN_OR_RETURN(uint64_t offset, Put(stream, absl::MakeSpan(pieces)));
    for (size_t i = 0; i < rows.size(); ++i) {
      if (CarrierOf(rows[i].type) != carrier) continue;
      rows[i].offset = offset;
      offset += ElementCount(tensors[i].value.shape);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<IndexRow> RowFor(int64_t step, const KeyedView& tensor, std::string& new_keys) {
    if (tensor.key.empty() || tensor.key.size() > kMaxKeyBytes) {
      return BadInput("a tensor's name must have 1 to ", kMaxKeyBytes, " bytes");
    }
    const Shape& shape = tensor.value.shape;
    QP_RETURN_IF_ERROR(CheckShape(shape));
    const DType type = tensor.value.type;
    if (!journal_.values.contains(CarrierOf(type))) {
      return BadInput("it is ", DTypeName(type), ", and this dump was made for float32 alone");
    }
    const auto [entry, is_new] = known_.try_emplace(tensor.key, Known{contents_.keys.size(), step});
    if (is_new) {
      contents_.keys.push_back({tensor.key, shape, CarrierOf(type)});
      AppendText(tensor.key, new_keys);
    } else if (std::exchange(entry->second.last_step, step) == step) {
      return BadInput("two tensors have this name; rename one");
    }
    Contents::Key& key = contents_.keys[entry->second.number];
    Enclose(shape, key.largest);
    if (key.type != CarrierOf(type)) key.type = DType::kFloat64;
    const double own = EpsilonOf(type);
    IndexRow row = {
        .key = entry->second.number,
        .hash = HashTensor(step, tensor.key, tensor.value),
        .epsilon = static_cast<float>(own == 0 ? 0 : std::max(own, tensor.coarser_epsilon)),
        .rank = static_cast<uint16_t>(shape.size()),
        .type = type};
    std::copy(shape.begin(), shape.end(), row.sizes.begin());
    return row;
  }

  // All that the commit vouches for is in the file before the commit is.
  absl::Status WriteCommit(Commit commit, const std::vector<IndexRow>& rows,
                           const std::string& texts) {
    if (texts.size() > kMaxTextBytes) return BadInput("names and properties are limited to 1 GiB");
    QP_RETURN_IF_ERROR(Put(journal_.index, rows.data(), rows.size() * sizeof(IndexRow)));
    QP_RETURN_IF_ERROR(Put(journal_.texts, texts.data(), texts.size()));
    commit.index_end = journal_.index.size();
    commit.index_hash = HashBytes(rows.data(), rows.size() * sizeof(IndexRow));
    commit.texts_end = journal_.texts.size();
    commit.texts_hash = HashBytes(texts.data(), texts.size());
    commit.hash = last_hash_ = HashCommit(commit, last_hash_);
    return Put(journal_.commits, &commit, sizeof commit);
  }

  absl::Status Put(Stream& stream, const void* bytes, size_t size) {
    iovec piece = PieceOf(bytes, size);
    return Put(stream, {&piece, 1}).status();
  }

  // Appends and flushes. Gives the position of the first piece.
  absl::StatusOr<uint64_t> Put(Stream& stream, Pieces pieces) {
    absl::StatusOr<uint64_t> begin = stream.Append(pieces);
    const absl::Status flushed = begin.ok() ? stream.Flush() : begin.status();
    QP_RETURN_IF_ERROR(disk_->status());
    QP_RETURN_IF_ERROR(flushed);
    return begin;
  }

  absl::Status Flush() {
    const h5::Lock lock;
    const absl::Status flushed = h5::Check(H5Fflush(file_, H5F_SCOPE_LOCAL), "write");
    return disk_->status().ok() ? flushed : disk_->status();
  }

  // The views are new objects but for the root group, which is in the first page. So until that
  // page lands, the file is the journal as it was.
  absl::Status Finish() {
    QP_RETURN_IF_ERROR(WriteCommit({.kind = CommitKind::kEnd}, {}, TextsOf(last_properties_)));
    disk_->HoldFirstPage();
    const absl::Status added = AddViews(file_, journal_, contents_, *disk_);
    QP_RETURN_IF_ERROR(At("adding the named views", added.ok() ? Flush() : added));
    CloseHdf5();
    disk_->ReleaseFirstPage();
    return disk_->status();
  }

  // After the last step or a failure, lets go of the file.
  absl::Status Settle(const absl::Status& status) {
    if (!status.ok()) {
      status_ = {status.code(), absl::StrCat(name_, ": ", status.message(), " (the dump keeps ",
                                             Counted(contents_.steps.size(), "step"), ")")};
    }
    if (!status.ok() || closed_) {
      CloseHdf5();
      disk_.reset();
    }
    return status_;
  }

  void CloseHdf5() {
    journal_ = {};
    file_ = {};
  }

  struct Known {
    uint64_t number;
    int64_t last_step;
  };

  std::string name_;
  std::unique_ptr<DiskFile> disk_;
  h5::Handle file_;
  Journal journal_;
  Contents contents_;
  DumpProperties last_properties_;
  absl::flat_hash_map<std::string, Known> known_;
  uint64_t last_hash_ = 0;
  bool closed_ = false;
  absl::Status status_;
};

}  // namespace
}  // namespace dump

absl::Status DumpWriter::CheckTarget(const std::filesystem::path& path) {
  const std::string name = Printable(path.string());
  std::error_code ignored;
  if (!exists(path, ignored)) return absl::OkStatus();
  QP_RETURN_IF_ERROR(At(name, dump::DiskFile::LockToReplace(path, dump::IsDump).status()));
  const absl::StatusOr<std::unique_ptr<DumpReader>> old = DumpReader::Open(path);
  if (absl::IsUnimplemented(old.status())) {
    return absl::AlreadyExistsError(absl::StrCat(
        name,
        ": a newer qparity wrote it and it may be a checkpoint, so it is kept; remove it, or "
        "choose another path"));
  }
  // A dump that is too damaged to read is no checkpoint that could be resumed.
  if (!old.ok() || !(*old)->properties().contains(kCheckpointProperty)) return absl::OkStatus();
  return absl::AlreadyExistsError(
      absl::StrCat(name, ": it is a checkpoint, so it is kept; choose another path"));
}

absl::StatusOr<std::unique_ptr<DumpWriter>> DumpWriter::Create(const std::filesystem::path& path,
                                                               const DumpProperties& properties,
                                                               DumpTypes types) {
  if (!properties.contains(kCheckpointProperty)) QP_RETURN_IF_ERROR(CheckTarget(path));
  const std::string name = Printable(path.string());
  auto writer = std::make_unique<dump::JournalWriter>(name);
  QP_RETURN_IF_ERROR(At(name, writer->Begin(dump::ThroughLinks(path), properties, types)));
  return writer;
}

}  // namespace qparity
