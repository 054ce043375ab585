#include "tests/fuzz/target.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "harness/run.h"
#include "tests/support/status.h"

namespace qparity::fuzz {

using testing::Must;

const std::map<std::string, Target>& Targets() {
  static const std::map<std::string, Target> targets = {{"scenario", ScenarioTarget()},
                                                        {"idx", IdxTarget()},
                                                        {"npy", NpyTarget()},
                                                        {"npz", NpzTarget()},
                                                        {"safetensors", SafetensorsTarget()},
                                                        {"dump_index", DumpIndexTarget()},
                                                        {"onnx", OnnxTarget()},
                                                        {"calls", CallsTarget()},
                                                        {"debugger", DebuggerTarget()}};
  return targets;
}

const testing::ScratchFolder& Scratch() {
  static const testing::ScratchFolder folder;
  return folder;
}

std::filesystem::path FileOf(const std::string& bytes, const std::string& name) {
  // Writing over a file makes some file systems wait for the disk.
  std::filesystem::remove(Scratch().path() / name);
  return Scratch().Write(name, bytes);
}

std::string BytesOf(const std::filesystem::path& path) {
  std::string bytes(std::filesystem::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

bool IsTiny(const Graph& graph, int64_t batch_size) {
  constexpr int64_t kMostElements = 3000;
  const absl::StatusOr<ShapeMap> shapes = InferShapes(graph, InputShapes(graph, batch_size));
  if (!shapes.ok()) return false;
  double elements = 0;
  for (const auto& entry : *shapes) {
    double count = 1;
    for (const int64_t size : entry.second) count *= static_cast<double>(size);
    elements += count;
  }
  return elements <= kMostElements;
}

std::string TinyScenario(bool deeper) {
  constexpr char kFirstLayers[] = R"(
  { name = "conv1", op = "conv2d", out_channels = 2, kernel = 2, stride = 1, padding = 0 },
  { name = "bn", op = "batch_norm", eps = 0.001 },)";
  return absl::StrCat("[model]\nlayers = [", deeper ? kFirstLayers : "", R"(
  { name = "pool", op = "max_pool2d", kernel = 2, padding = 0 },
  { name = "flat", op = "flatten" },
  { name = "fc1", op = "linear", out_features = 3 },
]
[[quantize]]
input = { kind = "paddle.moving_average_abs_max", rate = 0.5 }
weight = "paddle.abs_max"
[data]
kind = "generated"
shape = [1, 3, 3]
classes = 3
examples = 6
[optimizer]
momentum = 0.5
[schedule]
steps = 3
batch_size = 2
eval_at = [1]
[eager]
kernels = "plain"
[static]
kernels = "plain"
)");
}

const std::filesystem::path& TinyRun() {
  static const std::filesystem::path folder = [] {
    CompareOptions options = {
        .probes = false, .keep_going = true, .out = Scratch().path() / "run", .capture_all = true};
    Scenario scenario = Must(LoadScenario(FileOf(TinyScenario(), "tiny.toml")));
    Must(
        RunExperiment(Must(Experiment::Create(std::move(scenario), "fixed-moving-rate")), options));
    return options.out;
  }();
  return folder;
}

Inputs EdgeNumbers() {
  return absl::StrSplit(
      "0 1 -1 2 3 -2 7 8 9 16 17 31 32 33 63 64 255 256 65536 16777216 16777217 2147483647 "
      "2147483648 -2147483649 4294967296 9223372036854775807 -9223372036854775808 "
      "+9223372036854775807 0.0 -0.0 0.5 1.0 1e-45 1e-300 3e38 1e39 1e300 -1e300 inf -inf nan",
      ' ');
}

std::string MutateText(const std::string& text, const Inputs& words, std::mt19937& random) {
  if (random() % 4 == 0) {
    Inputs lines = absl::StrSplit(text, '\n');
    const std::string copy = Pick(lines, random);
    const auto place = lines.begin() + static_cast<int64_t>(random() % lines.size());
    random() % 2 == 0 ? lines.insert(place, copy) : lines.erase(place);
    return absl::StrJoin(lines, "\n");
  }
  const std::vector<absl::string_view> own =
      absl::StrSplit(text, absl::ByAnyChar(" \n\"'=,:()[]{}"), absl::SkipEmpty());
  if (own.empty()) return Pick(words, random);
  const absl::string_view old = Pick(own, random);
  static const Inputs numbers = EdgeNumbers();
  std::string fresh = random() % 2 == 0 ? Pick(words, random) : std::string(Pick(own, random));
  if (absl::ascii_isdigit(old[0]) || old[0] == '-') fresh = Pick(numbers, random);
  return std::string(text).replace(old.data() - text.data(), old.size(), fresh);
}

}  // namespace qparity::fuzz
