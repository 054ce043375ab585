#include "compare/dump/plain_file.h"

#include <algorithm>
#include <array>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "compare/dump/format.h"
#include "compare/dump/plain_dataset.h"
#include "compare/dump/readers.h"
#include "engine/core/status.h"
#include "engine/core/text.h"

namespace qparity::dump {
namespace {

using h5::Handle;
using Stored = DumpReader::Stored;

constexpr int kMaxDepth = 64;
// Counts every way to an object, as a few links can make very many.
constexpr size_t kMaxObjectsPerStep = 100'000;

// "step_3", "3" and "iter0003" are step 3. "conv3" is a layer.
std::optional<int64_t> StepNumber(absl::string_view name) {
  constexpr std::array kWords = {"", "step", "global_step", "iter", "iteration", "epoch", "batch"};
  const size_t digits = name.find_last_not_of("0123456789") + 1;
  absl::string_view word = name.substr(0, digits);
  if (absl::EndsWith(word, " ") || absl::EndsWith(word, "=")) word.remove_suffix(1);
  int64_t step = 0;
  if (absl::SimpleAtoi(name.substr(digits), &step) &&
      std::any_of(kWords.begin(), kWords.end(), [&](absl::string_view known) {
        return known.empty() ? word.empty() : SameKeyword(word, known);
      })) {
    return step;
  }
  return std::nullopt;
}

absl::StatusOr<std::vector<std::string>> MembersOf(hid_t group) {
  std::vector<std::string> names;
  const auto keep = [](hid_t, const char* name, const H5L_info_t*, void* into) {
    static_cast<std::vector<std::string>*>(into)->emplace_back(name);
    return 0;
  };
  // The order of writing is likely that of the computation, but few files keep it.
  if (H5Literate(group, H5_INDEX_CRT_ORDER, H5_ITER_INC, nullptr, keep, &names) >= 0) return names;
  names.clear();
  QP_RETURN_IF_ERROR(h5::Check(H5Literate(group, H5_INDEX_NAME, H5_ITER_INC, nullptr, keep, &names),
                               "list its members"));
  return names;
}

bool HasAttributes(hid_t object) {
  const auto stop = [](hid_t, const char*, const H5A_info_t*, void*) { return 1; };
  return H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, stop, nullptr) != 0;
}

absl::Status AtPath(const std::string& path, const absl::Status& status) {
  if (absl::StrContains(status.message(), "version")) {
    return At(absl::StrCat(Printable(path), ": it is damaged, or in a newer HDF5 format; write it ",
                           "without libver='latest'"),
              status);
  }
  return At(Printable(path), status);
}

}  // namespace

absl::StatusOr<std::vector<int64_t>> PlainFile::Open(const std::filesystem::path& path) {
  AllowWork();
  const h5::Lock lock;
  // Without hashes to rely on, we want HDF5's checks for a cut file and for a running writer.
  absl::StatusOr<Handle> file =
      h5::Own(H5Fopen(path.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT), "open it");
  const absl::StatusOr<bool> ours = file.ok() ? HasJournal(*file) : file.status();
  if (!ours.ok()) return ExplainRefusal(ours.status());
  if (*ours) return absl::AlreadyExistsError("it has a journal");
  file_ = *std::move(file);

  QP_ASSIGN_OR_RETURN(const Handle root, h5::OpenMember(file_, "/"));
  QP_ASSIGN_OR_RETURN(const std::vector<std::string> names, MembersOf(root));
  if (HasAttributes(root)) with_attributes_ = "the root";
  for (const std::string& name : names) {
    AllowWork();
    const absl::StatusOr<Handle> member = h5::OpenMember(root, name.c_str());
    if (!member.ok()) return AtPath(absl::StrCat("/", name), member.status());
    const std::optional<int64_t> step = StepNumber(name);
    if (!step || H5Iget_type(*member) != H5I_GROUP) {
      loose_.push_back(name);
    } else if (!groups_.emplace(*step, name).second) {
      return BadInput("the groups ", Printable(groups_[*step]), " and ", Printable(name),
                      " are both step ", *step, "; rename one");
    }
  }
  std::vector<int64_t> steps;
  steps.reserve(groups_.size());
  for (const auto& group : groups_) steps.push_back(group.first);
  if (steps.empty()) steps.push_back(0);
  return steps;
}

absl::StatusOr<std::vector<Stored>> PlainFile::List(int64_t step) {
  listing_ = {};
  const h5::Lock lock;
  if (!groups_.empty()) {
    const std::string& group = groups_.at(step);
    QP_RETURN_IF_ERROR(Walk(file_, group, absl::StrCat("/", group), group.size() + 2, 0));
  }
  if (groups_.empty() || step == groups_.begin()->first) {
    // Beside step groups a key keeps its leading slash, so it cannot be one of the step's own.
    for (const std::string& name : loose_) {
      QP_RETURN_IF_ERROR(Walk(file_, name, absl::StrCat("/", name), groups_.empty() ? 1 : 0, 0));
    }
  }
  return listing_.stored;
}

absl::StatusOr<std::vector<double>> PlainFile::Read(size_t position) {
  AllowWork();
  const h5::Lock lock;
  QP_ASSIGN_OR_RETURN(const Handle dataset,
                      h5::OpenMember(file_, listing_.paths.at(position).c_str()));
  return ReadDataset(dataset, listing_.stored[position]);
}

std::vector<std::string> PlainFile::Notes() const {
  std::vector<std::string> notes;
  if (!groups_.empty() && !loose_.empty()) {
    notes.push_back(absl::StrCat("what lies beside the step groups, such as /",
                                 Printable(loose_[0]), ", counts as part of step ",
                                 groups_.begin()->first));
  }
  if (!with_text_.empty()) {
    notes.push_back(absl::StrCat("texts, such as ", Printable(with_text_), ", are read as bytes"));
  }
  if (!with_attributes_.empty()) {
    notes.push_back(absl::StrCat("attributes, such as those of ", Printable(with_attributes_),
                                 ", are not read"));
  }
  return notes;
}

// Lists the datasets at or below a member of `parent`. A key is a path from `key_begin` on.
absl::Status PlainFile::Walk(hid_t parent, const std::string& name, const std::string& path,
                             size_t key_begin, int depth) {
  if (depth > kMaxDepth) {
    return AtPath(path.substr(0, 60) + "...",
                  BadInput("links form a cycle, or groups nest beyond the limit of ", kMaxDepth,
                           "; remove the link that leads back"));
  }
  if (++listing_.objects > kMaxObjectsPerStep) {
    return BadInput("a step is beyond the limit of ", kMaxObjectsPerStep, " groups and datasets");
  }
  AllowWork();
  const absl::StatusOr<Handle> member = h5::OpenMember(parent, name.c_str());
  if (!member.ok()) return AtPath(path, member.status());
  if (with_attributes_.empty() && HasAttributes(*member)) with_attributes_ = path;
  if (H5Iget_type(*member) == H5I_DATASET) {
    absl::StatusOr<Stored> stored = DescribeDataset(*member);
    if (!stored.ok()) return AtPath(path, stored.status());
    if (stored->text && with_text_.empty()) with_text_ = path;
    stored->key = path.substr(key_begin);
    listing_.paths.push_back(path);
    listing_.stored.push_back(*std::move(stored));
  } else if (H5Iget_type(*member) == H5I_GROUP) {
    const absl::StatusOr<std::vector<std::string>> names = MembersOf(*member);
    if (!names.ok()) return AtPath(path, names.status());
    for (const std::string& child : *names) {
      QP_RETURN_IF_ERROR(
          Walk(*member, child, absl::StrCat(path, "/", child), key_begin, depth + 1));
    }
  }
  return absl::OkStatus();
}

}  // namespace qparity::dump
