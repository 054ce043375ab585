#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "engine/core/text.h"
#include "qparity/core.h"
#include "qparity/static.h"
#include "static/compiler.h"
#include "static/run/executable.h"

namespace qparity::compiled {
namespace {

// What is elided is the same for every batch size. Every graph was built with this one.
constexpr int64_t kAnyBatchSize = 2;

// "[batch, 1, 28, 28]"
std::string PatternText(const Shape& pattern) {
  const auto write = [](std::string* out, int64_t size) {
    absl::StrAppend(out, size == kBatch ? "batch" : std::to_string(size));
  };
  return absl::StrCat("[", absl::StrJoin(pattern, ", ", write), "]");
}

class StaticEngine final : public Engine {
 public:
  StaticEngine(const Graph& graph, uint64_t seed, Options options)
      : graph_(graph),
        options_(std::move(options)),
        inputs_(InputShapes(graph, kBatch)),
        state_(InitialState(graph, seed)) {}

  absl::Status RunStep(const Step& step, Tap* tap) override {
    if (step.context.training() && graph_.loss.empty()) {
      return BadInput("the model has no loss, so it cannot train; give it one, or run eval steps");
    }
    QP_ASSIGN_OR_RETURN(const int64_t batch_size, BatchSize(step.batch));
    QP_ASSIGN_OR_RETURN(Executable* const executable, Prepare(step.context.mode, batch_size));
    return executable->Run(step, *options_.kernels, tap);
  }

  TensorMap ExportState() const override { return state_; }

  absl::Status ImportState(const TensorMap& state) override {
    for (const auto& [key, value] : state) QP_RETURN_IF_ERROR(CheckState(key, value.shape()));
    // In place, as the executables hold the addresses.
    for (const auto& [key, value] : state) {
      std::copy(value.begin(), value.end(), state_.at(key).begin());
    }
    return absl::OkStatus();
  }

  Elisions Elided(Mode mode) const override {
    for (const auto& [variant, cached] : cache_) {
      if (variant.first == mode) return cached.compiled.program.elided;
    }
    const absl::StatusOr<Cached*> cached = FindOrCompile(mode, kAnyBatchSize);
    // A program that does not compile elides nothing, and RunStep says why.
    return cached.ok() ? (*cached)->compiled.program.elided : Elisions();
  }

 private:
  struct Cached {
    Compiled compiled;
    // Empty until its first step, and again when the arena has moved.
    std::optional<Executable> executable;
  };

  absl::Status CheckState(const std::string& key, const Shape& shape) const {
    const auto found = state_.find(key);
    if (found == state_.end()) {
      std::vector<std::string> known;
      for (const auto& entry : state_) known.push_back(entry.first);
      return BadInput("the model has no state \"", Printable(key), "\"; ", Suggestion(key, known));
    }
    if (shape == found->second.shape()) return absl::OkStatus();
    return BadInput("the value for ", key, " is ", ShapeText(shape), "; it must be ",
                    ShapeText(found->second.shape()));
  }

  // Fails unless each input is there and has its shape, with one batch size for all.
  absl::StatusOr<int64_t> BatchSize(const TensorMap& batch) const {
    std::optional<int64_t> size;
    for (const auto& [key, pattern] : inputs_) {
      const auto found = batch.find(key);
      if (found == batch.end()) {
        return BadInput("the batch has no ", key, "; add a tensor of shape ", PatternText(pattern));
      }
      const Shape& shape = found->second.shape();
      if (found->second.size() == 0) {
        return BadInput(key, " is empty; give it the shape ", PatternText(pattern));
      }
      const bool size_known = size.has_value();
      bool fits = shape.size() == pattern.size();
      for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
        if (pattern[axis] == kBatch && !size) size = shape[axis];
        fits = shape[axis] == (pattern[axis] == kBatch ? *size : pattern[axis]);
      }
      if (fits) continue;
      return BadInput(key, " is ", ShapeText(shape), "; it must be ", PatternText(pattern),
                      size_known ? absl::StrCat(", in a batch of ", *size) : "");
    }
    return size.value_or(kAnyBatchSize);
  }

  absl::StatusOr<Cached*> FindOrCompile(Mode mode, int64_t batch_size) const {
    const std::pair variant(mode, batch_size);
    if (!cache_.contains(variant)) {
      QP_ASSIGN_OR_RETURN(Compiled compiled, Compile(graph_, mode, batch_size, options_));
      cache_[variant].compiled = std::move(compiled);
    }
    return &cache_.at(variant);
  }

  absl::StatusOr<Executable*> Prepare(Mode mode, int64_t batch_size) {
    QP_ASSIGN_OR_RETURN(Cached* const cached, FindOrCompile(mode, batch_size));
    if (cached->executable) return &*cached->executable;
    const Compiled& compiled = cached->compiled;
    if (compiled.plan.size > arena_.size()) {
      for (auto& entry : cache_) entry.second.executable.reset();
      arena_ = Tensor();  // Frees the old one first.
      arena_ = Tensor({compiled.plan.size});
    }
    QP_ASSIGN_OR_RETURN(cached->executable,
                        Executable::Link(compiled.program, compiled.plan, state_, arena_.data(),
                                         options_.poison_arena));
    return &*cached->executable;
  }

  const Graph graph_;
  const Options options_;
  // By key, with kBatch left in.
  const ShapeMap inputs_;
  TensorMap state_;
  // Serves every program, and is as large as the largest needs.
  Tensor arena_;
  // By mode and batch size.
  mutable std::map<std::pair<Mode, int64_t>, Cached> cache_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> MakeEngine(const Graph& graph, uint64_t seed,
                                                   Options options) {
  QP_RETURN_IF_ERROR(CheckOptions(options));
  if (options.kernels == nullptr) {
    QP_ASSIGN_OR_RETURN(options.kernels, MakeKernels());
  }
  return std::make_unique<StaticEngine>(graph, seed, std::move(options));
}

}  // namespace qparity::compiled
