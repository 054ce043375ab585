#include "scenario/document.h"

#include <limits>
#include <utility>

#include "scenario/data/array_file.h"
#include "scenario/data/input_file.h"
#include "scenario/toml.h"

namespace qparity::scenario {
namespace {

constexpr int64_t kFormat = 1;
constexpr int64_t kLargestFile = int64_t{64} << 20;
constexpr int kLongestChain = 16;

// Comes before any other check: a newer format may have keys that this one lacks.
absl::Status CheckFormat(const Value& root) {
  int64_t format = kFormat;
  QP_RETURN_IF_ERROR(root.Read("format", format, 1, std::numeric_limits<int64_t>::max()));
  if (format <= kFormat) return absl::OkStatus();
  return root.Find("format")->Error("this is scenario format ", format,
                                    ", and this qparity reads up to ", kFormat, "; update qparity");
}

void CollectPaths(Value& value, bool named, std::vector<Value*>& paths) {
  if (named && value.Is<std::string>() && value.key != "kind") paths.push_back(&value);
  for (Value& item : value.items) {
    if (named || item.key == "onnx" || item.key == "weights") CollectPaths(item, true, paths);
  }
}

// The strings in a top-level table that name files.
std::vector<Value*> PathsIn(Value& table) {
  std::vector<Value*> paths;
  if (table.key == "data" || table.key == "weights" || table.key == "model") {
    CollectPaths(table, table.key != "model", paths);
  }
  return paths;
}

// Lets the paths in a top-level table stand in a file from which `folder` leads to their own. They
// stay relative, since dumps keep the text.
void StartPathsAt(const std::filesystem::path& folder, Value& table) {
  for (Value* path : PathsIn(table)) {
    std::string& text = std::get<std::string>(path->content);
    if (!text.starts_with("~/")) text = (folder / text).string();
  }
}

absl::StatusOr<Document> Parse(const std::string& text, const std::filesystem::path& path,
                               int chain) {
  QP_ASSIGN_OR_RETURN(Value root, ParseToml(text, path));
  QP_RETURN_IF_ERROR(CheckFormat(root));
  QP_RETURN_IF_ERROR(root.CheckKeys({"format", "extends", "accept", "tolerance", "seed", "model",
                                     "blocks", "weights", "quantize", "exclude", "hook", "stage",
                                     "data", "optimizer", "schedule", "eager", "static", "fault"}));
  const Value* extends = root.Find("extends");
  if (extends == nullptr) return Document{std::move(root), text, {path}};
  if (chain == kLongestChain) {
    return extends->Error("the files extend each other in a circle, or over ", kLongestChain,
                          " deep; remove one `extends`");
  }
  QP_ASSIGN_OR_RETURN(const std::filesystem::path base_path, extends->AsPath());
  QP_ASSIGN_OR_RETURN(const std::string base_text, extends->Locate(ReadScenarioText(base_path)));
  QP_ASSIGN_OR_RETURN(Document base, Parse(base_text, base_path, chain + 1));
  QP_ASSIGN_OR_RETURN(Value base_as_text, ParseToml(base.text, base_path));
  const std::filesystem::path folder =
      std::filesystem::path(std::get<std::string>(extends->content)).parent_path();
  std::erase_if(root.items, [](const Value& entry) { return entry.key == "extends"; });
  // The values of `root` know their own files, and those of the text will not.
  Value as_text = root;
  for (Value& entry : base_as_text.items) {
    if (root.Find(entry.key) != nullptr) continue;
    root.items.push_back(*base.root.Find(entry.key));
    StartPathsAt(folder, entry);
    as_text.items.push_back(std::move(entry));
  }
  base.files.push_back(path);
  return Document{std::move(root), TomlText(as_text), std::move(base.files)};
}

}  // namespace

absl::StatusOr<std::string> ReadScenarioText(const std::filesystem::path& path) {
  return ReadFiles({path}, kLargestFile);
}

absl::StatusOr<Document> ParseDocument(const std::string& text, const std::filesystem::path& path) {
  QP_ASSIGN_OR_RETURN(Document document, Parse(text, path, 0));
  for (Value& table : document.root.items) {
    for (const Value* value : PathsIn(table)) {
      // The table's reader says what is wrong with a string that is no path.
      const absl::StatusOr<std::filesystem::path> file = value->AsPath();
      if (file.ok()) document.files.push_back(WithoutArrayName(*file));
    }
  }
  return document;
}

absl::StatusOr<std::string> WithFilesRenamed(
    const std::string& text, const std::filesystem::path& path,
    const std::function<std::string(const std::filesystem::path&)>& rename) {
  QP_ASSIGN_OR_RETURN(Value root, ParseToml(text, path));
  bool changed = false;
  for (Value& table : root.items) {
    for (Value* value : PathsIn(table)) {
      QP_ASSIGN_OR_RETURN(const std::filesystem::path named, value->AsPath());
      const std::filesystem::path file = WithoutArrayName(named);
      const std::string name = rename(file) + named.string().substr(file.string().size());
      changed |= std::exchange(std::get<std::string>(value->content), name) != name;
    }
  }
  return changed ? TomlText(root) : text;
}

}  // namespace qparity::scenario
