#include "tests/parity/random_net.h"

#include "absl/strings/str_join.h"
#include "qparity/core.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

constexpr int64_t kLargestTensor = 4000;

class Dice {
 public:
  explicit Dice(uint64_t seed) : stream_(seed, "dice") {}

  int64_t Between(int64_t least, int64_t most) {
    return least + stream_.Below(rolls_++, most - least + 1);
  }
  bool OneIn(int64_t count) { return Between(1, count) == 1; }
  Pair Two(int64_t least, int64_t most) { return {Between(least, most), Between(least, most)}; }
  template <typename T>
  T Pick(const std::vector<T>& choices) {
    return choices[Between(0, std::ssize(choices) - 1)];
  }

 private:
  RandomStream stream_;
  int64_t rolls_ = 0;
};

// Half of all layers are of the kinds that the compiler fuses.
Op RandomOp(Dice& dice) {
  if (dice.OneIn(2)) {
    const int64_t groups = dice.Between(1, 2);
    return dice.Pick<Op>({ops::Conv2d{groups * dice.Between(1, 3), dice.Two(1, 3), dice.Two(1, 2),
                                      dice.Two(0, 1), dice.Two(1, 2), groups, dice.OneIn(2)},
                          ops::ConvTranspose2d{groups * dice.Between(1, 2), dice.Two(1, 3),
                                               dice.Two(1, 2), dice.Two(0, 1), dice.Two(0, 1),
                                               dice.Two(1, 2), groups, dice.OneIn(2)},
                          ops::Linear{dice.Between(1, 9), dice.OneIn(2)}, ops::BatchNorm{},
                          ops::Add{}, ops::Relu{}, ops::LeakyRelu{0.1}, ops::Clip{-0.5, 1}});
  }
  return dice.Pick<Op>(
      {ops::MatMul{}, ops::LayerNorm{}, ops::HardSwish{}, ops::Sigmoid{}, ops::Tanh{},
       ops::Gelu{dice.OneIn(2)}, ops::Softmax{dice.Between(-1, 1)}, ops::Dropout{0.25},
       ops::MaxPool2d{dice.Two(1, 3), dice.Two(1, 2), dice.Two(0, 1)},
       ops::AvgPool2d{dice.Two(1, 3), dice.Two(1, 2), dice.Two(0, 1), dice.OneIn(2)},
       ops::GlobalAvgPool{}, ops::Multiply{}, ops::Scale{0.7}, ops::Concat{dice.Between(-1, 1)},
       ops::Identity{}, ops::Flatten{}, ops::Reshape{{0, 1, dice.Between(1, 3), -1}},
       ops::Transpose{{0, 1, 3, 2}}});
}

bool TakesTwo(const Op& op) {
  return std::holds_alternative<ops::Add>(op) || std::holds_alternative<ops::Multiply>(op) ||
         std::holds_alternative<ops::MatMul>(op) || std::holds_alternative<ops::Concat>(op);
}

// Of any registered kind, at 4 bits where the kind has that setting.
QuantizerPtr RandomQuantizer(Dice& dice) {
  const std::string kind = dice.Pick(QuantizerKinds());
  const absl::StatusOr<QuantizerPtr> coarse = MakeQuantizer({kind, {{"bits", int64_t{4}}}});
  return dice.OneIn(2) && coarse.ok() ? *coarse : Must(MakeQuantizer({kind}));
}

Layer RandomLayer(const Model& model, Dice& dice) {
  Layer layer{.op = RandomOp(dice)};
  if (dice.OneIn(8)) {
    layer = dice.Pick(model.layers);
    layer.shares = layer.name;
  } else {
    for (const Role role : {Role::kInput, Role::kWeight, Role::kOutput}) {
      if (dice.OneIn(5)) layer.quantizers[role] = RandomQuantizer(dice);
    }
    if (dice.OneIn(8)) layer.mode = Mode::kEval;
    layer.trainable = !dice.OneIn(8);
  }
  layer.name = absl::StrCat("layer", model.layers.size());
  layer.inputs = {dice.OneIn(6) ? dice.Pick(model.layers).name : model.output};
  if (TakesTwo(layer.op)) layer.inputs.push_back(dice.Pick(model.layers).name);
  return layer;
}

bool Fits(const Net& net) {
  if (!BuildGraph(net.model()).ok()) return false;
  const Layer& last = net.model().layers.back();
  const Shape shape = net.ShapeOf(last.name);
  // The engines refuse to train a batch norm on one value per channel.
  if (std::holds_alternative<ops::BatchNorm>(last.op) && ElementCount(shape) == shape[1])
    return false;
  return ElementCount(shape) <= kLargestTensor;
}

// Draws layers until one fits.
void Grow(Net& net, Dice& dice) {
  for (;;) {
    const Net grown = Net(net).Then(RandomLayer(net.model(), dice));
    if (Fits(grown)) {
      net = grown;
      return;
    }
  }
}

}  // namespace

OpCase RandomCase(const std::vector<uint32_t>& genes) {
  Dice first(genes.empty() ? 0 : genes[0]);
  Net net;
  net.Ids("pixels", {first.Between(1, 3), 2, first.Between(3, 7), first.Between(3, 7)}, 3)
      .Then("stem", ops::Conv2d{.out_channels = 4, .kernel = {2, 2}}, {"pixels"});
  for (const uint32_t gene : genes) {
    Dice dice(gene);
    Grow(net, dice);
  }
  const Sgd momentum{.learning_rate = 1e-3, .momentum = 0.9, .weight_decay = 1e-4};
  return {"random", net, first.Pick<Optimizer>({Sgd{1e-3}, momentum, Adam{}})};
}

std::string Describe(const Graph& graph) {
  std::string text;
  for (const Node& node : graph.nodes) {
    absl::StrAppend(&text, node.name, " = ", OpType(node.op), "(", absl::StrJoin(node.inputs, ", "),
                    ")");
    for (const auto& [name, value] : OpSettings(node.op)) {
      absl::StrAppend(&text, " ", name, "=", SettingText(value));
    }
    text += "\n";
  }
  return text;
}

}  // namespace qparity::testing
