#include "compare/storage/dump/plain_file.h"

#include <utility>

#include "compare/storage/dump/format.h"
#include "compare/storage/dump/plain_names.h"
#include "compare/storage/dump/readers.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::dump {
namespace {

using h5::Handle;
using Stored = DumpReader::Stored;
using Kind = Stored::Kind;

// The root's path is empty.
std::string Full(const std::string& path) { return path.empty() ? "/" : path; }

absl::Status AtPath(const std::string& path, const absl::Status& status) {
  return At(Printable(Full(path)), ExplainVersion(status));
}

absl::StatusOr<Handle> OpenAttribute(hid_t object, const std::string& name) {
  return h5::Own(H5Aopen(object, name.c_str(), H5P_DEFAULT), "open it");
}

}  // namespace

absl::Status PlainFile::Open(const std::filesystem::path& path) {
  AllowWork();
  const h5::Lock lock;
  // Without hashes to rely on, we want HDF5's checks for a cut file and for a running writer.
  absl::StatusOr<Handle> file =
      h5::Own(H5Fopen(path.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT), "open it");
  const absl::StatusOr<bool> ours = file.ok() ? HasJournal(*file) : file.status();
  if (!ours.ok()) return ExplainRefusal(ours.status());
  if (*ours) return absl::AlreadyExistsError("it has a journal");
  file_ = *std::move(file);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int64_t>> PlainFile::FindSteps(bool top_groups) {
  const h5::Lock lock;
  layout_ = {};
  QP_ASSIGN_OR_RETURN(layout_, FindStepLayout(file_, top_groups, [&](const std::string& path) {
                        return ShapesAt(path);
                      }));
  notes_.clear();
  std::vector<int64_t> steps;
  steps.reserve(layout_.steps.size());
  for (const auto& step : layout_.steps) steps.push_back(step.first);
  if (steps.empty()) steps.push_back(0);
  return steps;
}

absl::StatusOr<std::vector<Stored>> PlainFile::List(int64_t step) {
  listing_ = {};
  const h5::Lock lock;
  const bool has_steps = !layout_.steps.empty();
  if (has_steps) {
    const std::vector<StepLayout::Place>& places = layout_.steps.at(step);
    for (const auto& [path, key] : places) {
      QP_RETURN_IF_ERROR(
          Walk(file_, path, {.path = path, .key = key, .sorted = places.size() > 1}));
    }
  }
  if (!has_steps || step == layout_.steps.rbegin()->first) {
    QP_RETURN_IF_ERROR(Walk(file_, "/", {.beside = has_steps}));
  }
  return listing_.stored;
}

absl::StatusOr<PlainValues> PlainFile::Read(size_t position) {
  AllowWork();
  const h5::Lock lock;
  const Source& source = listing_.sources.at(position);
  const Stored& stored = listing_.stored[position];
  QP_RETURN_IF_ERROR(source.refusal);
  QP_ASSIGN_OR_RETURN(const Handle object, h5::OpenMember(file_, Full(source.path).c_str()));
  Handle attribute;
  if (source.attribute) {
    QP_ASSIGN_OR_RETURN(attribute, OpenAttribute(object, *source.attribute));
  }
  QP_ASSIGN_OR_RETURN(PlainValues read, ReadValues(source.attribute ? attribute : object, stored));
  if (!read.remainders.empty()) {
    notes_.try_emplace(Note::kRounded,
                       absl::StrCat("integers beyond 2^53, such as in ", Printable(stored.key),
                                    ", are compared exactly, but listed rounded"));
  }
  if (read.fill_rows > 0) {
    notes_.try_emplace(
        Note::kFillRows,
        absl::StrCat(
            Printable(source.path), " ends in ", Counted(read.fill_rows, "row"), " of ",
            stored.shape[0],
            " with nothing but its fill value; HDF5 does not record whether they were written"));
  }
  return read;
}

std::vector<std::string> PlainFile::Notes() const {
  std::vector<std::string> notes;
  notes.reserve(notes_.size());
  for (const auto& note : notes_) notes.push_back(note.second);
  return notes;
}

absl::StatusOr<std::map<std::string, Shape>> PlainFile::ShapesAt(const std::string& path) {
  listing_ = {};
  QP_RETURN_IF_ERROR(Walk(file_, path, {.path = path, .key = "."}));
  std::map<std::string, Shape> shapes;
  for (const Stored& each : listing_.stored) {
    if (!each.attribute) shapes[each.key] = each.kind == Kind::kText ? Shape() : each.shape;
  }
  return shapes;
}

// Lists the datasets and the attributes at or below a member of `parent`.
absl::Status PlainFile::Walk(hid_t parent, const std::string& name, Visit visit) {
  if (visit.depth > kMaxGroupDepth) {
    return AtPath(visit.path.substr(0, 60) + "...",
                  BadInput("links form a cycle, or groups nest beyond the limit of ",
                           kMaxGroupDepth, "; remove the link that leads back"));
  }
  if (++listing_.objects > kMaxObjectsPerStep) {
    return BadInput("a step is beyond the limit of ", kMaxObjectsPerStep, " groups and datasets");
  }
  AllowWork();
  const absl::StatusOr<Handle> member = h5::OpenMember(parent, name.c_str());
  if (!member.ok()) {
    Add(visit, std::nullopt, member.status());
    return absl::OkStatus();
  }
  // With its leading slash, a key cannot be one of a step's own.
  if (visit.beside && layout_.holders.contains(visit.path)) visit.key = Full(visit.path);
  if (H5Iget_type(*member) == H5I_DATASET) {
    Add(visit, std::nullopt, DescribeValues(*member));
  } else if (H5Iget_type(*member) == H5I_GROUP) {
    const absl::StatusOr<Members> members = MembersOf(*member);
    if (!members.ok()) return AtPath(visit.path, members.status());
    const char* slash = visit.key.empty() || visit.key == "/" ? "" : "/";
    for (const std::string& child : members->names) {
      Visit next = {absl::StrCat(visit.path, "/", child), absl::StrCat(visit.key, slash, child),
                    visit.beside, visit.sorted || members->sorted, visit.depth + 1};
      if (visit.beside && layout_.paths_of_places.contains(next.path)) continue;
      QP_RETURN_IF_ERROR(Walk(*member, child, std::move(next)));
    }
  }
  return AtPath(visit.path, AddAttributes(*member, visit));
}

absl::Status PlainFile::AddAttributes(hid_t object, const Visit& visit) {
  QP_ASSIGN_OR_RETURN(const std::vector<std::string> names, AttributesOf(object));
  listing_.objects += names.size();
  for (const std::string& name : names) {
    AllowWork();
    QP_ASSIGN_OR_RETURN(const Handle attribute, OpenAttribute(object, name));
    QP_ASSIGN_OR_RETURN(const bool numeric, HoldsNumbers(attribute));
    if (numeric) {
      Add(visit, name, DescribeValues(attribute));
    } else {
      notes_.try_emplace(
          Note::kOtherAttributes,
          absl::StrCat("attributes that are not numbers, such as ", Printable(Full(visit.path)),
                       ":", Printable(name), ", are not read"));
    }
  }
  return absl::OkStatus();
}

// What cannot be read is refused only when it is asked for, as a rule may accept it.
void PlainFile::Add(const Visit& visit, const std::optional<std::string>& attribute,
                    const absl::StatusOr<Stored>& described) {
  Stored stored = described.value_or(Stored{.kind = Kind::kRefused});
  if (attribute) {
    stored.key = absl::StrCat(visit.key, ":", *attribute);
  } else {
    stored.key = visit.key.empty() ? visit.path : visit.key;
  }
  stored.beside = visit.beside;
  stored.sorted = visit.sorted;
  const auto note = [&](Note which, absl::string_view before, absl::string_view after) {
    if (!notes_.contains(which)) notes_[which] = absl::StrCat(before, Printable(stored.key), after);
  };
  if (stored.beside)
    note(Note::kBeside, "what lies beside the steps, such as ", ", comes after the last one");
  if (stored.kind == Kind::kText) note(Note::kText, "texts, such as ", ", are read as bytes");
  if (stored.kind == Kind::kComplex) {
    note(Note::kComplex, "complex numbers, such as ", ", have their two parts in a last axis");
  }
  if (!described.ok()) {
    note(Note::kRefused, "", absl::StrCat(" is not read: ", described.status().message()));
  }
  listing_.sources.push_back({visit.path, attribute, ExplainVersion(described.status())});
  listing_.stored.push_back(std::move(stored));
}

}  // namespace qparity::dump
