// Writes made-up steps as a dump, or as bare bytes, and prints the time taken. See dumps.py.

#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <iostream>
#include <random>

#include "absl/strings/numbers.h"
#include "compare/judge/run/run_header.h"
#include "qparity/core.h"

namespace qparity {
namespace {

using Clock = std::chrono::steady_clock;

// Tensors that lie end to end in memory, so that one write() can take a whole step.
class Workload {
 public:
  Workload() : values_({1 << 20}) {
    std::normal_distribution<float> normal;
    for (float& value : values_) value = normal(random_);
  }

  // 60 tensors and 550 KB in every step: 40 of up to 64 elements, and 20 of 1,000 to 50,000.
  void AddMixed() {
    for (int i = 0; i < 60; ++i) {
      const int64_t size =
          i % 3 == 0 ? 1000 + 49'000 / ((1 + i / 3) * (8 + i / 3) / 8) * 14 / 15 : 1 + i * 17 % 64;
      Add(absl::StrCat("layer", i / 3, "/tensor", i % 3), {size}, always_);
    }
  }

  // What `qparity run` stores of LeNet: every 13th step is an eval step, and every 50th has the
  // state. With `bounds`, each gradient also has a bound in half the steps, at random.
  void AddLenet(bool bounds) {
    const std::vector<std::pair<std::string, Shape>> layers = {{"conv1", {6, 1, 5, 5}},
                                                               {"conv2", {16, 6, 5, 5}},
                                                               {"fc1", {120, 400}},
                                                               {"fc2", {84, 120}},
                                                               {"fc3", {10, 84}}};
    for (const auto& [layer, shape] : layers) {
      for (const char* buffer : {".input_quant/state", ".input_quant/accum", ".input_quant/scale",
                                 ".weight_quant/scale"}) {
        Add(layer + buffer, {}, always_);
        Add(layer + buffer + "@before", {}, state_);
      }
      for (const auto& [name, size] : {std::pair{"/weight", shape}, {"/bias", Shape{shape[0]}}}) {
        Add(layer + name + ".grad", size, training_);
        Add(layer + name + "@before", size, state_);
        Add(layer + name + ".momentum@before", size, state_);
        if (bounds) Add(layer + name + ".grad@bound", {}, bounds_);
      }
    }
    Add("loss/output", {}, always_);
  }

  StepContext Context(int64_t step) const {
    return {step, !training_.empty() && step % 13 == 12 ? Mode::kEval : Mode::kTrain};
  }

  std::vector<KeyedView> Tensors(int64_t step) {
    std::vector<KeyedView> tensors;
    if (step % 50 == 0) tensors = state_;
    tensors.insert(tensors.end(), always_.begin(), always_.end());
    for (size_t i = 0; i < training_.size() && Context(step).training(); ++i) {
      tensors.push_back(training_[i]);
      if (!bounds_.empty() && random_() % 2 == 0) tensors.push_back(bounds_[i]);
    }
    const float* next = values_.data();
    for (KeyedView& tensor : tensors) {
      tensor.value.data = next;
      next += ElementCount(tensor.value.shape);
    }
    return tensors;
  }

 private:
  static void Add(std::string key, Shape shape, std::vector<KeyedView>& to) {
    to.push_back({std::move(key), {nullptr, std::move(shape)}});
  }

  std::mt19937 random_{1};
  Tensor values_;
  std::vector<KeyedView> always_;
  std::vector<KeyedView> training_;
  std::vector<KeyedView> state_;
  std::vector<KeyedView> bounds_;
};

// The peer: one write() a step, and nothing else.
class RawWriter final : public DumpWriter {
 public:
  explicit RawWriter(const std::string& path)
      : file_(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {}

  absl::Status Append(const StepContext& /*context*/,
                      const std::vector<KeyedView>& tensors) override {
    const void* begin = tensors.front().value.data;
    const TypedView& last = tensors.back().value;
    const ssize_t size =
        static_cast<const char*>(last.data) + last.bytes() - static_cast<const char*>(begin);
    return write(file_, begin, size) == size ? absl::OkStatus() : BadInput("cannot write");
  }
  void AddProperties(const DumpProperties& /*last*/) override {}

  absl::Status Close() override {
    return close(file_) == 0 ? absl::OkStatus() : BadInput("cannot close");
  }

 private:
  int file_;
};

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

absl::Status Measure(const std::vector<std::string>& words) {
  int64_t steps = 0;
  if (words.size() < 4 || !absl::SimpleAtoi(words[2], &steps)) {
    return BadInput("usage: dump_speed raw|dump mixed|lenet|bounds STEPS FILE [RUN_ID]");
  }
  Workload workload;
  if (words[1] == "mixed") {
    workload.AddMixed();
  } else {
    workload.AddLenet(words[1] == "bounds");
  }

  Clock::time_point start = Clock::now();
  std::unique_ptr<DumpWriter> writer;
  if (words[0] == "raw") {
    writer = std::make_unique<RawWriter>(words[3]);
  } else {
    const RunHeader header{.run_id = words.size() > 4 ? words[4] : ""};
    QP_ASSIGN_OR_RETURN(writer, DumpWriter::Create(words[3], WriteHeader(header)));
  }
  const double creating = SecondsSince(start);
  double appending = 0;
  for (int64_t step = 0; step < steps; ++step) {
    const std::vector<KeyedView> tensors = workload.Tensors(step);
    start = Clock::now();
    QP_RETURN_IF_ERROR(writer->Append(workload.Context(step), tensors));
    appending += SecondsSince(start);
  }
  start = Clock::now();
  QP_RETURN_IF_ERROR(writer->Close());
  std::cout << creating << " " << appending << " " << SecondsSince(start) << "\n";
  return absl::OkStatus();
}

}  // namespace
}  // namespace qparity

int main(int argc, char** argv) {
  const absl::Status status = qparity::Measure({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
