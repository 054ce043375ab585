#include "compare/storage/dump/view_builder.h"

#include <limits>

#include "compare/storage/dump/hdf5_types.h"
#include "qparity/core.h"

namespace qparity::dump {
namespace {

using h5::Check;
using h5::Handle;
using h5::Own;
using Placement = ViewBuilder::Placement;

// HDF5 is slow with many mappings, and quadratic in the size of an irregular one.
constexpr size_t kTensorsPerMapping = 32;
// The 1.10 format has 32 bits for the places in an irregular selection.
constexpr uint64_t kIrregularLimit = std::numeric_limits<uint32_t>::max();

// How many tensors at the front are alike and evenly spaced, so that one hyperslab takes them.
size_t RunLength(const Stream& values, absl::Span<const Placement> tensors) {
  const size_t part = values.PartOf(tensors[0].offset);
  size_t length = 1;
  for (; length < tensors.size(); ++length) {
    const Placement& last = tensors[length - 1];
    const Placement& next = tensors[length];
    if (next.shape != last.shape || next.carrier != last.carrier ||
        values.PartOf(next.offset) != part ||
        next.row - last.row != tensors[1].row - tensors[0].row ||
        next.offset - last.offset != tensors[1].offset - tensors[0].offset) {
      break;
    }
  }
  return length;
}

}  // namespace

absl::StatusOr<ViewBuilder> ViewBuilder::Begin(uint64_t rows, const Shape& row_shape, DType type) {
  ViewBuilder builder;
  Extent& extent = builder.extent_;
  extent = {rows};
  extent.insert(extent.end(), row_shape.begin(), row_shape.end());
  QP_ASSIGN_OR_RETURN(builder.view_,
                      Own(H5Screate_simple(extent.size(), extent.data(), nullptr), kAddView));
  QP_ASSIGN_OR_RETURN(builder.creation_, Own(H5Pcreate(H5P_DATASET_CREATE), kAddView));
  builder.type_ = Hdf5TypeOf(type);
  if (EpsilonOf(type) == 0) return builder;
  const float absent = std::numeric_limits<float>::quiet_NaN();
  QP_RETURN_IF_ERROR(
      Check(H5Pset_fill_value(builder.creation_, H5T_NATIVE_FLOAT, &absent), kAddView));
  return builder;
}

absl::Status ViewBuilder::AddTensors(const Journal& journal, const std::vector<Shape>& shapes,
                                     absl::Span<const Placement> tensors) {
  while (!tensors.empty()) {
    const Stream& values = journal.values.at(tensors[0].carrier);
    const size_t length = RunLength(values, tensors);
    QP_RETURN_IF_ERROR(AddRun(values, shapes[tensors[0].shape], tensors.first(length)));
    tensors.remove_prefix(length);
  }
  return EndMapping();
}

absl::Status ViewBuilder::AddView(const std::string& path, uint64_t first_row, uint64_t rows) {
  Extent start(extent_.size(), 0);
  const Extent count(extent_.size(), 1);
  Extent block = extent_;
  start[0] = first_row;
  block[0] = rows;
  QP_ASSIGN_OR_RETURN(source_,
                      Own(H5Screate_simple(block.size(), block.data(), nullptr), kAddView));
  QP_RETURN_IF_ERROR(Check(
      H5Sselect_hyperslab(view_, H5S_SELECT_SET, start.data(), nullptr, count.data(), block.data()),
      kAddView));
  return Map(path);
}

absl::Status ViewBuilder::Create(hid_t file, const std::string& path) {
  QP_ASSIGN_OR_RETURN(const Handle links, Own(H5Pcreate(H5P_LINK_CREATE), kAddView));
  QP_RETURN_IF_ERROR(Check(H5Pset_create_intermediate_group(links, 1), kAddView));
  QP_RETURN_IF_ERROR(Check(H5Pset_char_encoding(links, H5T_CSET_UTF8), kAddView));
  return Own(H5Dcreate2(file, path.c_str(), type_, view_, links, creation_, H5P_DEFAULT), kAddView)
      .status();
}

// Rows and offsets both rise, so the two selections list their elements in the same order.
absl::Status ViewBuilder::AddRun(const Stream& values, const Shape& shape,
                                 absl::Span<const Placement> run) {
  const size_t part = values.PartOf(run[0].offset);
  const uint64_t begin = values.parts()[part].begin;
  const hsize_t size = ElementCount(shape);
  if (run[0].carrier != carrier_ || part != part_ || mapped_ + run.size() > kTensorsPerMapping ||
      run.back().offset - begin + size > kIrregularLimit) {
    QP_RETURN_IF_ERROR(EndMapping());
  }
  if (mapped_ == 0) {
    carrier_ = run[0].carrier;
    part_ = part;
    const hsize_t length = values.parts()[part].size;
    QP_ASSIGN_OR_RETURN(source_, Own(H5Screate_simple(1, &length, nullptr), kAddView));
  }
  const H5S_seloper_t join = mapped_ == 0 ? H5S_SELECT_SET : H5S_SELECT_OR;
  mapped_ += run.size();

  Extent start(extent_.size(), 0);
  Extent count(extent_.size(), 1);
  Extent block(extent_.size() - shape.size(), 1);
  block.insert(block.end(), shape.begin(), shape.end());
  Extent stride = block;
  start[0] = run[0].row;
  count[0] = run.size();
  if (run.size() > 1) stride[0] = run[1].row - run[0].row;
  QP_RETURN_IF_ERROR(Check(
      H5Sselect_hyperslab(view_, join, start.data(), stride.data(), count.data(), block.data()),
      kAddView));
  const hsize_t offset = run[0].offset - begin;
  const hsize_t spacing = run.size() > 1 ? run[1].offset - run[0].offset : size;
  return Check(H5Sselect_hyperslab(source_, join, &offset, &spacing, count.data(), &size),
               kAddView);
}

absl::Status ViewBuilder::EndMapping() {
  if (std::exchange(mapped_, 0) == 0) return absl::OkStatus();
  return Map(absl::StrCat("/", kJournalGroup, "/", StreamName(carrier_), "/", part_));
}

absl::Status ViewBuilder::Map(const std::string& source_path) {
  // "." is this file under whatever name it has.
  return Check(H5Pset_virtual(creation_, view_, ".", source_path.c_str(), source_), kAddView);
}

}  // namespace qparity::dump
