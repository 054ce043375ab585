#include "harness/accuracy.h"

#include <algorithm>

#include "qparity/core.h"

namespace qparity {
namespace {

// Null if the model does not classify.
const std::string* LabelsKey(const Graph& graph) {
  const Node* loss = graph.FindNode(LayerOf(graph.loss));
  const bool classifies = loss != nullptr && std::holds_alternative<ops::CrossEntropy>(loss->op);
  return classifies ? &loss->inputs[1] : nullptr;
}

class ScoreTap : public Tap {
 public:
  ScoreTap(const Graph& graph, StepRecord& record)
      : scores_(graph.output), labels_(*LabelsKey(graph)), record_(record) {}

  void Record(absl::string_view key, const View& value) override {
    if (key == scores_ || key == labels_) record_.tensors[std::string(key)] = Tensor(value);
  }

 private:
  const std::string& scores_;
  const std::string& labels_;
  StepRecord& record_;
};

}  // namespace

void Accuracy::Add(const Graph& graph, const StepRecord& record) {
  const std::string* key = LabelsKey(graph);
  const Tensor* scores = record.Find(graph.output);
  const Tensor* labels = key == nullptr ? nullptr : record.Find(*key);
  if (scores == nullptr || labels == nullptr) return;
  const int64_t classes = scores->size() / labels->size();
  for (int64_t row = 0; row < labels->size(); ++row) {
    const float* begin = scores->data() + row * classes;
    const int64_t best = std::max_element(begin, begin + classes) - begin;
    right_ += static_cast<float>(best) == (*labels)[row] ? 1 : 0;
    ++seen_;
  }
}

std::optional<double> Accuracy::share() const {
  if (seen_ == 0) return std::nullopt;
  return static_cast<double>(right_) / static_cast<double>(seen_);
}

absl::StatusOr<std::optional<double>> MeasureAccuracy(const Graph& graph, Engine& engine,
                                                      const Steps& steps) {
  Accuracy accuracy;
  for (int64_t index = 0; LabelsKey(graph) != nullptr && index < steps.count; ++index) {
    const Step step = steps.at(index);
    StepRecord record{step.context, step.batch};
    ScoreTap tap(graph, record);
    QP_RETURN_IF_ERROR(engine.RunStep(step, &tap));
    accuracy.Add(graph, record);
  }
  return accuracy.share();
}

}  // namespace qparity
