#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <limits>

// As ONNX builds its library by default.
#define ONNX_ML 1
#define ONNX_NAMESPACE onnx
#include <google/protobuf/unknown_field_set.h>
#include <onnx/onnx_pb.h>

#include "absl/strings/numbers.h"
#include "engine/core/overloaded.h"
#include "engine/core/text.h"
#include "engine/core/write_files.h"
#include "qparity/core.h"
#include "qparity/onnx.h"

namespace qparity::onnx {
namespace {

namespace fs = std::filesystem;
namespace proto = ::onnx;

static_assert(std::endian::native == std::endian::little, "raw data is copied as it is");

constexpr int64_t kLargestMessage = std::numeric_limits<int32_t>::max();
constexpr int kMostNodes = 100000;

// Calls body(T{}) with the C++ type of the elements, and says whether there is one.
template <typename Body>
bool WithElement(Type type, const Body& body) {
  const auto is = [&](Type each, auto element) {
    if (type == each) body(element);
    return type == each;
  };
  return is(Type::kFloat, float{}) || is(Type::kDouble, double{}) || is(Type::kUint8, uint8_t{}) ||
         is(Type::kInt8, int8_t{}) || is(Type::kUint16, uint16_t{}) ||
         is(Type::kInt16, int16_t{}) || is(Type::kInt32, int32_t{}) ||
         is(Type::kInt64, int64_t{}) || is(Type::kBool, uint8_t{});
}

// The bits of an element that shares its byte with others, or 0.
int PackedBits(Type type) {
  if (type == Type::kUint4 || type == Type::kInt4) return 4;
  return type == Type::kUint2 || type == Type::kInt2 ? 2 : 0;
}

// `field` is the number of `metadata_props`, which older ONNX libraries hold as an unknown field.
template <typename Message>
void ReadMetadata(const Message& message, int field, Metadata& into) {
  if constexpr (requires { message.metadata_props(); }) {
    for (const auto& entry : message.metadata_props()) into[entry.key()] = entry.value();
  } else {
    const auto& unknown = Message::GetReflection()->GetUnknownFields(message);
    for (int i = 0; i < unknown.field_count(); ++i) {
      const google::protobuf::UnknownField& each = unknown.field(i);
      proto::StringStringEntryProto entry;
      if (each.number() == field &&
          each.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED &&
          entry.ParseFromString(each.length_delimited())) {
        into[entry.key()] = entry.value();
      }
    }
  }
}

// Adds the tensor's elements to `total`.
absl::Status CountElements(const proto::TensorProto& tensor, double& total) {
  const Shape shape(tensor.dims().begin(), tensor.dims().end());
  double reach = 1;
  for (const int64_t size : shape) {
    reach *= size < 0 ? INFINITY : std::max(static_cast<double>(size), 1.0);
  }
  total += reach;
  if (shape.size() <= kMaxRank && total <= kMaxElements) return absl::OkStatus();
  return BadInput("its shape ", ShapeText(shape), " is not within the limits of ", kMaxRank,
                  " axes, and of ", kMaxElements, " elements in a file");
}

absl::Status CheckElements(const proto::GraphProto& graph) {
  double total = 0;
  for (const auto& tensor : graph.initializer()) {
    QP_RETURN_IF_ERROR(At("tensor " + Printable(tensor.name()), CountElements(tensor, total)));
  }
  for (const auto& node : graph.node()) {
    for (const auto& attribute : node.attribute()) {
      if (attribute.type() != proto::AttributeProto::TENSOR) continue;
      QP_RETURN_IF_ERROR(At("node " + Printable(node.name()), CountElements(attribute.t(), total)));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> SizeOfFile(const fs::path& path) {
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  if (error) return BadInput("cannot read it (", error.message(), "); check the path");
  return static_cast<int64_t>(size);
}

absl::StatusOr<std::string> ReadBytes(const fs::path& path, int64_t offset, int64_t count) {
  QP_ASSIGN_OR_RETURN(const int64_t size, SizeOfFile(path));
  if (offset > size || count > size - offset) {
    return BadInput("it has ", size, " bytes, where ", count, " are needed from byte ", offset,
                    " on; copy or export it again");
  }
  std::string bytes(count, '\0');
  std::ifstream stream(path, std::ios::binary);
  if (stream.seekg(offset).read(bytes.data(), count)) return bytes;
  return BadInput("cannot read it (", std::strerror(errno), ")");
}

absl::Status Parse(const fs::path& path, google::protobuf::MessageLite& into) {
  QP_ASSIGN_OR_RETURN(const int64_t size, SizeOfFile(path));
  if (size > kLargestMessage) return BadInput("it is over 2 GiB; save it with external data");
  QP_ASSIGN_OR_RETURN(const std::string bytes, ReadBytes(path, 0, size));
  if (size > 0 && into.ParseFromString(bytes)) return absl::OkStatus();
  return BadInput("it is not an ONNX file, or it is cut off; export it again");
}

class Reader {
 public:
  explicit Reader(const fs::path& path) {
    std::error_code ignored;
    folder_ = fs::canonical(fs::absolute(path, ignored).parent_path(), ignored);
  }

  absl::StatusOr<File> ReadModel(const proto::ModelProto& model) {
    File file = {.producer = model.producer_name()};
    for (const auto& set : model.opset_import()) {
      if (IsStandard(set.domain())) file.opset = set.version();
    }
    const proto::GraphProto& graph = model.graph();
    if (graph.output().empty()) return BadInput("it has no graph with an output; export it again");
    if (graph.node_size() > kMostNodes) {
      return BadInput("it is over the limit of ", kMostNodes, " nodes; export a part of the model");
    }
    if (!graph.sparse_initializer().empty()) {
      return BadInput("it stores sparse tensors; export it with dense ones");
    }
    QP_RETURN_IF_ERROR(CheckElements(graph));
    ReadMetadata(model, 14, file.metadata);
    ReadMetadata(graph, 16, file.metadata);
    for (const auto& info : graph.value_info()) {
      ReadMetadata(info, 4, file.tensor_metadata[info.name()]);
    }
    for (const auto& tensor : graph.initializer()) {
      ReadMetadata(tensor, 16, file.tensor_metadata[tensor.name()]);
      if (file.initializers.contains(tensor.name())) return Twice("tensor", tensor.name());
      QP_ASSIGN_OR_RETURN(file.initializers[tensor.name()],
                          At("tensor " + Printable(tensor.name()), ReadConstant(tensor)));
    }
    for (const auto& input : graph.input()) {
      if (!file.initializers.contains(input.name())) file.inputs.push_back(ReadPort(input));
    }
    for (const auto& output : graph.output()) file.outputs.push_back(ReadPort(output));
    for (const auto& from : graph.node()) {
      Node node = {(IsStandard(from.domain()) ? "" : from.domain() + ".") + from.op_type(),
                   from.name(),
                   {from.input().begin(), from.input().end()},
                   {from.output().begin(), from.output().end()}};
      for (const auto& attribute : from.attribute()) {
        if (node.attributes.contains(attribute.name())) {
          return At("node " + Printable(node.name), Twice("attribute", attribute.name()));
        }
        QP_ASSIGN_OR_RETURN(node.attributes[attribute.name()],
                            At("node " + Printable(node.name), ReadAttribute(attribute)));
      }
      ReadMetadata(from, 9, node.metadata);
      file.nodes.push_back(std::move(node));
    }
    file.external_files = std::move(external_files_);
    return file;
  }

  // CountElements must have passed the tensor.
  absl::StatusOr<Constant> ReadConstant(const proto::TensorProto& tensor) {
    Constant constant = {static_cast<Type>(tensor.data_type()),
                         Shape(tensor.dims().begin(), tensor.dims().end())};
    absl::Status status;
    if (PackedBits(constant.type) > 0) status = Unpack(tensor, constant);
    WithElement(constant.type, [&](auto element) {
      status = Fill<decltype(element)>(tensor, ElementCount(constant.shape), constant);
    });
    QP_RETURN_IF_ERROR(status);
    return constant;
  }

 private:
  static bool IsStandard(const std::string& domain) {
    return domain.empty() || domain == "ai.onnx";
  }

  static absl::Status Twice(const char* kind, const std::string& name) {
    return BadInput("it has the ", kind, " \"", Printable(name),
                    "\" twice; export the model again");
  }

  static Port ReadPort(const proto::ValueInfoProto& info) {
    const auto& tensor = info.type().tensor_type();
    Port port = {info.name(), static_cast<Type>(tensor.elem_type())};
    if (!tensor.has_shape()) return port;
    Shape& shape = port.shape.emplace();
    for (const auto& size : tensor.shape().dim()) {
      shape.push_back(size.has_dim_value() && size.dim_value() >= 0 ? size.dim_value() : kFree);
    }
    return port;
  }

  absl::StatusOr<Attribute> ReadAttribute(const proto::AttributeProto& from) {
    switch (from.type()) {
      case proto::AttributeProto::INT:
        return Attribute(from.i());
      case proto::AttributeProto::FLOAT:
        return Attribute(double{from.f()});
      case proto::AttributeProto::STRING:
        return Attribute(from.s());
      case proto::AttributeProto::INTS:
        return Attribute(std::vector<int64_t>(from.ints().begin(), from.ints().end()));
      case proto::AttributeProto::FLOATS:
        return Attribute(std::vector<double>(from.floats().begin(), from.floats().end()));
      case proto::AttributeProto::TENSOR: {
        QP_ASSIGN_OR_RETURN(Constant constant, ReadConstant(from.t()));
        return Attribute(std::move(constant));
      }
      default:
        return Attribute();
    }
  }

  // A byte's first element is in its low bits.
  absl::Status Unpack(const proto::TensorProto& tensor, Constant& into) {
    const int bits = PackedBits(into.type);
    const int64_t per_byte = 8 / bits;
    const int64_t count = ElementCount(into.shape);
    Constant bytes = {Type::kUint8, into.shape};
    QP_RETURN_IF_ERROR(Fill<uint8_t>(tensor, (count + per_byte - 1) / per_byte, bytes));
    const int span = 1 << bits;
    const bool is_signed = into.type == Type::kInt4 || into.type == Type::kInt2;
    into.values.resize(count);
    for (int64_t i = 0; i < count; ++i) {
      const auto byte = static_cast<int>(bytes.values[i / per_byte]);
      const int level = (byte >> (i % per_byte * bits)) % span;
      into.values[i] = is_signed && level >= span / 2 ? level - span : level;
    }
    return absl::OkStatus();
  }

  template <typename Element>
  absl::Status Fill(const proto::TensorProto& tensor, int64_t count, Constant& into) {
    const int64_t bytes = count * int64_t{sizeof(Element)};
    const bool external = tensor.data_location() == proto::TensorProto::EXTERNAL;
    if (!external && !tensor.has_raw_data()) {
      const auto take = [&](const auto& field) { into.values.assign(field.begin(), field.end()); };
      if (into.type == Type::kFloat) take(tensor.float_data());
      if (into.type == Type::kDouble) take(tensor.double_data());
      if (into.type == Type::kInt64) take(tensor.int64_data());
      if (std::is_integral_v<Element> && into.type != Type::kInt64) take(tensor.int32_data());
      // Narrower integers are stored as int32.
      for (const double value : into.values) {
        if (sizeof(Element) >= 4 ||
            (value >= static_cast<double>(std::numeric_limits<Element>::lowest()) &&
             value <= static_cast<double>(std::numeric_limits<Element>::max()))) {
          continue;
        }
        return BadInput(TypeName(into.type), " cannot hold its value ", value,
                        "; export the model again");
      }
      if (std::ssize(into.values) == count) return absl::OkStatus();
      return Misfit(into.shape, Counted(std::ssize(into.values), "value"));
    }
    std::string outside;
    if (external) {
      QP_ASSIGN_OR_RETURN(outside, ReadExternal(tensor, into.shape, bytes));
    }
    const std::string& raw = external ? outside : tensor.raw_data();
    if (std::ssize(raw) != bytes) return Misfit(into.shape, Counted(std::ssize(raw), "byte"));
    into.values.resize(count);
    for (int64_t i = 0; i < count; ++i) {
      Element element;
      std::memcpy(&element, raw.data() + i * sizeof(Element), sizeof(Element));
      into.values[i] = static_cast<double>(element);
    }
    return absl::OkStatus();
  }

  static absl::Status Misfit(const Shape& shape, const std::string& held) {
    return BadInput("it has ", held, ", which do not fill its shape ", ShapeText(shape),
                    "; export the model again");
  }

  absl::StatusOr<std::string> ReadExternal(const proto::TensorProto& tensor, const Shape& shape,
                                           int64_t bytes) {
    std::map<std::string, std::string> fields = {{"offset", "0"}, {"length", absl::StrCat(bytes)}};
    for (const auto& entry : tensor.external_data()) fields[entry.key()] = entry.value();
    const std::string place = absl::StrCat("external data \"", Printable(fields["location"]), "\"");
    int64_t offset = 0;
    int64_t length = 0;
    if (!absl::SimpleAtoi(fields["offset"], &offset) || offset < 0 ||
        !absl::SimpleAtoi(fields["length"], &length)) {
      return BadInput(place, " has an offset or length that is no count; export the model again");
    }
    if (length != bytes) return Misfit(shape, Counted(length, "byte"));
    QP_ASSIGN_OR_RETURN(const fs::path path, At(place, Beside(fields["location"])));
    external_files_.insert(path);
    return At(place, ReadBytes(path, offset, length));
  }

  // The file in the model's folder or below it, with every link on the way followed.
  absl::StatusOr<fs::path> Beside(const fs::path& location) const {
    const auto leads_out = [](const fs::path& relative) {
      return relative.empty() || relative.is_absolute() || *relative.begin() == "..";
    };
    if (!leads_out(location.lexically_normal())) {
      std::error_code error;
      fs::path path = fs::canonical(folder_ / location, error);
      if (error)
        return BadInput("cannot read it (", error.message(), "); keep it beside the model");
      if (!leads_out(path.lexically_relative(folder_))) return path;
    }
    return BadInput("it lies outside the model's folder; keep a copy beside the model");
  }

  fs::path folder_;
  std::set<fs::path> external_files_;
};

absl::Status CheckHeld(const Constant& constant) {
  if (!WithElement(constant.type, [](auto /*element*/) {})) {
    return BadInput("qparity does not write ", TypeName(constant.type), "; use a wider type");
  }
  const auto range = RangeOf(constant.type);
  if (!range) return absl::OkStatus();
  const auto [lowest, highest] = *range;
  for (const double value : constant.values) {
    if (value >= static_cast<double>(lowest) && value <= static_cast<double>(highest)) continue;
    return BadInput(TypeName(constant.type), " cannot hold its value ", value,
                    "; use a wider type");
  }
  return absl::OkStatus();
}

void WriteConstant(const Constant& constant, proto::TensorProto& into) {
  into.set_data_type(static_cast<int32_t>(constant.type));
  for (const int64_t size : constant.shape) into.add_dims(size);
  WithElement(constant.type, [&](auto element) {
    std::string& raw = *into.mutable_raw_data();
    raw.resize(constant.values.size() * sizeof(element));
    for (size_t i = 0; i < constant.values.size(); ++i) {
      element = static_cast<decltype(element)>(constant.values[i]);
      std::memcpy(&raw[i * sizeof(element)], &element, sizeof(element));
    }
  });
}

void WritePort(const Port& port, proto::ValueInfoProto& into) {
  into.set_name(port.name);
  auto& tensor = *into.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(static_cast<int32_t>(port.type));
  if (!port.shape) return;
  auto& shape = *tensor.mutable_shape();
  for (const int64_t size : *port.shape) {
    if (size == kFree) {
      shape.add_dim()->set_dim_param("N");
    } else if (size < 0) {
      shape.add_dim();
    } else {
      shape.add_dim()->set_dim_value(size);
    }
  }
}

void WriteAttribute(const Attribute& attribute, proto::AttributeProto& into) {
  using Kind = proto::AttributeProto;
  std::visit(Overloaded{[](std::monostate /*none*/) {},
                        [&](int64_t value) {
                          into.set_type(Kind::INT);
                          into.set_i(value);
                        },
                        [&](double value) {
                          into.set_type(Kind::FLOAT);
                          into.set_f(static_cast<float>(value));
                        },
                        [&](const std::string& value) {
                          into.set_type(Kind::STRING);
                          into.set_s(value);
                        },
                        [&](const std::vector<int64_t>& values) {
                          into.set_type(Kind::INTS);
                          for (const int64_t value : values) into.add_ints(value);
                        },
                        [&](const std::vector<double>& values) {
                          into.set_type(Kind::FLOATS);
                          for (const double value : values)
                            into.add_floats(static_cast<float>(value));
                        },
                        [&](const Constant& value) {
                          into.set_type(Kind::TENSOR);
                          WriteConstant(value, *into.mutable_t());
                        }},
             attribute);
}

// The oldest that has the opset, so that old runtimes read the file.
int64_t FormatVersion(int64_t opset) {
  if (opset >= 21) return 10;
  if (opset >= 19) return 9;
  return opset >= 15 ? 8 : 7;
}

}  // namespace

std::string TypeName(Type type) {
  constexpr std::array kNames = {
      "not a tensor",   "float32",    "uint8",          "int8",       "uint16",    "int16",
      "int32",          "int64",      "string",         "bool",       "float16",   "float64",
      "uint32",         "uint64",     "complex64",      "complex128", "bfloat16",  "float8e4m3fn",
      "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4",      "int4",      "float4e2m1",
      "float8e8m0",     "uint2",      "int2",           "float6e2m3", "float6e3m2"};
  const auto number = static_cast<size_t>(type);
  return number < kNames.size() ? kNames[number] : absl::StrCat("type ", static_cast<int>(type));
}

std::optional<std::array<int64_t, 2>> RangeOf(Type type) {
  static const std::map<Type, std::array<int64_t, 2>> ranges = {
      {Type::kUint2, {0, 3}},
      {Type::kInt2, {-2, 1}},
      {Type::kUint4, {0, 15}},
      {Type::kInt4, {-8, 7}},
      {Type::kUint8, {0, 255}},
      {Type::kInt8, {-128, 127}},
      {Type::kUint16, {0, 65535}},
      {Type::kInt16, {-32768, 32767}},
      {Type::kInt32, {INT32_MIN, INT32_MAX}}};
  const auto found = ranges.find(type);
  if (found == ranges.end()) return std::nullopt;
  return found->second;
}

absl::StatusOr<File> Read(const fs::path& path) {
  proto::ModelProto model;
  QP_RETURN_IF_ERROR(At(path.string(), Parse(path, model)));
  return At(path.string(), Reader(path).ReadModel(model));
}

absl::StatusOr<Constant> ReadTensor(const fs::path& path) {
  proto::TensorProto tensor;
  QP_RETURN_IF_ERROR(At(path.string(), Parse(path, tensor)));
  double elements = 0;
  QP_RETURN_IF_ERROR(At(path.string(), CountElements(tensor, elements)));
  return At(path.string(), Reader(path).ReadConstant(tensor));
}

absl::Status CheckWritable(const fs::path& path) {
  std::error_code error;
  const fs::path folder = fs::absolute(path, error).parent_path();
  if (access(folder.c_str(), W_OK) != 0) {
    return BadInput(path.string(), ": cannot write to its folder (", std::strerror(errno),
                    "); make the folder, or pick another");
  }
  if (!fs::exists(path, error) || SizeOfFile(path).value_or(-1) == 0) return absl::OkStatus();
  // The format's version and the producer's name are the first two fields.
  if (ReadBytes(path, 4, sizeof(kProducer) - 1).value_or("") == kProducer) return absl::OkStatus();
  return BadInput(path.string(), " exists, and qparity did not export it; move it, or pick ",
                  "another name");
}

absl::Status Write(const File& file, const fs::path& path) {
  QP_RETURN_IF_ERROR(CheckWritable(path));
  proto::ModelProto model;
  model.set_ir_version(FormatVersion(file.opset));
  model.set_producer_name(kProducer);
  model.add_opset_import()->set_version(file.opset);
  for (const auto& [key, value] : file.metadata) {
    proto::StringStringEntryProto& entry = *model.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
  proto::GraphProto& graph = *model.mutable_graph();
  graph.set_name("model");
  for (const Port& port : file.inputs) WritePort(port, *graph.add_input());
  for (const Port& port : file.outputs) WritePort(port, *graph.add_output());
  for (const auto& [name, constant] : file.initializers) {
    QP_RETURN_IF_ERROR(At(absl::StrCat(path.string(), ": tensor ", name), CheckHeld(constant)));
    proto::TensorProto& tensor = *graph.add_initializer();
    tensor.set_name(name);
    WriteConstant(constant, tensor);
  }
  for (const Node& node : file.nodes) {
    proto::NodeProto& into = *graph.add_node();
    into.set_op_type(node.type);
    into.set_name(node.name);
    for (const std::string& name : node.inputs) into.add_input(name);
    for (const std::string& name : node.outputs) into.add_output(name);
    for (const auto& [name, attribute] : node.attributes) {
      proto::AttributeProto& entry = *into.add_attribute();
      entry.set_name(name);
      WriteAttribute(attribute, entry);
    }
  }
  if (model.ByteSizeLong() > kLargestMessage) {
    return BadInput(path.string(), ": the model is over ONNX's limit of 2 GiB for one file");
  }
  return WriteFiles({{path, model.SerializeAsString()}});
}

}  // namespace qparity::onnx
