#pragma once

#include <string>
#include <vector>

#include "absl/types/span.h"
#include "compare/storage/dump/format.h"
#include "qparity/core.h"

namespace qparity::dump {

// What an error says that it could not do.
inline constexpr char kAddView[] = "add a view";

// Collects the mappings of one virtual dataset, which is NaN where none reaches, or 0 if its type
// has no NaN. Its user holds the h5::Lock.
class ViewBuilder {
 public:
  // One tensor: its row in the view, the number of its shape, and its place in the journal.
  struct Placement {
    uint32_t row;
    uint32_t shape;
    uint64_t offset;
    DType carrier;
  };

  static absl::StatusOr<ViewBuilder> Begin(uint64_t rows, const Shape& row_shape, DType type);

  // Their rows must rise, and none may be empty.
  absl::Status AddTensors(const Journal& journal, const std::vector<Shape>& shapes,
                          absl::Span<const Placement> tensors);
  // Shows all of the view at `path`, whose rows have the same shape, from `first_row` on.
  absl::Status AddView(const std::string& path, uint64_t first_row, uint64_t rows);

  // Makes the groups on the way.
  absl::Status Create(hid_t file, const std::string& path);

 private:
  using Extent = absl::InlinedVector<hsize_t, kMaxRank + 1>;

  absl::Status AddRun(const Stream& values, const Shape& shape, absl::Span<const Placement> run);
  absl::Status EndMapping();
  absl::Status Map(const std::string& source_path);

  Extent extent_;
  h5::Handle type_;
  h5::Handle creation_;
  // The mapping in the making: `mapped_` tensors from one part of one stream.
  h5::Handle view_;
  h5::Handle source_;
  DType carrier_ = DType::kFloat32;
  size_t part_ = 0;
  size_t mapped_ = 0;
};

}  // namespace qparity::dump
