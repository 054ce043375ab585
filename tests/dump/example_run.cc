#include "tests/dump/example_run.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "qparity/core.h"

namespace qparity::testing {
namespace {

constexpr int64_t kWords = 5000;

int64_t Word(int64_t step) { return (int64_t{1} << 62) + 2 * step + 1; }
double Fine(int64_t step) { return 1 + 0x1p-40 * static_cast<double>(step); }

}  // namespace

StepRecord ExampleStep(int64_t position, int64_t bulk) {
  const int64_t step = position + position / 5;
  StepRecord record{{step, position % 4 == 3 ? Mode::kEval : Mode::kTrain, 7}, {}};
  const auto add = [&](const char* key, float base, const Shape& shape) {
    Tensor& tensor = record.tensors[key] = Tensor::Uninitialized(shape);
    float* values = tensor.data();
    const int64_t size = tensor.size();
    for (int64_t i = 0; i < size; ++i) values[i] = base + static_cast<float>(1000 * step + i);
  };
  add("fc1.input_quant/scale", 0.5F, {});
  add("data/x", 0.25F, {position % 3 == 2 ? 2 : 4, 3});
  if (record.context.training()) add("fc1/weight.grad", 0.75F, {bulk});
  if (position % 6 == 5) add("fc1/weight@before", 0, {2, 1, 2});
  if (position >= 2) add("couche é/vide", 0, {0, 3});
  return record;
}

DumpProperties ExampleProperties() { return {{"side", "eager"}, {"note", "two\nlines"}}; }

absl::Status AppendRecord(DumpWriter& writer, const StepRecord& record, bool typed) {
  std::vector<KeyedView> views;
  for (const auto& [key, tensor] : record.tensors) views.push_back({key, tensor.view()});
  const std::vector<int64_t> words(typed ? kWords : 0, Word(record.context.step));
  const double fine = Fine(record.context.step);
  if (typed) {
    views.insert(views.begin() + 1, {"words", {DType::kInt64, words.data(), {kWords}}});
    views.push_back({"fine", {DType::kFloat64, &fine, {}}});
  }
  return writer.Append(record.context, views);
}

absl::Status WriteExample(const std::filesystem::path& path, int64_t steps) {
  QP_ASSIGN_OR_RETURN(const auto writer, DumpWriter::Create(path, ExampleProperties()));
  for (int64_t i = 0; i < steps; ++i) QP_RETURN_IF_ERROR(AppendRecord(*writer, ExampleStep(i)));
  return writer->Close();
}

absl::Status CheckExample(DumpReader& reader, int64_t bulk, bool typed) {
  if (reader.plain() || reader.properties() != ExampleProperties()) {
    return absl::InternalError("wrong properties");
  }
  int64_t position = 0;
  for (const StepContext& context : reader.steps()) {
    const StepRecord expected = ExampleStep(position++, bulk);
    QP_ASSIGN_OR_RETURN(const StepRecord read, reader.Read(context.step));
    bool same = read.context.step == expected.context.step &&
                read.context.mode == expected.context.mode &&
                read.context.seed == expected.context.seed &&
                read.tensors.size() == expected.tensors.size() + (typed ? 2 : 0);
    if (typed) {
      QP_ASSIGN_OR_RETURN(const ExactTensors wide, reader.ReadWide(context.step));
      same = same && wide.at("words").At(kWords - 1) == Word(context.step) &&
             wide.at("fine").At(0) == Fine(context.step);
    }
    for (const auto& [key, tensor] : expected.tensors) {
      same = same && read.Find(key) != nullptr && Identical(read.Find(key)->view(), tensor.view());
    }
    if (!same) return absl::InternalError(absl::StrCat("misread step ", context.step));
  }
  return absl::OkStatus();
}

std::string FileBytes(const std::filesystem::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void SetFileBytes(const std::filesystem::path& path, const std::string& bytes) {
  std::filesystem::remove(path);
  std::ofstream(path, std::ios::binary) << bytes;
}

int Tries(const char* variable, int usual) {
  const char* set = std::getenv(variable);
  return set == nullptr ? usual : std::stoi(set);
}

DumpTest::DumpTest()
    : folder_(std::filesystem::temp_directory_path() / absl::StrCat("qparity-dump-", getpid())),
      path_(folder_ / "run.h5") {
  std::filesystem::create_directories(folder_);
}

DumpTest::~DumpTest() { std::filesystem::remove_all(folder_); }

}  // namespace qparity::testing
