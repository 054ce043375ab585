#include <algorithm>
#include <cmath>
#include <iostream>
#include <set>

#include "gmock/gmock.h"
#include "qparity/core.h"
#include "qparity/eager.h"
#include "qparity/onnx.h"
#include "tests/support/op_cases.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using Ints = std::vector<int64_t>;

absl::StatusOr<Tensor> Evaluate(const Graph& graph, const TensorMap& batch) {
  struct Output : Tap {
    void Record(absl::string_view key, const View& value) override {
      if (key == wanted) tensor = Tensor(value);
    }
    std::string wanted;
    Tensor tensor;
  } output;
  output.wanted = graph.output;
  QP_ASSIGN_OR_RETURN(const auto engine, eager::MakeEngine(graph, 0, nullptr));
  QP_RETURN_IF_ERROR(engine->RunStep({{.mode = Mode::kEval}, batch}, &output));
  return std::move(output.tensor);
}

// `inputs` are in the order of the file's.
absl::StatusOr<Tensor> ImportAndRun(const onnx::File& file, const std::vector<Tensor>& inputs,
                                    bool free_batch = false) {
  QP_ASSIGN_OR_RETURN(const Model model,
                      onnx::Import(file, {.free_batch = free_batch, .trains = false}));
  TensorMap batch;
  for (size_t i = 0; i < inputs.size(); ++i) batch[InputKey(model.inputs[i].name)] = inputs[i];
  return Evaluate(Must(BuildGraph(model)), batch);
}

Tensor TensorOf(const onnx::Constant& constant) {
  if (std::ssize(constant.values) != ElementCount(constant.shape)) return {};
  return {constant.shape, std::vector<float>(constant.values.begin(), constant.values.end())};
}

void ExpectClose(const Tensor& actual, const Tensor& wanted, double rtol, double atol) {
  ASSERT_EQ(actual.shape(), wanted.shape());
  for (int64_t i = 0; i < actual.size(); ++i) {
    ASSERT_NEAR(actual[i], wanted[i], atol + rtol * std::abs(wanted[i])) << "element " << i;
  }
}

// The tests give weights as inputs, where a model stores them. So each runs with every choice of
// which inputs are stored, and all choices that import must be right. Gives the refusal of the
// first-input-only choice if none imports.
std::string RunNodeTest(const fs::path& folder, onnx::File whole) {
  const auto tensor = [&](const char* kind, size_t index) {
    return Must(
        onnx::ReadTensor(folder / "test_data_set_0" / absl::StrCat(kind, "_", index, ".pb")));
  };
  for (const onnx::Port& port : whole.inputs) {
    if (port.type == onnx::Type::kNotATensor)
      return "data type: it takes a sequence or an optional";
  }
  // The further outputs of a node are by-products, such as a pool's indices.
  whole.outputs.resize(1);
  const size_t count = whole.inputs.size();
  std::string refusal;
  bool passed = false;
  for (size_t live = 0; live < size_t{1} << count; ++live) {
    onnx::File file = whole;
    file.inputs.clear();
    std::vector<Tensor> inputs;
    for (size_t i = 0; i < count; ++i) {
      if ((live >> i & 1) == 0) {
        file.initializers[whole.inputs[i].name] = tensor("input", i);
        continue;
      }
      inputs.push_back(TensorOf(tensor("input", i)));
      file.inputs.push_back({whole.inputs[i].name, whole.inputs[i].type, tensor("input", i).shape});
    }
    const absl::StatusOr<Tensor> output = ImportAndRun(file, inputs);
    if (live <= 1) refusal = ErrorOf(output);
    if (!output.ok()) continue;
    passed = true;
    // The tolerances of ONNX's own runner.
    ExpectClose(*output, TensorOf(tensor("output", 0)), 1e-3, 1e-7);
  }
  return passed ? ""
                : refusal.substr(
                      refusal.find("\n  ") == std::string::npos ? 0 : refusal.find("\n  ") + 3);
}

// The cases that ask for what docs/scenarios.md rules out, by their names, with what the refusal
// says.
constexpr std::pair<const char*, const char*> kRefusals[] = {
    {"(add|sub|mul|div|maxpool_2d)_uint8", "data type: it is uint8"},
    {"cast(like)?_(B?FLOAT16|STRING)_to_.*|cast(like)?_DOUBLE_to_FLOAT16.*", "data type: it is "},
    {"cast(like)?_FLOAT_to_.*", "data type: it casts float32 to "},
    {"identity_(opt|sequence)", "data type: it takes a sequence"},
    {"(averagepool|maxpool|convtranspose)_[13]d.*", "rank: "},
    {"batchnorm_.*_training_mode|training_dropout(_default)?(_mask)?", "training mode: "},
    {"convtranspose_autopad_same", "the engines pad both ends alike"},
    {"maxpool_2d_dilations", "pools do not dilate"},
    {"sce_(.*_)?(weight|ii|none|sum)(_.*)?", "cross-entropy is a plain mean"},
    {"reshape_allowzero_reordered", "is empty"},
    {"slice_start_out_of_bounds", "it must be a constant"}};

// Empty for a case that must pass.
std::string RefusalOf(const std::string& name) {
  for (const auto& [names, words] : kRefusals) {
    if (::testing::Value(name, ::testing::MatchesRegex(absl::StrCat("test_(", names, ")"))))
      return words;
  }
  return "";
}

TEST(OnnxNodeTests, PassOrAreRefusedWithAReason) {
  const std::vector<std::string> types = onnx::ImportedTypes();
  std::set<fs::path> folders;
  for (const auto& entry : fs::directory_iterator("/usr/share/libonnx-testdata/data/node")) {
    folders.insert(entry.path());
  }
  std::set<std::string> passed_types;
  int passed = 0;
  int refused = 0;
  for (const fs::path& folder : folders) {
    SCOPED_TRACE(folder.filename());
    const onnx::File file = Must(onnx::Read(folder / "model.onnx"));
    if (file.nodes.size() != 1 || std::count(types.begin(), types.end(), file.nodes[0].type) == 0)
      continue;
    const std::string refusal = RunNodeTest(folder, file);
    if (refusal.empty()) passed_types.insert(file.nodes[0].type);
    const std::string expected = RefusalOf(folder.filename());
    EXPECT_EQ(refusal.empty(), expected.empty()) << refusal;
    EXPECT_THAT(refusal, HasSubstr(expected));
    ++(refusal.empty() ? passed : refused);
  }
  EXPECT_EQ(passed, 211);
  EXPECT_EQ(refused, 80);
  for (const std::string& type : types) {
    // Gelu is newer than ONNX 1.12's tests.
    EXPECT_TRUE(type == "Gelu" || passed_types.contains(type)) << type;
  }
}

// The source "x" becomes an input, or the import would fold most of a case into a constant.
TEST(OnnxRoundTrip, EveryOpComesBackFromItsFile) {
  const ScratchFolder folder;
  std::set<std::string> covered;
  for (const OpCase& each : OpCases()) {
    SCOPED_TRACE(each.name);
    Graph graph = each.net.Build();
    TensorMap batch = each.net.MakeStep(graph, {}).batch;
    if (graph.nodes[0].name == "x") {
      const Variable& source = *graph.FindVariable("x/weight");
      graph.inputs.push_back({"source", source.shape});
      batch[InputKey("source")] = StartValue(source, 0);
      graph.nodes[0] = {"x", ops::Identity{}, {InputKey("source")}, 1};
    }
    // Observers that move in eval steps must have seen the batch before they are frozen.
    const auto engine = Must(eager::MakeEngine(graph, 0, nullptr));
    Must(engine->RunStep({{.mode = Mode::kEval}, batch}, nullptr));
    Must(onnx::Write(Must(onnx::Export(graph, engine->ExportState(), 1)),
                     folder.path() / "case.onnx"));
    const onnx::File file = Must(onnx::Read(folder.path() / "case.onnx"));
    std::vector<Tensor> inputs;
    for (const onnx::Port& port : file.inputs) inputs.push_back(batch.at(InputKey(port.name)));
    const absl::StatusOr<Tensor> output = ImportAndRun(file, inputs);
    EXPECT_EQ(ErrorOf(output), "");
    if (output.ok()) ExpectClose(*output, Must(Evaluate(graph, batch)), 1e-5, 1e-5);
    for (const Node& node : graph.nodes) covered.insert(OpType(node.op));
  }
  for (const std::string& type : OpTypes()) EXPECT_TRUE(covered.contains(type)) << type;
}

onnx::File OneInput(const Shape& shape, std::vector<onnx::Node> nodes) {
  return {17, {{"x", onnx::Type::kFloat, shape}}, {{nodes.back().outputs[0]}}, std::move(nodes)};
}

TEST(OnnxImport, ListsEveryUnsupportedOpAtOnce) {
  const onnx::File file = OneInput(
      {1, 2, 4, 4},
      {{"MaxPool", "pool", {"x"}, {"a"}, {{"kernel_shape", Ints{2, 2}}, {"dilations", Ints{2, 2}}}},
       {"Resize", "up", {"a"}, {"b"}},
       {"Relu", "act", {"b"}, {"c"}},
       {"Resize", "again", {"c"}, {"d"}},
       {"Einsum", "mix", {"d"}, {"e"}}});
  EXPECT_THAT(ErrorOf(onnx::Import(file)),
              AllOf(HasSubstr("Resize: unsupported op (2 nodes, first \"up\")"),
                    HasSubstr("Einsum: unsupported op"), HasSubstr("MaxPool \"pool\": attribute")));
}

TEST(OnnxImport, RefusesAnAttributeThatItDoesNotKnow) {
  const onnx::File file =
      OneInput({1, 2}, {{"Add", "old", {"x", "x"}, {"y"}, {{"axis", int64_t{0}}}}});
  EXPECT_THAT(ErrorOf(onnx::Import(file)), HasSubstr("nothing like its axis"));
}

TEST(OnnxImport, FreesABatchSizeThatIsWrittenIntoAReshape) {
  onnx::File file = OneInput({1, 2, 3}, {{"Reshape", "flat", {"x", "shape"}, {"y"}}});
  file.initializers["shape"] = {onnx::Type::kInt64, {2}, {1, -1}};
  EXPECT_EQ(Must(ImportAndRun(file, {Tensor({5, 2, 3})}, true)).shape(), (Shape{5, 6}));
}

TEST(OnnxImport, RefusesAWeightOfTheWrongSize) {
  onnx::File file = OneInput({1, 3}, {{"MatMul", "fc", {"x", "w"}, {"y"}}});
  file.initializers["w"] = {onnx::Type::kFloat, {2, 1}, {1, 2}};
  EXPECT_THAT(ErrorOf(onnx::Import(file)),
              HasSubstr("its weight is [1, 2] where [1, 3] is needed"));
}

// A damaged file is imported or refused. Under the sanitizers this also shows that nothing is
// read out of bounds.
TEST(OnnxImport, SurvivesEveryDamagedByte) {
  const QuantizerPtr quantizer = Must(MakeQuantizer({"paddle.abs_max"}));
  const std::map<Role, QuantizerPtr> both = {{Role::kInput, quantizer}, {Role::kWeight, quantizer}};
  const Graph graph = Must(BuildGraph({.inputs = {{"input", {kBatch, 1, 4, 4}}},
                                       .layers = {{"c", ops::Conv2d{2, {2, 2}}, {"input"}, both},
                                                  {"p", ops::MaxPool2d{{2, 2}}, {"c"}},
                                                  {"r", ops::Reshape{{0, 1, -1}}, {"p"}},
                                                  {"f", ops::Linear{2}, {"r"}}},
                                       .output = "f"}));
  const ScratchFolder folder;
  Must(onnx::Write(Must(onnx::Export(graph, InitialState(graph, 0), 0)), folder.path() / "a.onnx"));
  std::ifstream stream(folder.path() / "a.onnx", std::ios::binary);
  const std::string bytes(std::istreambuf_iterator<char>(stream), {});
  int refused = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    for (const int flip : {1, 6, 0x7F}) {
      std::string damaged = bytes;
      damaged[i] = static_cast<char>(damaged[i] ^ flip);
      const absl::StatusOr<onnx::File> file = onnx::Read(folder.Write("b.onnx", damaged));
      // Writing over a file makes some file systems wait for the disk.
      fs::remove(folder.path() / "b.onnx");
      refused += file.ok() && onnx::Import(*file).ok() ? 0 : 1;
    }
  }
  EXPECT_GT(refused, bytes.size());
}

}  // namespace
}  // namespace qparity::testing
