#include "tests/quantizers/golden_file.h"

#include <zlib.h>

#include <bit>
#include <filesystem>
#include <memory>
#include <set>
#include <sstream>
#include <stdexcept>

namespace qparity::testing {
namespace {

template <typename T>
T Next(std::istream& words) {
  T value{};
  if (!(words >> value)) throw std::runtime_error("a golden file has a line that is cut short");
  return value;
}

std::string Rest(std::istream& words) {
  std::string rest;
  std::getline(words >> std::ws, rest);
  return rest;
}

std::vector<int64_t> NextList(std::istream& words) {
  std::vector<int64_t> list(Next<size_t>(words));
  for (int64_t& item : list) item = Next<int64_t>(words);
  return list;
}

Setting NextSetting(std::istream& words) {
  const auto type = Next<std::string>(words);
  if (type == "bool") return Next<std::string>(words) == "True";
  if (type == "int") return Next<int64_t>(words);
  if (type == "float") return std::stod(Rest(words));
  if (type == "list") return NextList(words);
  return Rest(words);
}

Tensor NextTensor(std::istream& words, std::vector<Tensor>& earlier) {
  if ((words >> std::ws).peek() == '@') return earlier.at(Next<size_t>(words.ignore()));
  const std::vector<int64_t> shape = NextList(words);
  Tensor tensor(Shape(shape.begin(), shape.end()));
  const std::string hex = Rest(words);
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const auto bits = static_cast<uint32_t>(std::stoul(hex.substr(8 * i, 8), nullptr, 16));
    tensor[i] = std::bit_cast<float>(bits);
  }
  return earlier.emplace_back(std::move(tensor));
}

Role RoleNamed(const std::string& name) {
  for (const Role role : {Role::kInput, Role::kWeight, Role::kOutput}) {
    if (name == RoleName(role)) return role;
  }
  throw std::runtime_error("a golden file names the unknown role " + name);
}

void ReadFile(const std::filesystem::path& path, std::vector<GoldenCase>& cases) {
  std::istringstream lines(Gunzip(path));
  std::string package;
  std::vector<Tensor> earlier;
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    const auto key = Next<std::string>(words);
    if (key == "package") {
      package = Rest(words);
    } else if (key == "case") {
      GoldenCase& golden = cases.emplace_back();
      golden.name = path.stem().stem().string() + "/" + Next<std::string>(words);
      golden.package = package;
      golden.spec.kind = Next<std::string>(words);
      golden.role = RoleNamed(Next<std::string>(words));
      golden.inexact = Rest(words);
    } else if (key == "setting") {
      const auto name = Next<std::string>(words);
      cases.back().spec.settings[name] = NextSetting(words);
    } else if (key == "step") {
      cases.back().steps.push_back({.mode = Rest(words) == "eval" ? Mode::kEval : Mode::kTrain});
    } else if (key == "bound") {
      const auto name = Next<std::string>(words);
      cases.back().steps.back().bounds[name] = NextTensor(words, earlier);
    } else {
      cases.back().steps.back().tensors[key] = NextTensor(words, earlier);
    }
  }
}

std::vector<GoldenCase> ReadAll() {
  std::set<std::filesystem::path> paths;
  for (const auto& entry : std::filesystem::directory_iterator("fixtures/golden")) {
    if (entry.path().string().ends_with(".golden.gz")) paths.insert(entry.path());
  }
  std::vector<GoldenCase> cases;
  for (const auto& path : paths) ReadFile(path, cases);
  return cases;
}

}  // namespace

std::string Gunzip(const std::filesystem::path& path) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw std::runtime_error("cannot open " + path.string());
  std::string text;
  std::vector<char> block(1 << 16);
  for (int got; (got = gzread(file.get(), block.data(), block.size())) > 0;) {
    text.append(block.data(), got);
  }
  int error = Z_OK;
  gzerror(file.get(), &error);
  if (error != Z_OK) throw std::runtime_error(path.string() + " is damaged");
  return text;
}

const std::vector<GoldenCase>& GoldenCases() {
  static const std::vector<GoldenCase> cases = ReadAll();
  return cases;
}

}  // namespace qparity::testing
