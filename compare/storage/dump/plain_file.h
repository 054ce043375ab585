#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compare/storage/dump/dump.h"
#include "compare/storage/dump/h5.h"
#include "compare/storage/dump/plain_dataset.h"
#include "compare/storage/dump/plain_steps.h"

namespace qparity::dump {

// Sees steps and tensors in an HDF5 file that somebody else wrote. It runs in a Worker.
class PlainFile {
 public:
  // AlreadyExists if the file has a journal after all.
  absl::Status Open(const std::filesystem::path& path);
  // Gives them rising. For `top_groups`, see DumpReader::TakeTopGroupsAsSteps.
  absl::StatusOr<std::vector<int64_t>> FindSteps(bool top_groups);

  // `step` is one that FindSteps gave.
  absl::StatusOr<std::vector<DumpReader::Stored>> List(int64_t step);
  // A tensor of the step that was listed last, by its place in the list.
  absl::StatusOr<PlainValues> Read(size_t position);

  std::vector<std::string> Notes() const;

 private:
  // An object, and what the way to it says of the tensors there.
  struct Visit {
    std::string path;
    std::string key;
    bool beside = false;
    bool sorted = false;
    int depth = 0;
  };
  struct Source {
    std::string path;
    std::optional<std::string> attribute;
    absl::Status refusal;
  };
  struct Listing {
    std::vector<DumpReader::Stored> stored;
    std::vector<Source> sources;
    size_t objects = 0;
  };
  // Each is given once, for the first tensor that it holds for.
  enum class Note { kBeside, kText, kComplex, kOtherAttributes, kRefused, kRounded, kFillRows };

  absl::StatusOr<std::map<std::string, Shape>> ShapesAt(const std::string& path);
  absl::Status Walk(hid_t parent, const std::string& name, Visit visit);
  absl::Status AddAttributes(hid_t object, const Visit& visit);
  void Add(const Visit& visit, const std::optional<std::string>& attribute,
           const absl::StatusOr<DumpReader::Stored>& described);

  h5::Handle file_;
  StepLayout layout_;
  Listing listing_;
  std::map<Note, std::string> notes_;
};

}  // namespace qparity::dump
