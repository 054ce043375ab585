#include <gmock/gmock.h>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "qparity/core.h"
#include "qparity/scenario.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status.h"

namespace qparity {
namespace {

using ::testing::AllOf;
using testing::ErrorOf;
using ::testing::HasSubstr;
using testing::Must;
using ::testing::StartsWith;
using Floats = std::vector<float>;
using Names = std::vector<std::string>;

constexpr char kPlain[] = R"([model]
layers = [
  { name = "fc1", op = "linear", out_features = 4 },
  { op = "relu" },
  { name = "fc2", op = "linear", out_features = 2 },
]
[[quantize]]
weight = { kind = "paddle.abs_max", bits = 8 }
[data]
input = [[1, 2], [3, 4], [5, 6]]
target = [0, 1, 1]
[optimizer]
kind = "adam"
learning_rate = 1.0
[schedule]
batch_size = 2
)";

constexpr char kBlocks[] = R"([model]
layers = [
  { name = "a", block = "residual", trainable = false },
  { name = "b", shares = "a" },
  { name = "c", block = "dense", size = 3, inputs = ["b", "a.inner"], mode = "eval" },
]
[blocks.dense]
arguments = { size = 7 }
layers = [{ name = "fc", op = "linear", out_features = "$size", inputs = "input2" }]
[blocks.residual]
arguments = { width = 2 }
layers = [
  { name = "inner", block = "dense", size = "$width", inputs = ["target", "input"] },
  { op = "add", inputs = ["inner", "input"] },
]
[data]
kind = "generated"
shape = [2]
classes = 3
)";

std::string Edited(const char* text, const std::string& from, const std::string& to) {
  return from.empty() ? text + to : absl::StrReplaceAll(text, {{from, to}});
}

Scenario Parse(const std::string& text, const ScenarioOverrides& overrides = {}) {
  return Must(ParseScenario(text, "s.toml", overrides));
}

Floats FloatsOf(const Tensor& tensor) { return {tensor.begin(), tensor.end()}; }

Names Wiring(const Model& model) {
  Names wiring;
  for (const Layer& layer : model.layers) {
    wiring.push_back(absl::StrCat(layer.name, "(", absl::StrJoin(layer.inputs, ","), ")",
                                  layer.shares.empty() ? "" : "=", layer.shares));
  }
  return wiring;
}

// All that a run depends on, as text.
std::string Summary(const Scenario& scenario) {
  std::string summary = SettingsText(OptimizerSettings(scenario.optimizer));
  const Graph graph = Must(BuildGraph(scenario.model));
  for (const Node& node : graph.nodes) {
    absl::StrAppend(&summary, node.name, absl::StrJoin(node.inputs, ","),
                    SettingsText(OpSettings(node.op)));
  }
  for (const auto& entry : scenario.schedule->At(0).batch) {
    summary += absl::StrJoin(entry.second, ",");
  }
  return summary;
}

TEST(Scenario, ChainsLayersAndAddsTheLoss) {
  const Scenario scenario = Parse(kPlain);
  EXPECT_EQ(Wiring(scenario.model),
            (Names{"fc1(input)", "fc1_relu(fc1)", "fc2(fc1_relu)", "loss(fc2,target)"}));
  EXPECT_EQ(scenario.model.output, "fc2");
  EXPECT_EQ(scenario.model.inputs[0].shape, (Shape{kBatch, 2}));
  EXPECT_EQ(std::get<Adam>(scenario.optimizer).learning_rate, 1);
  EXPECT_EQ(scenario.text, kPlain);
}

TEST(Scenario, SpellsOutBlocks) {
  const Model model = Parse(kBlocks).model;
  EXPECT_EQ(Wiring(model), (Names{"a.inner.fc(input)", "a.inner_add(a.inner.fc,input)",
                                  "b.inner.fc(a.inner_add)=a.inner.fc",
                                  "b.inner_add(b.inner.fc,a.inner_add)=a.inner_add",
                                  "c.fc(a.inner.fc)", "loss(c.fc,target)"}));
  EXPECT_EQ(std::get<ops::Linear>(model.layers[2].op).out_features, 2);
  EXPECT_FALSE(model.layers[0].trainable);
  EXPECT_TRUE(model.layers[4].trainable);
  EXPECT_EQ(model.layers[4].mode, Mode::kEval);
}

TEST(Scenario, TakesALossOfItsOwn) {
  const Model model = Parse(Edited(kPlain, "2 },\n", R"(2 },
      { name = "loss", op = "mean_squared_error", inputs = ["fc2", "input"] },)"))
                          .model;
  EXPECT_EQ(Wiring(model).back(), "loss(fc2,input)");
  EXPECT_EQ(model.output, "fc2");
}

TEST(Scenario, ReadsStartWeights) {
  const TensorMap weights = Parse(Edited(kPlain, "", R"([weights]
      "fc1/weight" = [[1, 2], [3, 4], [5, 6], [7, 8.5]]
      "fc2/weight" = [1, 2, 3, 4, 5, 6, 7, -inf]
      "fc2/bias" = 0.5)"))
                                .model.weights;
  EXPECT_EQ(FloatsOf(weights.at("fc1/weight")), (Floats{1, 2, 3, 4, 5, 6, 7, 8.5}));
  EXPECT_EQ(weights.at("fc2/weight").shape(), (Shape{2, 4}));
  EXPECT_EQ(FloatsOf(weights.at("fc2/bias")), (Floats{0.5, 0.5}));
}

TEST(Scenario, AppliesOverrides) {
  const Scenario scenario = Parse(kPlain, {.steps = 7, .seed = 5, .bits = 4});
  EXPECT_EQ(scenario.schedule->steps(), 7);
  EXPECT_EQ(scenario.schedule->At(0).context.seed, 5U);
  const QuantizerSpec spec = scenario.model.layers[2].quantizers.at(Role::kWeight)->spec();
  EXPECT_EQ(spec.settings.at("bits"), Setting(int64_t{4}));
  EXPECT_EQ(scenario.decisions[2].quantizers.at(Role::kWeight), spec);
  EXPECT_THAT(ErrorOf(ParseScenario(kPlain, "s.toml", {.bits = 99})), HasSubstr("--bits 99"));
  EXPECT_THAT(ErrorOf(ParseScenario(kBlocks, "s.toml", {.bits = 4})), HasSubstr("no quantizer"));
}

TEST(Scenario, ReadsFilesAsPeopleSaveThem) {
  const std::string clean = Summary(Parse(kPlain));
  for (const std::string& text :
       {std::string("\xEF\xBB\xBF") + kPlain, Edited(kPlain, "\n", "\r\n"),
        Edited(kPlain, "adam", "Adam"), Edited(kPlain, "relu", "ReLU"), Edited(kPlain, "1.0", "1"),
        Edited(kPlain, "= 2", "= 2.0"), Edited(kPlain, "[[quantize]]", "[quantize]"),
        Edited(kPlain, "[0, 1, 1]", "[[0], [1], [1]]"), std::string("format = 1\n") + kPlain}) {
    EXPECT_EQ(Summary(Parse(text)), clean) << text;
  }
}

TEST(Scenario, ExtendsAnotherFileAndStillStandsAlone) {
  const testing::ScratchFolder folder;
  folder.Write("bäse \"1\"/labels", std::string("\0\0\x08\x01\0\0\0\x03\0\x01\x01", 11));
  const auto base = folder.Write("bäse \"1\"/base.toml", Edited(kPlain, "[0, 1, 1]", "'labels'"));
  const auto path = folder.Write("child.toml", "extends = 'bäse \"1\"/base.toml'\n[optimizer]\n");
  const Scenario child = Must(LoadScenario(path));
  EXPECT_EQ(Summary(child),
            Summary(Parse(Edited(kPlain, "kind = \"adam\"\nlearning_rate = 1.0", ""))));

  folder.Write("bäse \"1\"/base.toml", Edited(kPlain, "relu", "rellu"));
  EXPECT_THAT(ErrorOf(LoadScenario(path)), StartsWith(base.string() + ":4: "));
  EXPECT_EQ(Summary(Must(ParseScenario(child.text, path))), Summary(child));
  EXPECT_THAT(ErrorOf(LoadScenario(folder.Write("loop.toml", "extends = 'loop.toml'"))),
              HasSubstr("in a circle"));
}

struct Mistake {
  // An empty `from` appends.
  std::string from;
  std::string to;
  int line;
  std::string message;
};

void ExpectRefused(const char* text, const std::vector<Mistake>& mistakes) {
  for (const Mistake& mistake : mistakes) {
    EXPECT_THAT(
        ErrorOf(ParseScenario(Edited(text, mistake.from, mistake.to), "s.toml")),
        AllOf(StartsWith(absl::StrCat("s.toml:", mistake.line, ": ")), HasSubstr(mistake.message)));
  }
}

TEST(Scenario, PointsAtMistakesInTheText) {
  ExpectRefused(kPlain,
                {{"[model]", "format = 2\nnew = 1\n[model]", 1, "scenario format 2"},
                 {"[optimizer]", "[optimiser]", 12, "did you mean \"optimizer\"?"},
                 {"learning_rate", "learning_rte", 14, "did you mean \"learning_rate\"?"},
                 {"1.0", "\"fast\"", 14, "must be a number"},
                 {"1.0", "-1", 14, "0 or more"},
                 {"1.0", "2020-01-01", 14, "date"},
                 {"\"adam\"", "adam", 13, "straight quotes"},
                 {"\"adam\"", "\"\xff\"", 13, "UTF-8"},
                 {"\"adam\"", "été", 13, "straight quotes"},
                 {"\"relu\" }", "\"relu\",\n}", 4, "on one line"},
                 {"", "batch_size = 3", 17, "once"},
                 {"", "# a\rb", 17, "line endings"},
                 {"", "steps\u00A0= 3", 17, "a plain space"},
                 {"", "```", 17, "remove the ```"},
                 {"", "epochs = 1\nsteps = 2", 17, "keep one"},
                 {"", "steps = 0", 17, "1 or more"},
                 {"", "test = true", 17, "needs test data"},
                 {"", "[eager]\nkernels = 'unfld'", 18, "did you mean \"unfold\"?"},
                 {"", "[static]\ndisabled_passes = ['al']", 18, "did you mean \"all\"?"},
                 {"", "a" + absl::StrJoin(Names(50'000, ".a"), "") + " = 1", 17, "parts"},
                 {"", "a = " + std::string(40, '[') + std::string(40, ']'), 17, "nesting"}});
}

TEST(Scenario, PointsAtMistakesInTheModel) {
  ExpectRefused(
      kPlain,
      {{"\"relu\"", "\"rellu\"", 4, "did you mean \"relu\"?"},
       {"op = \"relu\"", "name = \"x\"", 4, "has no op"},
       {"\"relu\"", "\"relu\", input = \"fc1\"", 4, "did you mean \"inputs\"?"},
       {"\"relu\"", "\"relu\", inputs = \"fc2\"", 4, "no earlier layer"},
       {"\"relu\"", "\"max_pool2d\", kernel = 2", 4, "[batch, channels, height, width]"},
       {"\"relu\"", "\"reshape\", shape = [2, 4]", 4, "with a batch of 1"},
       {"\"relu\"", "\"relu\", shares = \"fc1\"", 4, "remove op"},
       {"\"fc2\"", "\"fc1\"", 5, "is taken"},
       {"= 2 }", "= 2, tied_to = \"fc1\" }", 5, "same sizes"},
       {"= 2 }", "= 1 }", 11, "example 1 has the label 1"},
       {"[model]", "[model]\nloss = 'mean_squared_error'", 2, "needs a target of [2]"},
       {"abs_max", "absmaxx", 8, "did you mean \"paddle.abs_max\"?"},
       {"bits = 8", "bits = 1", 8, "bits"},
       {"[data]", "layers = ['fc3']\n[data]", 9, "no layer matches \"fc3\""},
       {"", "[exclude]\nops = ['conv2d']", 18, "choose from linear, relu"},
       {"", "[weights]\n'fc1/wieght' = 0", 18, "did you mean \"fc1/weight\"?"},
       {"", "[weights]\n'fc1/weight' = [[1, 2, 3, 4], [5, 6, 7, 8]]", 18, "give it as [4, 2]"}});
  ExpectRefused(kBlocks, {{"size = 3", "sise = 3", 5, "did you mean \"size\"?"},
                          {"size = 3", "size = 0", 5, "layer c.fc: set out_features"},
                          {"$size", "$sise", 9, "did you mean \"size\"?"},
                          {"block = \"residual\"", "block = \"residul\"", 3, "\"residual\"?"},
                          {"\"dense\", size = \"$width\"", "\"residual\"", 13, "calls itself"}});
}

TEST(Scenario, PointsAtMistakesInTheData) {
  ExpectRefused(kPlain,
                {{"[0, 1, 1]", "'absent.npy'", 11, "absent.npy: no such file"},
                 {"[0, 1, 1]", "[0, 1]", 11, "one for each example"},
                 {"[0, 1, 1]", "[0, 0.5, 1]", 11, "the label 0.5"},
                 {"target = [0, 1, 1]", "", 9, "add target ="},
                 {"[3, 4]", "\n[3]", 11, "differ in length"},
                 {"[data]", "[data]\nshape = [3]", 10, "does not fit"},
                 {"[data]", "[data]\ndivide = 0", 10, "other than 0"},
                 {"[data]", "[data]\nexamples = 4", 10, "at most 3"},
                 {"[data]", "[data]\nclasses = 2", 10, "kind \"generated\""},
                 {"[[1, 2], [3, 4], [5, 6]]\ntarget = [0, 1, 1]",
                  "[[[1, 2], [3, 4], [5, 6]]]\ntarget = [0]\nshape = [2, 3]", 12, "scramble"}});
}

TEST(Scenario, ADamagedFileLoadsOrGetsAPlace) {
  const RandomStream random(1, "damage");
  const Names scraps = {"", "0", "-", "[", "]", "\"", "\n", "$", "{}", "[]", ",", "9999", "#"};
  for (int trial = 0; trial < 3000; ++trial) {
    std::string text = trial % 2 == 0 ? kPlain : kBlocks;
    text.replace(random.Below(3 * trial, std::ssize(text)), random.Below(3 * trial + 1, 6),
                 scraps[random.Below(3 * trial + 2, std::ssize(scraps))]);
    const absl::StatusOr<Scenario> scenario = ParseScenario(text, "s.toml");
    if (scenario.ok()) {
      EXPECT_EQ(scenario->schedule->At(0).batch.size(), 2U);
    } else {
      EXPECT_THAT(ErrorOf(scenario), ::testing::ContainsRegex("^s.toml:[1-9][0-9]*: ")) << text;
    }
  }
}

}  // namespace
}  // namespace qparity
