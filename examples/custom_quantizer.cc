// A quantizer of your own, trained on both engines.

#include <qparity/qparity.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <memory>

namespace {

namespace qp = qparity;

// Fixed point: the distance between levels is a power of two, so hardware can rescale by a shift.
class PowerOfTwo final : public qp::Quantizer {
 public:
  static constexpr char kKind[] = "example.power_of_two";

  static absl::StatusOr<qp::QuantizerPtr> Make(const qp::Settings& settings) {
    auto quantizer = std::make_shared<PowerOfTwo>();
    qp::SettingsReader read(settings);
    read("bits", quantizer->bits_);
    QP_RETURN_IF_ERROR(read.Finish());
    if (quantizer->bits_ < 2 || quantizer->bits_ > 16) {
      return qp::BadSetting("bits", "bits must be from 2 to 16");
    }
    return qp::QuantizerPtr(quantizer);
  }

  qp::QuantizerSpec spec() const override { return {kKind, {{"bits", bits_}}}; }

  absl::StatusOr<qp::QuantizerState> InitialState(const qp::Shape&) const override {
    return qp::QuantizerState{.buffers = {{"scale", qp::Tensor::Scalar(1)}}};
  }

  void Observe(const qp::QuantizerCall& call, absl::Span<const qp::View> buffers) const override {
    if (!call.context.training()) return;
    float largest = 1e-8F;
    for (const float x : call.x) largest = std::max(largest, std::abs(x));
    buffers[0][0] = std::exp2(std::round(std::log2(largest / HighestLevel())));
  }

  void Apply(const qp::QuantizerCall& call, const qp::View& y) const override {
    const float scale = call.buffers[0][0];
    const float top = HighestLevel();
    std::transform(call.x.begin(), call.x.end(), y.data, [=](float x) {
      return std::clamp(std::nearbyint(x / scale), -top, top) * scale;
    });
  }

  // A clipped activation takes no gradient. A clipped weight does, or it could never come back.
  void InputGradient(const qp::QuantizerCall& call, const qp::ConstView& dy,
                     const qp::QuantizerGradients& out) const override {
    const float limit = call.buffers[0][0] * HighestLevel();
    std::transform(call.x.begin(), call.x.end(), dy.data, out.x.data,
                   [=](float x, float gradient) { return std::abs(x) <= limit ? gradient : 0; });
  }
  void WeightGradient(const qp::QuantizerCall&, const qp::ConstView& dy,
                      const qp::QuantizerGradients& out) const override {
    std::copy(dy.begin(), dy.end(), out.x.data);
  }
  void OutputGradient(const qp::QuantizerCall& call, const qp::ConstView& dy,
                      const qp::QuantizerGradients& out) const override {
    InputGradient(call, dy, out);
  }

 private:
  float HighestLevel() const { return static_cast<float>((1 << (bits_ - 1)) - 1); }

  int64_t bits_ = 8;
};

constexpr int64_t kBatchSize = 32;
constexpr int64_t kFeatures = 4;

qp::Model LinearRegression(const qp::QuantizerPtr& quantizer) {
  return {
      .inputs = {{"input", {qp::kBatch, kFeatures}}, {"target", {qp::kBatch, 1}}},
      .layers = {{.name = "fc",
                  .op = qp::ops::Linear{.out_features = 1},
                  .inputs = {"input"},
                  .quantizers = {{qp::Role::kInput, quantizer}, {qp::Role::kWeight, quantizer}}},
                 {.name = "loss", .op = qp::ops::MeanSquaredError{}, .inputs = {"fc", "target"}}},
      .output = "fc",
      .loss = "loss"};
}

// The target is the sum of the features.
qp::Step TrainingStep(int64_t number) {
  qp::Tensor input({kBatchSize, kFeatures});
  qp::Tensor target({kBatchSize, 1});
  const qp::RandomStream random(0, "input", number);
  for (int64_t i = 0; i < input.size(); ++i) {
    input[i] = random.Normal(i);
    target[i / kFeatures] += input[i];
  }
  return {{.step = number}, {{"data/input", input}, {"data/target", target}}};
}

struct LossTap final : qp::Tap {
  void Record(absl::string_view key, const qp::View& value) override {
    if (key == "loss/output") loss = value[0];
  }
  float loss = 0;
};

absl::Status Train(const char* name, qp::Engine& engine) {
  LossTap tap;
  for (int64_t step = 0; step <= 40; ++step) {
    QP_RETURN_IF_ERROR(engine.RunStep(TrainingStep(step), &tap));
    if (step % 20 != 0) continue;
    std::printf("%-6s  step %2d  loss %.6f  weight scale %g\n", name, static_cast<int>(step),
                tap.loss, engine.ExportState().at("fc.weight_quant/scale")[0]);
  }
  return tap.loss < 0.1F ? absl::OkStatus()
                         : absl::InternalError("the model did not learn the sum");
}

absl::Status Run() {
  QP_RETURN_IF_ERROR(qp::RegisterQuantizer(PowerOfTwo::kKind, PowerOfTwo::Make));
  QP_ASSIGN_OR_RETURN(const qp::QuantizerPtr quantizer,
                      qp::MakeQuantizer({PowerOfTwo::kKind, {{"bits", int64_t{6}}}}));
  QP_ASSIGN_OR_RETURN(const qp::Graph graph,
                      qp::BuildGraph(LinearRegression(quantizer), qp::Sgd{.learning_rate = 0.05}));
  QP_ASSIGN_OR_RETURN(const auto eager,
                      qp::eager::MakeEngine(graph, /*seed=*/0, /*kernels=*/nullptr));
  QP_ASSIGN_OR_RETURN(const auto compiled, qp::compiled::MakeEngine(graph, /*seed=*/0));
  QP_RETURN_IF_ERROR(Train("eager", *eager));
  return Train("static", *compiled);
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
