// Trains a small quantized net with the eager library to tell whether a point lies in a disc.
// Its depth changes from step to step, and training stops when the loss says so.

#include <qparity/qparity.h>

#include <iostream>

namespace {

namespace eager = qparity::eager;
namespace nn = eager::nn;
using eager::Variable;
using qparity::Tensor;

class Net : public nn::Module {
 public:
  Net(eager::Runtime& runtime, const nn::Quantizers& quantizers)
      : Module(runtime),
        stem_(*this, "stem", {.out_features = 32}),
        block_(*this, "block", {.out_features = 32}, quantizers),
        head_(*this, "head", {.out_features = 2}, quantizers) {}

  Variable operator()(const Variable& points, int depth) {
    Variable x = Relu(stem_(points));
    for (int i = 0; i < depth; ++i) x = x + 0.5 * Relu(block_(x));
    return head_(x);
  }

 private:
  nn::Linear stem_;
  nn::QuantizedLinear block_;
  nn::QuantizedLinear head_;
};

// The loss on `count` new points.
Variable Loss(Net& net, int64_t count, int depth) {
  eager::Runtime& runtime = net.runtime();
  const qparity::RandomStream random(runtime.seed(), "points", runtime.step());
  Tensor points({count, 2});
  Tensor labels({count});
  for (int64_t i = 0; i < count; ++i) {
    const float x = points[2 * i] = random.Normal(2 * i);
    const float y = points[2 * i + 1] = random.Normal(2 * i + 1);
    labels[i] = x * x + y * y < 1.4F ? 1 : 0;
  }
  return CrossEntropy(net(Variable::Constant(runtime, points), depth),
                      Variable::Constant(runtime, labels));
}

absl::Status Train() {
  nn::Quantizers quantizers;
  QP_ASSIGN_OR_RETURN(quantizers.input, qparity::MakeQuantizer({"paddle.moving_average_abs_max"}));
  QP_ASSIGN_OR_RETURN(quantizers.weight, qparity::MakeQuantizer({"paddle.abs_max"}));
  eager::Runtime runtime(/*seed=*/1);
  Net net(runtime, quantizers);
  eager::Optimizer optimizer(qparity::Adam{.learning_rate = 0.01});

  for (int step = 0; step < 2000; ++step) {
    runtime.BeginStep(step);
    if (step % 50 != 49) {
      net.Train();
      QP_RETURN_IF_ERROR(Loss(net, 64, /*depth=*/step % 3).Backward());
      QP_RETURN_IF_ERROR(optimizer.Step(net.Parameters()));
      continue;
    }
    net.Eval();
    const eager::NoGradients no_gradients(runtime);
    QP_ASSIGN_OR_RETURN(const float loss, Loss(net, 1000, /*depth=*/2).ReadScalar());
    std::cout << "step " << step << ": test loss " << loss << "\n";
    if (loss < 0.08F) return absl::OkStatus();
  }
  return absl::InternalError("the net did not learn");
}

}  // namespace

int main() {
  const absl::Status status = Train();
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
