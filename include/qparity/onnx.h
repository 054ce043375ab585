// Reading, writing, importing and exporting ONNX; see docs/scenarios.md.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "qparity/model.h"

// ---- Files ----

// An ONNX file as plain data. Only file.cc knows protobuf.
namespace qparity::onnx {

// The numbers are ONNX's. A file may hold others.
enum class Type : int32_t {
  kNotATensor = 0,
  kFloat = 1,
  kUint8 = 2,
  kInt8 = 3,
  kUint16 = 4,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kDouble = 11,
  kUint4 = 21,
  kInt4 = 22,
  kUint2 = 25,
  kInt2 = 26,
};

// "float32", "uint8"
std::string TypeName(Type type);

// The lowest and the highest value, for a type of levels: an integer of up to 32 bits.
std::optional<std::array<int64_t, 2>> RangeOf(Type type);

struct Constant {
  Type type = Type::kFloat;
  Shape shape;
  // Left empty for a type that is not named above.
  std::vector<double> values;
};

// std::monostate stands for a kind of attribute that no supported op has.
using Attribute = std::variant<std::monostate, int64_t, double, std::string, std::vector<int64_t>,
                               std::vector<double>, Constant>;
using Attributes = std::map<std::string, Attribute>;

// What an exporter has noted. It does not change what the file computes.
using Metadata = std::map<std::string, std::string>;

struct Node {
  // With the domain in front, unless that is ONNX's own: "com.microsoft.QGemm".
  std::string type;
  std::string name;
  // An empty name is an optional operand that was left out.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  Attributes attributes;
  Metadata metadata;
};

// In the shape of a port: a size that the file leaves open.
inline constexpr int64_t kFree = -1;

// An input or output of the graph.
struct Port {
  std::string name;
  Type type = Type::kFloat;
  std::optional<Shape> shape;
};

inline constexpr char kProducer[] = "qparity";

struct File {
  int64_t opset = 0;
  // Without those that have an initializer.
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Node> nodes;
  std::map<std::string, Constant> initializers;
  // The files that Read took external data from.
  std::set<std::filesystem::path> external_files;
  // The model's and its graph's. Of all metadata, Write keeps only this.
  Metadata metadata;
  // By tensor.
  std::map<std::string, Metadata> tensor_metadata;
  // Write puts kProducer in its place.
  std::string producer;
};

// Every size is checked against the bytes that are there, and external data is read only from the
// file's own folder. Errors name the file.
absl::StatusOr<File> Read(const std::filesystem::path& path);
// A file of one TensorProto, as ONNX's own tests have.
absl::StatusOr<Constant> ReadTensor(const std::filesystem::path& path);

// Fails if Write could not create the file, or would replace one that qparity did not write.
absl::Status CheckWritable(const std::filesystem::path& path);
// The file appears whole or not at all.
absl::Status Write(const File& file, const std::filesystem::path& path);

// ---- Models ----

// Between our models and ONNX's. docs/scenarios.md lists the ops.

// The inference model: the layers that the graph's output needs, in eval mode, with a free batch
// size. `state` is a trained engine's. An activation's scale is frozen as it stands there, and a
// weight gets the levels that an eval step `next_step` would give it. Tensors are named by their
// keys, but for the inputs, which keep their own names, and "output".
absl::StatusOr<File> Export(const Graph& graph, const TensorMap& state, int64_t next_step);

struct ImportOptions {
  // Makes the first axis of each input the batch, even where the file fixes its size.
  bool free_batch = true;
  // Gives the other sizes that the file leaves open in its first input.
  std::optional<Shape> example_shape;
  // Refuses a file that might train unlike the model that it was exported from. Without it, only
  // eval steps are sure to be right.
  bool trains = true;
  // Patterns for the stored tensors that train, where the file does not say, and for those that
  // do not, whatever it says.
  std::vector<std::string> parameters;
  std::vector<std::string> buffers;
};

// A model without a loss, whose output is the file's first. One error lists every op that cannot
// be imported.
absl::StatusOr<Model> Import(File file, const ImportOptions& options = {});

struct ImportedModel {
  Model model;
  // The layer that gives each of the file's outputs.
  std::vector<std::string> outputs;
};
absl::StatusOr<ImportedModel> ImportWithOutputs(File file, const ImportOptions& options = {});

// The op types that Import knows.
std::vector<std::string> ImportedTypes();

}  // namespace qparity::onnx
