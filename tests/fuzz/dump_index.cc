// An input is the contents of a journal. It is put into a sound HDF5 file and given the right
// hashes, so that it meets the checks behind those, and libhdf5 sees nothing damaged.
#include <cstring>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "compare/judge/diff/audit.h"
#include "compare/storage/dump/driver.h"
#include "compare/storage/dump/format.h"
#include "qparity/compare.h"
#include "qparity/core.h"
#include "tests/fuzz/target.h"
#include "tests/support/status.h"

namespace qparity::fuzz {
namespace {

using dump::Commit;
using dump::IndexRow;
using testing::Must;

// The parts of an input. Properties are lines; the rest is as it is stored, but a commit's
// `texts_end` counts from the end of the properties.
enum Part { kCommits, kIndex, kKeys, kValues, kProperties, kPartCount };
constexpr char kBetweenParts[] = "\n--part--\n";

Inputs PartsOf(const std::string& input) {
  Inputs parts = absl::StrSplit(input, kBetweenParts);
  parts.resize(kPartCount);
  return parts;
}

template <typename Record>
std::vector<Record> RecordsIn(const std::string& bytes) {
  std::vector<Record> records(bytes.size() / sizeof(Record));
  std::copy_n(bytes.data(), records.size() * sizeof(Record),
              reinterpret_cast<char*>(records.data()));
  return records;
}

// As much of [begin, end) as there is.
template <typename List>
auto Between(const List& list, uint64_t begin, uint64_t end) {
  return absl::MakeConstSpan(list).subspan(std::min<uint64_t>(begin, list.size()), end - begin);
}

void SealRow(IndexRow& row, int64_t step, const Inputs& keys, const std::vector<float>& values) {
  if (row.key >= keys.size() || row.rank > kMaxRank || !dump::CheckShape(row.shape()).ok()) return;
  const uint64_t size = ElementCount(row.shape());
  const absl::Span<const float> held = Between(values, row.offset, row.offset + size);
  if (held.size() != size) return;
  row.hash = dump::HashTensor(step, keys[row.key], {held.data(), row.shape()});
}

template <typename List>
void Put(const List& list, dump::Stream& stream) {
  iovec piece = dump::PieceOf(list.data(), list.size() * sizeof(list[0]));
  Must(stream.Append({&piece, 1}));
  Must(stream.Flush());
}

void WriteJournal(const Inputs& parts, const std::filesystem::path& path) {
  std::string texts;
  for (const absl::string_view line : absl::StrSplit(parts[kProperties], '\n')) {
    dump::AppendText(line, texts);
  }
  const uint64_t properties_end = texts.size();
  texts += parts[kKeys];
  const Inputs keys = dump::SplitTexts(parts[kKeys]).value_or(Inputs());
  const auto values = RecordsIn<float>(parts[kValues]);
  auto rows = RecordsIn<IndexRow>(parts[kIndex]);
  auto commits = RecordsIn<Commit>(parts[kCommits]);
  Commit last;
  for (Commit& commit : commits) {
    for (uint64_t i = last.index_end; i < std::min<uint64_t>(commit.index_end, rows.size()); ++i) {
      SealRow(rows[i], commit.step, keys, values);
    }
    commit.texts_end += properties_end;
    const auto own_rows = Between(rows, last.index_end, commit.index_end);
    const auto own_texts = Between(texts, last.texts_end, commit.texts_end);
    commit.index_hash = dump::HashBytes(own_rows.data(), own_rows.size() * sizeof(IndexRow));
    commit.texts_hash = dump::HashBytes(own_texts.data(), own_texts.size());
    commit.hash = dump::HashCommit(commit, last.hash);
    last = commit;
  }
  const auto disk = Must(dump::DiskFile::CreateBeside(path));
  const h5::Lock lock;
  const h5::Handle file = Must(dump::CreateHdf5(*disk));
  dump::Journal journal =
      Must(dump::Journal::Create(*disk, file, dump::kFormatVersion, DumpTypes::kAny));
  Put(commits, journal.commits);
  Put(rows, journal.index);
  Put(texts, journal.texts);
  Put(values, journal.values.at(DType::kFloat32));
  Must(disk->Publish(path, [](dump::DiskFile& /*earlier*/) { return true; }));
}

// What opens is also judged, which holds its graph and shapes against the referee's expectations.
absl::Status RunDump(const std::string& input) {
  const std::filesystem::path path = Scratch().path() / "input.h5";
  WriteJournal(PartsOf(input), path);
  QP_ASSIGN_OR_RETURN(const OpenedDump dump, OpenedDump::Open(path));
  for (const StepContext& step : dump.reader->steps()) {
    QP_RETURN_IF_ERROR(dump.reader->List(step.step).status());
    QP_RETURN_IF_ERROR(dump.reader->Read(step.step).status());
    QP_RETURN_IF_ERROR(dump.reader->ReadWide(step.step).status());
  }
  if (dump.header.graph && !IsTiny(*dump.header.graph, 2)) return absl::OkStatus();
  if (dump.header.graph) Audit(dump).IgnoreError();
  return Diff(path, TinyRun() / "eager.h5").status();
}

template <typename Record>
void AppendRecord(const Record& record, std::string& bytes) {
  bytes.append(reinterpret_cast<const char*>(&record), sizeof record);
}

// The first steps of a real dump.
std::string InputFrom(const std::filesystem::path& path, int64_t steps, bool with_graph) {
  const std::unique_ptr<DumpReader> reader = Must(DumpReader::Open(path));
  Inputs parts(kPartCount);
  parts[kProperties] = "run\n" + reader->properties().at("run");
  if (with_graph) parts[kProperties] += "\ngraph\n" + reader->properties().at("graph");
  std::map<std::string, uint64_t> numbers;
  Commit commit;
  AppendRecord(commit, parts[kCommits]);
  for (int64_t step = 0; step < steps; ++step) {
    const StepRecord record = Must(reader->Read(step));
    for (const auto& [key, tensor] : record.tensors) {
      const auto [number, is_new] = numbers.emplace(key, numbers.size());
      if (is_new) dump::AppendText(key, parts[kKeys]);
      IndexRow row = {.key = number->second,
                      .offset = parts[kValues].size() / sizeof(float),
                      .epsilon = 0x1p-23,
                      .rank = static_cast<uint16_t>(tensor.shape().size())};
      std::copy(tensor.shape().begin(), tensor.shape().end(), row.sizes.begin());
      AppendRecord(row, parts[kIndex]);
      for (const float value : tensor) AppendRecord(value, parts[kValues]);
    }
    commit = {
        .kind = record.context.training() ? dump::CommitKind::kTrain : dump::CommitKind::kEval,
        .step = step,
        .index_end = parts[kIndex].size() / sizeof(IndexRow),
        .texts_end = parts[kKeys].size()};
    AppendRecord(commit, parts[kCommits]);
  }
  commit.kind = dump::CommitKind::kEnd;
  AppendRecord(commit, parts[kCommits]);
  return absl::StrJoin(parts, kBetweenParts);
}

Inputs DumpSeeds() {
  const std::filesystem::path path = TinyRun() / "eager.h5";
  return {InputFrom(path, 0, false), InputFrom(path, 1, false), InputFrom(path, 1, true),
          InputFrom(path, 2, true), InputFrom(TinyRun() / "static.h5", 1, true)};
}

// Changes a word of the properties, or a 32-bit field of the rest.
std::string MutateDump(const std::string& input, std::mt19937& random) {
  constexpr std::array<uint32_t, 10> kEdges = {0,  1,        2,        3,          9,
                                               64, 1U << 16, 1U << 31, 0x7F800000, ~0U};
  static const Inputs words = OpTypes();
  Inputs parts = PartsOf(input);
  std::string& part = parts[random() % kProperties];
  if (random() % 2 == 0 || part.size() < sizeof(uint32_t)) {
    parts[kProperties] = MutateText(parts[kProperties], words, random);
  } else {
    const size_t field = random() % (part.size() / sizeof(uint32_t));
    std::memcpy(&part[field * sizeof(uint32_t)], &Pick(kEdges, random), sizeof(uint32_t));
  }
  return absl::StrJoin(parts, kBetweenParts);
}

}  // namespace

Target DumpIndexTarget() {
  return {RunDump, DumpSeeds, {"@before", "@bound", ".grad", "null"}, MutateDump};
}

}  // namespace qparity::fuzz
