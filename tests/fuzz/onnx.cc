#define ONNX_ML 1
#define ONNX_NAMESPACE onnx
#include <onnx/onnx_pb.h>

#include <cmath>

#include "qparity/core.h"
#include "qparity/eager.h"
#include "qparity/onnx.h"
#include "qparity/scenario.h"
#include "tests/fuzz/target.h"
#include "tests/support/status.h"

namespace qparity::fuzz {
namespace {

namespace proto = ::onnx;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using testing::Must;

// A model that imports must also run, so a tiny one is evaluated.
absl::Status RunOnnx(const std::string& bytes) {
  QP_ASSIGN_OR_RETURN(const onnx::File file, onnx::Read(FileOf(bytes, "input.onnx")));
  absl::StatusOr<Model> model = onnx::Import(file);
  if (!model.ok()) model = onnx::Import(file, {.free_batch = false, .trains = false});
  QP_RETURN_IF_ERROR(model.status());
  const Graph graph = Must(BuildGraph(*model));
  if (!IsTiny(graph, 2)) return absl::OkStatus();
  Step step = {{.mode = Mode::kEval}};
  for (const auto& [key, shape] : InputShapes(graph, 2)) step.batch[key] = Tensor(shape, 1);
  QP_ASSIGN_OR_RETURN(const auto engine, eager::MakeEngine(graph, 0, Must(MakeKernels("plain"))));
  return engine->RunStep(step, nullptr);
}

// One of ONNX's own tests, with its inputs from `first_stored` on as initializers.
std::string NodeTest(const std::filesystem::path& folder, int first_stored) {
  proto::ModelProto model;
  model.ParseFromString(BytesOf(folder / "model.onnx"));
  for (int i = first_stored; i < model.graph().input_size(); ++i) {
    proto::TensorProto& tensor = *model.mutable_graph()->add_initializer();
    if (!tensor.ParseFromString(
            BytesOf(folder / absl::StrCat("test_data_set_0/input_", i, ".pb")))) {
      return "";
    }
    tensor.set_name(model.graph().input(i).name());
  }
  return model.SerializeAsString();
}

Inputs OnnxSeeds() {
  constexpr size_t kLargest = 1500;
  const Graph graph =
      Must(BuildGraph(Must(ParseScenario(TinyScenario(/*deeper=*/true), "tiny.toml")).model));
  const std::filesystem::path path = FileOf("", "export.onnx");
  Must(onnx::Write(Must(onnx::Export(graph, InitialState(graph, 0), 0)), path));
  Inputs seeds = {BytesOf(path)};
  const Inputs types = onnx::ImportedTypes();
  for (const auto& entry :
       std::filesystem::directory_iterator("/usr/share/libonnx-testdata/data/node")) {
    proto::ModelProto model;
    model.ParseFromString(BytesOf(entry.path() / "model.onnx"));
    const auto is_known = [&](const proto::NodeProto& node) {
      return std::count(types.begin(), types.end(), node.op_type()) > 0;
    };
    if (!std::all_of(model.graph().node().begin(), model.graph().node().end(), is_known)) continue;
    for (const int first_stored : {0, 1}) {
      std::string bytes = NodeTest(entry, first_stored);
      if (!bytes.empty() && bytes.size() <= kLargest) seeds.push_back(std::move(bytes));
    }
  }
  return seeds;
}

constexpr std::array<int64_t, 18> kWholes = {
    0, 1,  -1,  2,       -2,        3,         4,         6,         7,
    9, 13, 300, 1 << 24, INT32_MAX, 1LL << 40, 1LL << 62, INT64_MAX, INT64_MIN};
constexpr std::array<float, 8> kReals = {0, 1, -1, 0.5, 1e-40, 3e38, INFINITY, NAN};

// Changes one field that is set, at any depth.
void MutateField(Message& message, std::mt19937& random) {
  const auto& access = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  access.ListFields(message, &fields);
  if (fields.empty()) return;
  const FieldDescriptor* field = Pick(fields, random);
  const bool list = field->is_repeated();
  const int index = list ? static_cast<int>(random() % access.FieldSize(message, field)) : 0;
  const int64_t whole = Pick(kWholes, random);
  if (random() % 12 == 0) {
    list ? access.RemoveLast(&message, field) : access.ClearField(&message, field);
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE) {
    MutateField(list ? *access.MutableRepeatedMessage(&message, field, index)
                     : *access.MutableMessage(&message, field),
                random);
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT64 && list) {
    random() % 6 == 0 ? access.AddInt64(&message, field, whole)
                      : access.SetRepeatedInt64(&message, field, index, whole);
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT64) {
    access.SetInt64(&message, field, whole);
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT32 && !list) {
    access.SetInt32(&message, field, static_cast<int32_t>(random() % 18));
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_FLOAT && !list) {
    access.SetFloat(&message, field, Pick(kReals, random));
  }
}

// Stores a small tensor, and gives its name.
std::string AddConstant(proto::GraphProto& graph, std::mt19937& random) {
  proto::TensorProto& tensor = *graph.add_initializer();
  tensor.set_name(absl::StrCat("c", graph.initializer_size()));
  int64_t count = 1;
  for (auto rank = random() % 3; rank > 0; --rank) {
    tensor.add_dims(static_cast<int64_t>(random() % 4));
    count *= tensor.dims(tensor.dims_size() - 1);
  }
  const bool whole = random() % 2 == 0;
  tensor.set_data_type(whole ? proto::TensorProto::INT64 : proto::TensorProto::FLOAT);
  for (int64_t i = 0; i < count; ++i) {
    whole ? tensor.add_int64_data(Pick(kWholes, random))
          : tensor.add_float_data(Pick(kReals, random));
  }
  return tensor.name();
}

std::string AnyTensor(proto::GraphProto& graph, std::mt19937& random) {
  Inputs names;
  for (const auto& node : graph.node()) {
    names.insert(names.end(), node.input().begin(), node.input().end());
    names.insert(names.end(), node.output().begin(), node.output().end());
  }
  return names.empty() || random() % 2 == 0 ? AddConstant(graph, random) : Pick(names, random);
}

void AppendNode(proto::GraphProto& graph, std::mt19937& random) {
  static const Inputs types = onnx::ImportedTypes();
  proto::NodeProto node;
  node.set_op_type(Pick(types, random));
  node.add_input(graph.output(0).name());
  for (auto more = random() % 3; more > 0; --more) node.add_input(AnyTensor(graph, random));
  if (random() % 3 == 0) node.mutable_input()->SwapElements(0, node.input_size() - 1);
  node.add_output(absl::StrCat("n", graph.node_size()));
  graph.mutable_output(0)->set_name(node.output(0));
  *graph.add_node() = std::move(node);
}

// Most changes of a byte would only break protobuf's framing.
std::string MutateOnnx(const std::string& bytes, std::mt19937& random) {
  proto::ModelProto model;
  if (!model.ParseFromString(bytes) || model.graph().output().empty()) return bytes;
  proto::GraphProto& graph = *model.mutable_graph();
  const auto choice = random() % 8;
  if (choice < 2 || graph.node().empty()) {
    AppendNode(graph, random);
  } else if (choice < 5) {
    MutateField(choice == 2 ? static_cast<Message&>(model) : graph, random);
  } else {
    proto::NodeProto& node = *graph.mutable_node(static_cast<int>(random() % graph.node_size()));
    if (choice == 5 && !node.input().empty()) {
      node.set_input(static_cast<int>(random() % node.input_size()), AnyTensor(graph, random));
    } else {
      MutateField(node, random);
    }
  }
  return model.SerializeAsString();
}

}  // namespace

Target OnnxTarget() { return {RunOnnx, OnnxSeeds, onnx::ImportedTypes(), MutateOnnx}; }

}  // namespace qparity::fuzz
