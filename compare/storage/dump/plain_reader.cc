#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "compare/storage/dump/format.h"
#include "compare/storage/dump/plain_file.h"
#include "compare/storage/dump/readers.h"
#include "compare/storage/dump/worker.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::dump {
namespace {

using Message = Worker::Message;
using Stored = DumpReader::Stored;
using Kind = Stored::Kind;

// A question's numbers are one of these and its argument. The answers' texts end with the notes,
// and the rest is:
//   kOpen, kTopGroups: the steps as numbers.
//   kList: for each tensor a text (its key), a value (its epsilon) and numbers (its kind, its three
//          flags, its rank, its sizes).
//   kRead: the values, and their remainders as numbers.
enum Question : int64_t { kOpen, kTopGroups, kList, kRead };

void Pack(const std::vector<Stored>& listed, Message& answer) {
  for (const Stored& each : listed) {
    answer.texts.push_back(each.key);
    answer.values.push_back(each.epsilon);
    answer.numbers.insert(answer.numbers.end(), {static_cast<int64_t>(each.kind), each.attribute,
                                                 each.beside, each.sorted, std::ssize(each.shape)});
    answer.numbers.insert(answer.numbers.end(), each.shape.begin(), each.shape.end());
  }
}

absl::StatusOr<std::vector<Stored>> Unpack(const Message& answer) {
  std::vector<Stored> listed;
  size_t position = 0;
  const auto next = [&] { return answer.numbers.at(position++); };
  for (size_t i = 0; i < answer.values.size(); ++i) {
    Stored stored = {.key = answer.texts.at(i),
                     .epsilon = answer.values[i],
                     .kind = static_cast<Kind>(next()),
                     .attribute = next() != 0,
                     .beside = next() != 0,
                     .sorted = next() != 0};
    for (int64_t axes = next(); axes > 0; --axes) stored.shape.push_back(next());
    QP_RETURN_IF_ERROR(CheckShape(stored.shape));
    listed.push_back(std::move(stored));
  }
  return listed;
}

absl::StatusOr<Message> Answer(PlainFile& file, const std::filesystem::path& path,
                               const Message& question) {
  const int64_t asked = question.numbers[0];
  const int64_t argument = question.numbers[1];
  Message answer;
  if (asked == kRead) {
    QP_ASSIGN_OR_RETURN(PlainValues read, file.Read(argument));
    answer = {.numbers = std::move(read.remainders), .values = std::move(read.values)};
  } else if (asked == kList) {
    QP_ASSIGN_OR_RETURN(const std::vector<Stored> listed, file.List(argument));
    Pack(listed, answer);
  } else {
    if (asked == kOpen) QP_RETURN_IF_ERROR(file.Open(path));
    QP_ASSIGN_OR_RETURN(answer.numbers, file.FindSteps(asked == kTopGroups));
  }
  for (std::string& note : file.Notes()) answer.texts.push_back(std::move(note));
  return answer;
}

// Of a signed or an unsigned integer's low 16 bits.
double Bfloat16(double bits) {
  return std::bit_cast<float>(static_cast<uint32_t>(static_cast<int32_t>(bits)) << 16);
}

// Asks a PlainFile in a Worker.
class PlainReader final : public DumpReader {
 public:
  explicit PlainReader(std::string name) : name_(std::move(name)) {}

  absl::Status Start(const std::filesystem::path& path) {
    PlainFile file;
    QP_ASSIGN_OR_RETURN(worker_, Worker::Start([&](const Message& question) {
                          return Answer(file, path, question);
                        }));
    return FetchSteps(kOpen);
  }

  bool plain() const override { return true; }
  bool finished() const override { return true; }
  const DumpProperties& properties() const override { return properties_; }
  const std::vector<StepContext>& steps() const override { return steps_; }
  std::vector<std::string> notes() const override { return notes_; }

  absl::StatusOr<std::vector<Stored>> List(int64_t step) override {
    QP_RETURN_IF_ERROR(Seek(step));
    return stored_;
  }

  absl::StatusOr<StepRecord> Read(int64_t step) override {
    QP_RETURN_IF_ERROR(Seek(step));
    StepRecord record{{.step = step}, {}};
    for (const Stored& stored : stored_) {
      QP_ASSIGN_OR_RETURN(record.tensors[stored.key], Read(step, stored.key));
    }
    return record;
  }

  absl::StatusOr<Tensor> Read(int64_t step, absl::string_view key) override {
    QP_ASSIGN_OR_RETURN(const std::vector<double> values, ReadExact(step, key));
    Tensor tensor = Tensor::Uninitialized(stored_[positions_.at(key)].shape);
    for (int64_t i = 0; i < tensor.size(); ++i) {
      tensor[i] = static_cast<float>(values[i]);
      if (std::isinf(tensor[i]) && !std::isinf(values[i])) {
        return AtTensor(step, key, BadInput("the value ", values[i], " is beyond float32"));
      }
    }
    return tensor;
  }

  absl::StatusOr<std::vector<double>> ReadExact(int64_t step, absl::string_view key) override {
    QP_ASSIGN_OR_RETURN(Message answer, FetchValues(step, key));
    return std::move(answer.values);
  }

  absl::StatusOr<std::vector<int64_t>> ReadRemainders(int64_t step,
                                                      absl::string_view key) override {
    QP_ASSIGN_OR_RETURN(Message answer, FetchValues(step, key));
    return std::move(answer.numbers);
  }

  void ReadAsBfloat16(const std::vector<std::string>& patterns) override {
    bfloat16_ = patterns;
    listed_ = std::nullopt;
  }

  absl::Status TakeTopGroupsAsSteps() override { return At(name_, FetchSteps(kTopGroups)); }

 private:
  absl::Status AtTensor(int64_t step, absl::string_view key, const absl::Status& status) const {
    return At(absl::StrCat(StepPlace(name_, step), ": ", Printable(key)), status);
  }

  absl::Status Seek(int64_t step) {
    if (listed_ == step) return absl::OkStatus();
    listed_ = std::nullopt;
    QP_RETURN_IF_ERROR(At(StepPlace(name_, step), FetchList(step)));
    listed_ = step;
    return absl::OkStatus();
  }

  absl::Status FetchSteps(Question question) {
    QP_ASSIGN_OR_RETURN(Message answer, worker_->Ask({.numbers = {question, 0}}));
    listed_ = std::nullopt;
    steps_.clear();
    for (const int64_t step : answer.numbers) steps_.push_back({.step = step});
    notes_ = std::move(answer.texts);
    return absl::OkStatus();
  }

  absl::Status FetchList(int64_t step) {
    QP_RETURN_IF_ERROR(FindStep(steps_, step).status());
    QP_ASSIGN_OR_RETURN(const Message answer, worker_->Ask({.numbers = {kList, step}}));
    QP_ASSIGN_OR_RETURN(stored_, Unpack(answer));
    positions_.clear();
    for (int64_t i = 0; i < std::ssize(stored_); ++i) {
      if (IsBfloat16(stored_[i])) stored_[i].epsilon = 0x1p-7;
      if (!positions_.emplace(stored_[i].key, i).second) {
        return BadInput("two datasets or attributes are both ", Printable(stored_[i].key),
                        "; rename one");
      }
    }
    notes_.assign(answer.texts.begin() + std::ssize(stored_), answer.texts.end());
    return absl::OkStatus();
  }

  absl::StatusOr<Message> FetchValues(int64_t step, absl::string_view key) {
    QP_RETURN_IF_ERROR(Seek(step));
    const auto found = positions_.find(key);
    if (found == positions_.end()) return At(StepPlace(name_, step), NoSuchTensor(key));
    const Stored& stored = stored_[found->second];
    if (stored.kind == Kind::kOpaque && !IsBfloat16(stored)) {
      return AtTensor(step, key,
                      BadInput("its type is two opaque bytes; if they are bfloat16, give `qparity "
                               "diff` or `qparity inspect` the flag --bfloat16 '*'"));
    }
    absl::StatusOr<Message> answer = worker_->Ask({.numbers = {kRead, found->second}});
    if (!answer.ok()) return AtTensor(step, key, answer.status());
    std::vector<double>& values = answer->values;
    if (std::ssize(values) != ElementCount(stored.shape) ||
        (!answer->numbers.empty() && answer->numbers.size() != values.size())) {
      return AtTensor(step, key, absl::DataLossError("it is damaged"));
    }
    if (IsBfloat16(stored)) std::transform(values.begin(), values.end(), values.begin(), Bfloat16);
    notes_ = answer->texts;
    return answer;
  }

  bool IsBfloat16(const Stored& stored) const {
    // An attribute of 16 bits is rather a zero point, which `fc/*` is not meant for.
    return (stored.kind == Kind::kOpaque || (stored.kind == Kind::kShorts && !stored.attribute)) &&
           std::any_of(bfloat16_.begin(), bfloat16_.end(),
                       [&](const std::string& each) { return MatchesPattern(each, stored.key); });
  }

  std::string name_;
  std::unique_ptr<Worker> worker_;
  DumpProperties properties_;
  std::vector<StepContext> steps_;
  std::vector<std::string> notes_;
  std::vector<std::string> bfloat16_;

  std::optional<int64_t> listed_;
  std::vector<Stored> stored_;
  absl::flat_hash_map<std::string, int64_t> positions_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<DumpReader>> OpenPlain(std::string name,
                                                      const std::filesystem::path& path) {
  auto reader = std::make_unique<PlainReader>(std::move(name));
  QP_RETURN_IF_ERROR(reader->Start(path));
  return reader;
}

}  // namespace qparity::dump
