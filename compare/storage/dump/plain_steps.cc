#include "compare/storage/dump/plain_steps.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "compare/storage/dump/plain_dataset.h"
#include "compare/storage/dump/plain_names.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::dump {
namespace {

constexpr std::array kStepWords = {"step",      "global_step", "train_step", "it",         "iter",
                                   "iteration", "epoch",       "batch",      "checkpoint", "ckpt"};
// The ends of the names of groups whose numbered datasets are a list.
constexpr std::array kListWords = {"layer",  "layers", "blocks", "heads",
                                   "states", "vars",   "params"};

bool IsStepWord(absl::string_view word) {
  return absl::c_any_of(kStepWords, [&](const char* known) { return SameKeyword(word, known); });
}

absl::string_view LastName(absl::string_view path) { return path.substr(path.rfind('/') + 1); }

// "/run/steps"
bool IsNamedForSteps(absl::string_view path) {
  const absl::string_view name = LastName(path);
  return IsStepWord(absl::StripSuffix(name, "s")) || IsStepWord(absl::StripSuffix(name, "es"));
}

// A member whose name could be a step's.
struct Numbered {
  std::string name;
  // Empty for a bare number.
  std::string word;
  std::string separator;
  int64_t number = 0;
  bool opens = true;
};

// "step_3", "3" and "iter0003" are 3, and "step_-1" is -1. "conv3" is a layer.
std::optional<Numbered> Parse(const std::string& name) {
  size_t digits = name.find_last_not_of("0123456789") + 1;
  const size_t word_end = name.substr(0, digits).find_last_not_of("_-. =:") + 1;
  // The dash of "checkpoint-2" is no sign.
  if (digits > 0 && name[digits - 1] == '-' && (word_end == 0 || digits - word_end > 1)) --digits;
  Numbered parsed = {name, name.substr(0, word_end), name.substr(word_end, digits - word_end)};
  if (digits > 0 && !IsStepWord(parsed.word)) return std::nullopt;
  if (!absl::SimpleAtoi(name.substr(digits), &parsed.number)) return std::nullopt;
  return parsed;
}

void SortByNumber(std::vector<Numbered>& members) {
  absl::flat_hash_set<std::string> joined;
  for (const Numbered& each : members) {
    if (each.separator.empty()) joined.insert(each.word);
  }
  for (Numbered& each : members) {
    // Beside "step0", the dash of "step-1" is a sign after all.
    if (each.separator == "-" && joined.contains(each.word)) each.number = -each.number;
  }
  absl::c_stable_sort(members, [](const auto& a, const auto& b) { return a.number < b.number; });
}

bool SameNumber(const Numbered& a, const Numbered& b) { return a.number == b.number; }

// Whether there are any, all with one word and each with a number of its own.
bool InOneRow(const std::vector<Numbered>& members) {
  return !members.empty() && absl::c_adjacent_find(members, SameNumber) == members.end() &&
         absl::c_all_of(members, [&](const auto& each) { return each.word == members[0].word; });
}

struct Group {
  std::string path;
  // By rising number.
  std::vector<Numbered> numbered_groups;
  std::vector<Numbered> numbered_datasets;
  // Numbered or not.
  std::vector<std::string> groups;

  const std::vector<Numbered>& numbered() const {
    return numbered_groups.empty() ? numbered_datasets : numbered_groups;
  }
  std::string PathOf(const std::string& name) const { return absl::StrCat(path, "/", name); }
};

class StepFinder {
 public:
  StepFinder(hid_t file, const ShapesAt& shapes_at) : file_(file), shapes_at_(shapes_at) {}

  absl::StatusOr<StepLayout> Find(bool top_groups) {
    hsize_t file_size = 0;
    QP_RETURN_IF_ERROR(h5::Check(H5Fget_filesize(file_, &file_size), "read it"));
    most_objects_ = kMaxObjectsPerStep + file_size / 16;
    QP_ASSIGN_OR_RETURN(const Group root, Scan(""));
    const std::vector<Numbered>& top = root.numbered_groups;
    bool steps = !top.empty();
    if (steps && !top_groups && absl::c_all_of(top, [](auto& each) { return each.word.empty(); })) {
      QP_ASSIGN_OR_RETURN(const bool layers, AreLayers(root));
      steps = !layers;
    }
    if (steps) {
      if (const auto twin = absl::c_adjacent_find(top, SameNumber); twin != top.end()) {
        return BadInput("the groups ", Printable(twin[0].name), " and ", Printable(twin[1].name),
                        " are both step ", twin->number, "; rename one");
      }
      QP_RETURN_IF_ERROR(Add(root, "", /*within_epochs=*/!top_groups));
    } else if (!top_groups) {
      QP_RETURN_IF_ERROR(Search(root, 0));
      QP_RETURN_IF_ERROR(AddFound());
    }
    return std::move(layout_);
  }

 private:
  absl::StatusOr<Group> Scan(const std::string& path) {
    AllowWork();
    const std::string full = path + "/";
    QP_ASSIGN_OR_RETURN(const h5::Handle handle,
                        At(Printable(full), h5::OpenMember(file_, full.c_str())));
    QP_ASSIGN_OR_RETURN(const Members members, At(Printable(full), MembersOf(handle)));
    Group group = {path};
    objects_ += members.names.size();
    for (const std::string& name : members.names) {
      AllowWork();
      // What cannot be opened is refused when it is read. Until then it counts as a step's group.
      const absl::StatusOr<h5::Handle> member = h5::OpenMember(handle, name.c_str());
      const bool is_group = member.ok() && H5Iget_type(*member) == H5I_GROUP;
      if (std::optional<Numbered> numbered = Parse(name)) {
        numbered->opens = member.ok();
        (is_group || !member.ok() ? group.numbered_groups : group.numbered_datasets)
            .push_back(*std::move(numbered));
      }
      if (is_group) group.groups.push_back(name);
    }
    SortByNumber(group.numbered_groups);
    SortByNumber(group.numbered_datasets);
    return group;
  }

  // Whether the numbered members all hold the same names and shapes.
  absl::StatusOr<bool> AreAlike(const Group& group) const {
    const std::vector<Numbered>& members = group.numbered();
    if (members.size() < 2) return true;
    QP_ASSIGN_OR_RETURN(const auto first, shapes_at_(group.PathOf(members[0].name)));
    for (size_t i = 1; i < members.size(); ++i) {
      QP_ASSIGN_OR_RETURN(const auto shapes, shapes_at_(group.PathOf(members[i].name)));
      if (shapes != first) return false;
    }
    return true;
  }

  // Whether groups with bare numbers are those of a Sequential.
  absl::StatusOr<bool> AreLayers(const Group& group) const {
    QP_ASSIGN_OR_RETURN(const bool alike, AreAlike(group));
    if (!alike) return true;
    // Equal layers give themselves away by the short gaps that their activations leave.
    constexpr int64_t kLongestGap = 4;
    const std::vector<Numbered>& members = group.numbered();
    int64_t last = -1;
    for (const Numbered& each : members) {
      if (each.number <= last || each.number > last + kLongestGap) return false;
      last = each.number;
    }
    if (members.size() > 1 && last - members[0].number < std::ssize(members)) return false;
    QP_ASSIGN_OR_RETURN(const auto shapes, shapes_at_(group.PathOf(members[0].name)));
    return shapes.contains("./weight");
  }

  static bool SaysSteps(const Group& group) {
    return !group.numbered()[0].word.empty() || IsNamedForSteps(group.path);
  }

  absl::StatusOr<bool> HoldsSteps(const Group& group) {
    if (!InOneRow(group.numbered())) return false;
    if (SaysSteps(group)) return true;
    // "fc/weight/2" is a step, and "encoder/2/weight" is not.
    const std::string name = absl::AsciiStrToLower(LastName(group.path));
    if (name.empty() || !group.numbered_groups.empty() || group.numbered().size() < 2 ||
        absl::c_any_of(kListWords, [&](auto word) { return absl::EndsWith(name, word); })) {
      return false;
    }
    QP_ASSIGN_OR_RETURN(const bool alike, AreAlike(group));
    has_lists_ = has_lists_ || !alike;
    return alike;
  }

  absl::Status Search(const Group& group, int depth) {
    QP_ASSIGN_OR_RETURN(const bool holds_steps, HoldsSteps(group));
    if (holds_steps) found_.push_back(group);
    for (const std::string& name : group.groups) {
      // Listing the file names the limit that it is beyond.
      if (depth >= kMaxGroupDepth || objects_ > most_objects_) break;
      if (holds_steps && Parse(name)) continue;
      QP_ASSIGN_OR_RETURN(const Group inner, Scan(group.PathOf(name)));
      QP_RETURN_IF_ERROR(Search(inner, depth + 1));
    }
    return absl::OkStatus();
  }

  absl::Status AddFound() {
    if (has_lists_) std::erase_if(found_, [](const Group& group) { return !SaysSteps(group); });
    for (const Group& group : found_) {
      std::string key(absl::StripPrefix(group.path, "/"));
      if (group.numbered_groups.empty()) {
        if (key.empty()) key = group.numbered()[0].word;
      } else if (found_.size() == 1 && key == LastName(key) && IsNamedForSteps(key)) {
        // "steps/3/w" is the same as "step_3/w".
        key.clear();
      }
      QP_RETURN_IF_ERROR(Add(group, key, /*within_epochs=*/true));
    }
    return absl::OkStatus();
  }

  // The epochs of a group, if each holds steps whose numbers go on from the one before.
  absl::StatusOr<std::vector<Group>> EpochsWithSteps(const Group& group) {
    std::vector<Group> epochs;
    for (const Numbered& member : group.numbered_groups) {
      if (!SameKeyword(member.word, "epoch") || !member.opens) return std::vector<Group>();
      QP_ASSIGN_OR_RETURN(Group epoch, Scan(group.PathOf(member.name)));
      const std::vector<Numbered>& steps = epoch.numbered_groups;
      if (!InOneRow(steps) || steps[0].word.empty() ||
          (!epochs.empty() && steps[0].number <= epochs.back().numbered().back().number)) {
        return std::vector<Group>();
      }
      epochs.push_back(std::move(epoch));
    }
    return epochs;
  }

  absl::Status Add(const Group& group, const std::string& key, bool within_epochs) {
    layout_.holders.insert(key.empty() ? "" : group.path);
    if (within_epochs) {
      QP_ASSIGN_OR_RETURN(const std::vector<Group> epochs, EpochsWithSteps(group));
      for (const Group& epoch : epochs) QP_RETURN_IF_ERROR(Add(epoch, key, false));
      if (!epochs.empty()) return absl::OkStatus();
    }
    for (const Numbered& member : group.numbered()) {
      layout_.steps[member.number].push_back({group.PathOf(member.name), key});
      layout_.paths_of_places.insert(group.PathOf(member.name));
    }
    return absl::OkStatus();
  }

  hid_t file_;
  const ShapesAt& shapes_at_;
  size_t objects_ = 0;
  // More than the file has room for means that links lead to the same ones again and again.
  size_t most_objects_ = 0;
  std::vector<Group> found_;
  // Some datasets with bare numbers differ in shape, so this writer numbers lists.
  bool has_lists_ = false;
  StepLayout layout_;
};

}  // namespace

absl::StatusOr<StepLayout> FindStepLayout(hid_t file, bool top_groups, const ShapesAt& shapes_at) {
  return StepFinder(file, shapes_at).Find(top_groups);
}

}  // namespace qparity::dump
