#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "compare/dump/dump.h"
#include "compare/dump/h5.h"

namespace qparity::dump {

// Sees steps and tensors in an HDF5 file that somebody else wrote. It runs in a Worker.
class PlainFile {
 public:
  // Gives the steps, rising. AlreadyExists if the file has a journal after all.
  absl::StatusOr<std::vector<int64_t>> Open(const std::filesystem::path& path);

  // `step` is one that Open gave.
  absl::StatusOr<std::vector<DumpReader::Stored>> List(int64_t step);
  // A tensor of the step that was listed last, by its place in the list.
  absl::StatusOr<std::vector<double>> Read(size_t position);

  std::vector<std::string> Notes() const;

 private:
  struct Listing {
    std::vector<DumpReader::Stored> stored;
    std::vector<std::string> paths;
    size_t objects = 0;
  };

  absl::Status Walk(hid_t parent, const std::string& name, const std::string& path,
                    size_t key_begin, int depth);

  h5::Handle file_;
  // The root's members: the step groups, and the rest.
  std::map<int64_t, std::string> groups_;
  std::vector<std::string> loose_;
  // The first path met of each kind.
  std::string with_text_;
  std::string with_attributes_;
  Listing listing_;
};

}  // namespace qparity::dump
