#include "scenario/read_data.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/core/text.h"
#include "scenario/data/array_file.h"
#include "scenario/data/input_file.h"

namespace qparity::scenario {
namespace {

constexpr int64_t kMostClasses = int64_t{1} << 24;

absl::Status Flatten(const Value& value, absl::Span<const int64_t> shape,
                     std::vector<float>& into) {
  if (shape.empty()) {
    QP_ASSIGN_OR_RETURN(const double number, value.AsNumber());
    into.push_back(static_cast<float>(number));
    return absl::OkStatus();
  }
  if (!value.Is<Value::List>() || std::ssize(value.items) != shape.front()) {
    return value.Error("the rows of ", value.key, " differ in length; make this one a list of ",
                       shape.front());
  }
  for (const Value& item : value.items) QP_RETURN_IF_ERROR(Flatten(item, shape.subspan(1), into));
  return absl::OkStatus();
}

absl::StatusOr<Shape> ReadShape(const Value& table) {
  std::vector<int64_t> sizes;
  QP_RETURN_IF_ERROR(table.Read("shape", sizes, 1));
  const Shape shape(sizes.begin(), sizes.end());
  QP_RETURN_IF_ERROR(table.Find("shape")->Locate(CheckedCount(shape).status()));
  return shape;
}

absl::Status Reshape(const Value& table, Column& column) {
  const Value* given = table.Find("shape");
  if (given == nullptr) return absl::OkStatus();
  QP_ASSIGN_OR_RETURN(const Shape shape, ReadShape(table));
  const Shape from = Squeezed(column.shape);
  const Shape to = Squeezed(shape);
  if (ElementCount(from) != ElementCount(to)) {
    return given->Error("shape ", ShapeText(shape), " does not fit examples of ",
                        ShapeText(column.shape), "; give the shape of one example, with ",
                        Counted(ElementCount(from), "element"));
  }
  if (from != to && std::is_permutation(from.begin(), from.end(), to.begin(), to.end())) {
    return given->Error("shape ", ShapeText(shape), " would scramble examples of ",
                        ShapeText(column.shape), "; move axes with a transpose layer");
  }
  column.shape = shape;
  return absl::OkStatus();
}

// One such value would make the loss NaN, and the run would test nothing from there on.
absl::Status CheckFinite(const Value& value, const Array& array, int64_t examples) {
  if (array.type.kind != ElementType::Kind::kFloat) return absl::OkStatus();
  Tensor row = Tensor::Uninitialized(Shape(array.shape.begin() + 1, array.shape.end()));
  for (int64_t example = 0; example < examples; ++example) {
    array.Read(example * row.size(), row.size(), row.data());
    const float* bad =
        std::find_if(row.begin(), row.end(), [](float x) { return !std::isfinite(x); });
    if (bad == row.end()) continue;
    const Shape place = Coordinates(row.shape(), bad - row.begin());
    return ArrayError(
        value, absl::StrCat("example ", example, " of ", value.key, " has ",
                            std::isnan(*bad) ? "a NaN" : "a value that is infinite as float32",
                            place.empty() ? "" : " at " + ShapeText(place),
                            "; fix the value, or take that example out"));
  }
  return absl::OkStatus();
}

absl::StatusOr<Examples> ReadPair(const Value& table, const std::string& prefix) {
  QP_ASSIGN_OR_RETURN(const Value* input, table.Require(prefix + "input", "\"images.npy\""));
  QP_ASSIGN_OR_RETURN(const Value* target, table.Require(prefix + "target", "\"labels.npy\""));
  QP_ASSIGN_OR_RETURN(Array inputs, ReadArray(*input));
  QP_ASSIGN_OR_RETURN(Array targets, ReadArray(*target));
  if (inputs.shape.empty()) return input->MustBe("an array with one row for each example");
  if (targets.shape.empty()) return target->MustBe("an array with one row for each example");
  int64_t count = inputs.shape.front();
  if (targets.shape.front() != count) {
    return target->Error(target->key, " has ", Counted(targets.shape.front(), "row"), " but ",
                         input->key, " has ", count, "; give one for each example");
  }
  QP_RETURN_IF_ERROR(table.Read(prefix + "examples", count, prefix.empty() ? 1 : 0, count));
  QP_RETURN_IF_ERROR(CheckFinite(*input, inputs, count));
  QP_RETURN_IF_ERROR(CheckFinite(*target, targets, count));
  Examples examples{count, RowsOf(std::move(inputs)), RowsOf(std::move(targets))};
  QP_RETURN_IF_ERROR(Reshape(table, examples.input));
  return examples;
}

absl::StatusOr<Data> ReadArrays(const Value& table) {
  Data data;
  QP_ASSIGN_OR_RETURN(data.train, ReadPair(table, ""));
  if (table.Find("test_input") != nullptr || table.Find("test_target") != nullptr) {
    QP_ASSIGN_OR_RETURN(data.test, ReadPair(table, "test_"));
    for (const auto& [key, column] :
         {std::pair{"test_input", &Examples::input}, std::pair{"test_target", &Examples::target}}) {
      const Shape& wanted = (data.train.*column).shape;
      Shape& shape = (data.test.*column).shape;
      if (Squeezed(shape) != Squeezed(wanted)) {
        return table.Find(key)->Error(key, " has examples of ", ShapeText(shape),
                                      "; give it the training data's ", ShapeText(wanted));
      }
      shape = wanted;
    }
  } else {
    QP_RETURN_IF_ERROR(table.Read("test_examples", data.test.count, 0, 0));
  }
  return data;
}

absl::StatusOr<Data> ReadGenerated(const Value& table, uint64_t seed) {
  Generator generator;
  QP_RETURN_IF_ERROR(table.Require("shape", "[1, 8, 8]").status());
  QP_ASSIGN_OR_RETURN(generator.shape, ReadShape(table));
  QP_RETURN_IF_ERROR(table.Read("classes", generator.classes, 1, kMostClasses));
  QP_RETURN_IF_ERROR(table.Read("noise", generator.noise));
  if (!std::isfinite(generator.noise) || generator.noise < 0) {
    return table.Find("noise")->MustBe("a finite number, 0 or more");
  }
  if (const Value* constant = table.Find("constant")) {
    QP_ASSIGN_OR_RETURN(const double number, constant->AsNumber());
    generator.constant = static_cast<float>(number);
    if (!std::isfinite(*generator.constant)) return constant->MustBe("a finite number");
  }
  int64_t train = 1024;
  int64_t test = 0;
  QP_RETURN_IF_ERROR(table.Read("examples", train, 1, kMaxElements));
  QP_RETURN_IF_ERROR(table.Read("test_examples", test, 0, kMaxElements));
  const Examples all = Generate(generator, train + test, seed);
  return Data{all.Slice(0, train), all.Slice(train, test)};
}

absl::StatusOr<Data> ReadText(const Value& table) {
  QP_ASSIGN_OR_RETURN(const Value* files, table.Require("files", "[\"book.txt\"]"));
  std::vector<std::filesystem::path> paths;
  for (const Value* file : files->AsList()) {
    QP_ASSIGN_OR_RETURN(paths.emplace_back(), file->AsPath());
  }
  QP_ASSIGN_OR_RETURN(std::string text, files->Locate(ReadFiles(paths, kMaxElements)));
  int64_t window = 16;
  QP_RETURN_IF_ERROR(table.Read("window", window, 1, kMaxElements));
  if (std::ssize(text) <= window) {
    return files->Error("the text has ", Counted(std::ssize(text), "byte"), "; a window of ",
                        window, " needs more, so add text or use a smaller window");
  }
  const Examples all = TextWindows(std::move(text), window);
  int64_t test = 0;
  QP_RETURN_IF_ERROR(table.Read("test_examples", test, 0, all.count - 1));
  int64_t train = all.count - test;
  QP_RETURN_IF_ERROR(table.Read("examples", train, 1, train));
  return Data{all.Slice(0, train), all.Slice(all.count - test, test)};
}

absl::StatusOr<Data> ReadKind(const Value& table, uint64_t seed) {
  const std::map<std::string, Names> keys = {
      {"arrays", {"input", "target", "test_input", "test_target", "shape"}},
      {"generated", {"shape", "classes", "noise", "constant"}},
      {"text", {"files", "window"}}};
  std::string kind = "arrays";
  QP_RETURN_IF_ERROR(table.Read("kind", kind, {"arrays", "generated", "text"}));
  Names known = keys.at(kind);
  known.insert(known.end(), {"kind", "examples", "test_examples", "subtract", "divide"});
  for (const auto& [other, its_keys] : keys) {
    for (const std::string& key : its_keys) {
      if (table.Find(key) == nullptr || std::count(known.begin(), known.end(), key) > 0) continue;
      return table.Find(key)->Error(key, " is for data of kind \"", other,
                                    "\"; set that kind, or remove it");
    }
  }
  QP_RETURN_IF_ERROR(table.CheckKeys(known));
  if (kind == "arrays") return ReadArrays(table);
  return kind == "text" ? ReadText(table) : ReadGenerated(table, seed);
}

}  // namespace

absl::StatusOr<Data> ReadData(const Value& table, uint64_t seed) {
  QP_ASSIGN_OR_RETURN(Data data, ReadKind(table, seed));
  double subtract = 0;
  double divide = 1;
  QP_RETURN_IF_ERROR(table.Read("subtract", subtract));
  QP_RETURN_IF_ERROR(table.Read("divide", divide));
  const auto offset = static_cast<float>(subtract);
  const auto divisor = static_cast<float>(divide);
  if (!std::isfinite(offset)) return table.Find("subtract")->MustBe("a finite number");
  if (!std::isnormal(divisor)) return table.Find("divide")->MustBe("a finite number other than 0");
  for (Examples* examples : {&data.train, &data.test}) {
    examples->input = Normalized(examples->input, offset, divisor);
  }
  return data;
}

absl::StatusOr<Array> ReadArray(const Value& value) {
  if (value.Is<std::string>()) {
    QP_ASSIGN_OR_RETURN(const std::filesystem::path path, value.AsPath());
    return value.Locate(ReadArrayFile(path));
  }
  if (value.Is<Value::Table>()) return value.MustBe("a file's path or a list of numbers");
  Shape shape;
  for (const Value* level = &value; level->Is<Value::List>(); level = &level->items.front()) {
    if (level->items.empty()) return level->Error(value.key, " is empty; put numbers in it");
    shape.push_back(std::ssize(level->items));
  }
  QP_RETURN_IF_ERROR(value.Locate(CheckedCount(shape).status()));
  std::vector<float> values;
  QP_RETURN_IF_ERROR(Flatten(value, shape, values));
  return Array::Of(shape, values);
}

absl::Status ArrayError(const Value& value, absl::string_view message) {
  const absl::StatusOr<std::filesystem::path> path = value.AsPath();
  return value.Error(path.ok() ? path->string() + ": " : "", message);
}

Shape Squeezed(Shape shape) {
  shape.erase(std::remove(shape.begin(), shape.end(), 1), shape.end());
  return shape;
}

}  // namespace qparity::scenario
