// An engine of your own as one side of a comparison. This one is written by hand for one model:
// a linear layer without a bias, a squared error, and plain SGD.

#include <qparity/qparity.h>

#include <iostream>

namespace {

namespace qp = qparity;

constexpr int64_t kRows = 8;
constexpr int64_t kFeatures = 5;
constexpr float kLearningRate = 0.1F;
constexpr char kWeight[] = "fc/weight";

class OwnEngine : public qp::Engine {
 public:
  explicit OwnEngine(qp::TensorMap state) : state_(std::move(state)) {}

  // Each tensor goes to the tap as soon as it is made, and is read only afterwards.
  absl::Status RunStep(const qp::Step& step, qp::Tap* tap) override {
    const auto report = [&](const char* key, qp::Tensor& tensor) {
      if (tap != nullptr) tap->Record(key, tensor.view());
    };
    const qp::Tensor& x = step.batch.at("data/input");
    const qp::Tensor& target = step.batch.at("data/target");
    qp::Tensor& weight = state_.at(kWeight);

    qp::Tensor y({kRows, 1});
    for (int64_t i = 0; i < x.size(); ++i) y[i / kFeatures] += x[i] * weight[i % kFeatures];
    report("fc/output", y);

    qp::Tensor loss = qp::Tensor::Scalar(0);
    qp::Tensor dy({kRows, 1});
    for (int64_t row = 0; row < kRows; ++row) {
      const float error = y[row] - target[row];
      loss[0] += error * error / kRows;
      dy[row] = 2 * error / kRows;
    }
    report("loss/output", loss);
    if (!step.context.training()) return absl::OkStatus();
    report("loss/input.grad", dy);

    qp::Tensor dw({1, kFeatures});
    for (int64_t i = 0; i < x.size(); ++i) dw[i % kFeatures] += x[i] * dy[i / kFeatures];
    report("fc/weight.grad", dw);

    for (int64_t i = 0; i < kFeatures; ++i) weight[i] -= kLearningRate * dw[i];
    report(kWeight, weight);
    return absl::OkStatus();
  }

  qp::TensorMap ExportState() const override { return state_; }

  absl::Status ImportState(const qp::TensorMap& state) override {
    for (const auto& [key, value] : state) state_.at(key) = value;
    return absl::OkStatus();
  }

 private:
  qp::TensorMap state_;
};

qp::Step RandomStep(int64_t number) {
  const qp::RandomStream random(0, "data", number);
  qp::Tensor x({kRows, kFeatures});
  qp::Tensor target({kRows, 1});
  for (int64_t i = 0; i < x.size(); ++i) {
    x[i] = random.Normal(i);
    target[i / kFeatures] += x[i];
  }
  return {{.step = number}, {{"data/input", x}, {"data/target", target}}};
}

}  // namespace

int main() {
  const qp::Model model{
      .inputs = {{"input", {qp::kBatch, kFeatures}}, {"target", {qp::kBatch, 1}}},
      .layers = {{"fc", qp::ops::Linear{.out_features = 1, .bias = false}, {"input"}},
                 {"loss", qp::ops::MeanSquaredError{}, {"fc", "target"}}},
      .output = "fc",
      .loss = "loss"};
  const qp::Side own{"own", [](const qp::Graph& graph, uint64_t seed) {
                       return std::make_unique<OwnEngine>(qp::InitialState(graph, seed));
                     }};
  const auto graph = qp::BuildGraph(model, qp::Sgd{.learning_rate = kLearningRate});
  const auto verdict =
      graph.ok() ? qp::Compare(*graph, {qp::MakeSide({}), own}, {50, RandomStep}) : graph.status();
  if (!verdict.ok()) {
    std::cerr << verdict.status().message() << "\n";
    return 2;
  }
  std::cout << qp::VerdictText(*verdict);
  return qp::ExitCode(verdict->outcome);
}
