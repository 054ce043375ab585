#include <cmath>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "compare/dump/format.h"
#include "compare/dump/plain_file.h"
#include "compare/dump/readers.h"
#include "compare/dump/worker.h"
#include "engine/core/status.h"
#include "engine/core/text.h"

namespace qparity::dump {
namespace {

using Message = Worker::Message;

// A question's numbers are one of these and its argument. The answers are:
//   kOpen: the steps as numbers, and the notes as texts.
//   kList: for each tensor a text (its key), a value (its epsilon) and numbers (whether it is a
//          text, its rank, its sizes); then the notes.
//   kRead: the values.
enum Question : int64_t { kOpen, kList, kRead };

absl::StatusOr<Message> Answer(PlainFile& file, const std::filesystem::path& path,
                               const Message& question) {
  const int64_t argument = question.numbers[1];
  Message answer;
  if (question.numbers[0] == kRead) {
    QP_ASSIGN_OR_RETURN(answer.values, file.Read(argument));
    return answer;
  }
  if (question.numbers[0] == kOpen) {
    QP_ASSIGN_OR_RETURN(answer.numbers, file.Open(path));
  } else {
    QP_ASSIGN_OR_RETURN(const std::vector<DumpReader::Stored> listed, file.List(argument));
    for (const DumpReader::Stored& each : listed) {
      answer.texts.push_back(each.key);
      answer.values.push_back(each.epsilon);
      answer.numbers.insert(answer.numbers.end(), {each.text ? 1 : 0, std::ssize(each.shape)});
      answer.numbers.insert(answer.numbers.end(), each.shape.begin(), each.shape.end());
    }
  }
  for (std::string& note : file.Notes()) answer.texts.push_back(std::move(note));
  return answer;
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
    QP_ASSIGN_OR_RETURN(Message answer, worker_->Ask({.numbers = {kOpen, 0}}));
    for (const int64_t step : answer.numbers) steps_.push_back({.step = step});
    notes_ = std::move(answer.texts);
    return absl::OkStatus();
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
    QP_RETURN_IF_ERROR(Seek(step));
    const auto found = positions_.find(key);
    if (found == positions_.end()) return At(StepPlace(name_, step), NoSuchTensor(key));
    absl::StatusOr<Message> answer = worker_->Ask({.numbers = {kRead, found->second}});
    if (!answer.ok()) return AtTensor(step, key, answer.status());
    if (std::ssize(answer->values) != ElementCount(stored_[found->second].shape)) {
      return AtTensor(step, key, absl::DataLossError("it is damaged"));
    }
    return std::move(answer->values);
  }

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

  absl::Status FetchList(int64_t step) {
    QP_RETURN_IF_ERROR(FindStep(steps_, step).status());
    QP_ASSIGN_OR_RETURN(const Message answer, worker_->Ask({.numbers = {kList, step}}));
    stored_.assign(answer.values.size(), {});
    positions_.clear();
    size_t next = 0;
    for (int64_t i = 0; i < std::ssize(stored_); ++i) {
      Stored& stored = stored_[i];
      stored = {answer.texts.at(i), {}, answer.values[i], answer.numbers.at(next++) != 0};
      for (int64_t axes = answer.numbers.at(next++); axes > 0; --axes) {
        stored.shape.push_back(answer.numbers.at(next++));
      }
      QP_RETURN_IF_ERROR(CheckShape(stored.shape));
      if (!positions_.emplace(stored.key, i).second) {
        return absl::DataLossError(
            absl::StrCat("it is damaged: two datasets are named ", Printable(stored.key)));
      }
    }
    notes_.assign(answer.texts.begin() + std::ssize(stored_), answer.texts.end());
    return absl::OkStatus();
  }

  std::string name_;
  std::unique_ptr<Worker> worker_;
  DumpProperties properties_;
  std::vector<StepContext> steps_;
  std::vector<std::string> notes_;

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
