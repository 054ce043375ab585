#include "compare/storage/dump/views.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "compare/storage/dump/suffixes.h"
#include "compare/storage/dump/view_builder.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::dump {
namespace {

using h5::Check;
using h5::Handle;
using h5::Own;
using Placement = ViewBuilder::Placement;

// HDF5 takes about a kilobyte for each step of a view that is being made. So a longer run gets a
// view for each segment of this many steps, and its named views join those.
constexpr size_t kStepsPerSegment = 1024;
// A segment's index is read once for each batch of this many keys.
constexpr size_t kKeysPerBatch = 1024;
constexpr size_t kMaxDepth = 32;

bool IsPath(absl::string_view key) {
  const std::vector<absl::string_view> names = absl::StrSplit(key, '/');
  return key[0] != '@' && !absl::StrContains(key, '\0') && names.size() <= kMaxDepth &&
         std::none_of(names.begin(), names.end(),
                      [](absl::string_view name) { return name.empty() || name == "."; });
}

// A key is its own path, unless HDF5 would read it otherwise or other keys need it as a group.
std::vector<std::string> ViewPaths(const std::vector<Contents::Key>& keys) {
  absl::flat_hash_set<absl::string_view> groups;
  for (const Contents::Key& key : keys) {
    if (!IsPath(key.name)) continue;
    for (size_t end = 0; end < key.name.size(); ++end) {
      if (key.name[end] == '/') groups.emplace(key.name.data(), end);
    }
  }
  std::vector<std::string> paths;
  for (const Contents::Key& key : keys) {
    if (IsPath(key.name) && !groups.contains(key.name)) {
      paths.push_back(key.name);
      continue;
    }
    const std::string escaped = absl::StrReplaceAll(
        key.name, {{"%", "%25"}, {"/", "%2F"}, {absl::string_view("\0", 1), "%00"}});
    paths.push_back(absl::StrCat("@escaped/", escaped == "." ? "%2E" : escaped));
  }
  return paths;
}

absl::Status AddColumn(hid_t file, const char* name, hid_t type, hsize_t rows, const void* values) {
  QP_ASSIGN_OR_RETURN(const Handle space, Own(H5Screate_simple(1, &rows, nullptr), kAddView));
  QP_ASSIGN_OR_RETURN(
      const Handle column,
      Own(H5Dcreate2(file, name, type, space, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT), kAddView));
  if (rows == 0) return absl::OkStatus();
  return Check(H5Dwrite(column, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values), kAddView);
}

absl::Status AddRowLabels(hid_t file, const std::vector<Contents::Step>& steps) {
  constexpr size_t kModeWidth = 5;
  std::vector<int64_t> numbers;
  std::string modes;
  for (const Contents::Step& step : steps) {
    numbers.push_back(step.context.step);
    modes.append(ModeName(step.context.mode)).resize(numbers.size() * kModeWidth);
  }
  const h5::Lock lock;
  QP_ASSIGN_OR_RETURN(const Handle text, Own(H5Tcopy(H5T_C_S1), kAddView));
  QP_RETURN_IF_ERROR(Check(H5Tset_size(text, kModeWidth), kAddView));
  QP_RETURN_IF_ERROR(Check(H5Tset_strpad(text, H5T_STR_NULLPAD), kAddView));
  QP_RETURN_IF_ERROR(AddColumn(file, "@steps", H5T_STD_I64LE, steps.size(), numbers.data()));
  return AddColumn(file, "@modes", text, steps.size(), modes.data());
}

// HDF5 keeps a view's mappings in its cache, and counts only the few bytes of its header.
absl::Status ShrinkCache(hid_t file) {
  const h5::Lock lock;
  H5AC_cache_config_t cache = {.version = H5AC__CURR_CACHE_CONFIG_VERSION};
  QP_RETURN_IF_ERROR(Check(H5Fget_mdc_config(file, &cache), kAddView));
  cache.set_initial_size = true;
  cache.initial_size = cache.min_size = cache.max_size = 64 << 10;
  return Check(H5Fset_mdc_config(file, &cache), kAddView);
}

class Views {
 public:
  Views(hid_t file, Journal& journal, const Contents& contents, const DiskFile& disk)
      : file_(file),
        journal_(journal),
        contents_(contents),
        disk_(disk),
        paths_(ViewPaths(contents.keys)),
        segments_of_(paths_.size()) {}

  absl::Status Add() {
    for (size_t segment = 0; segment * kStepsPerSegment < contents_.steps.size(); ++segment) {
      for (size_t first_key = 0; first_key < paths_.size(); first_key += kKeysPerBatch) {
        QP_RETURN_IF_ERROR(AddBatch(segment, first_key));
      }
      for (const Contents::Step& step : StepsOf(segment)) index_begin_ += step.tensors;
    }
    for (size_t key = 0; key < paths_.size() && segmented(); ++key) {
      QP_RETURN_IF_ERROR(Join(key));
    }
    return absl::OkStatus();
  }

 private:
  struct Batch {
    std::vector<Shape> shapes;
    std::vector<std::vector<Placement>> by_key;
  };

  bool segmented() const { return contents_.steps.size() > kStepsPerSegment; }

  absl::Span<const Contents::Step> StepsOf(size_t segment) const {
    return absl::MakeSpan(contents_.steps).subspan(segment * kStepsPerSegment, kStepsPerSegment);
  }

  static std::string SegmentPath(size_t segment, size_t key) {
    return absl::StrCat("/@segments/", segment, "/", key);
  }

  absl::StatusOr<Batch> ReadBatch(size_t segment, size_t first_key) {
    Batch batch;
    batch.by_key.resize(std::min(kKeysPerBatch, paths_.size() - first_key));
    std::vector<IndexRow> rows;
    uint64_t begin = index_begin_;
    for (uint32_t step = 0; step < StepsOf(segment).size(); ++step) {
      rows.resize(StepsOf(segment)[step].tensors);
      QP_RETURN_IF_ERROR(journal_.index.Read(begin, rows.size(), rows.data()));
      begin += rows.size();
      for (const IndexRow& row : rows) {
        if (row.key - first_key >= batch.by_key.size() || row.rank > kMaxRank ||
            static_cast<size_t>(row.type) >= kDTypeCount) {
          continue;
        }
        std::vector<Placement>& tensors = batch.by_key[row.key - first_key];
        const auto sizes = absl::MakeSpan(row.sizes).first(row.rank);
        const DType carrier = CarrierOf(row.type);
        if (!tensors.empty() && absl::c_equal(batch.shapes[tensors.back().shape], sizes)) {
          tensors.push_back({step, tensors.back().shape, row.offset, carrier});
        } else if (!absl::c_linear_search(sizes, 0U)) {
          tensors.push_back(
              {step, static_cast<uint32_t>(batch.shapes.size()), row.offset, carrier});
          batch.shapes.push_back(row.shape());
        }
      }
    }
    return batch;
  }

  absl::Status AddBatch(size_t segment, size_t first_key) {
    QP_ASSIGN_OR_RETURN(const Batch batch, ReadBatch(segment, first_key));
    for (size_t key = first_key; key < first_key + batch.by_key.size(); ++key) {
      const std::vector<Placement>& tensors = batch.by_key[key - first_key];
      if (segmented() && tensors.empty()) continue;
      segments_of_[key].push_back(segment);
      QP_RETURN_IF_ERROR(Make(
          key, segmented() ? SegmentPath(segment, key) : paths_[key], StepsOf(segment).size(),
          [&](ViewBuilder& view) { return view.AddTensors(journal_, batch.shapes, tensors); }));
    }
    return absl::OkStatus();
  }

  absl::Status Join(size_t key) {
    return Make(key, paths_[key], contents_.steps.size(), [&](ViewBuilder& view) {
      for (const size_t segment : segments_of_[key]) {
        QP_RETURN_IF_ERROR(view.AddView(SegmentPath(segment, key), segment * kStepsPerSegment,
                                        StepsOf(segment).size()));
      }
      return absl::OkStatus();
    });
  }

  template <typename Fill>
  absl::Status Make(size_t key, const std::string& path, size_t rows, const Fill& fill) {
    const Contents::Key& about = contents_.keys[key];
    if (IsCallValue(about.name)) return absl::OkStatus();
    auto elements = static_cast<double>(contents_.steps.size());
    for (const int64_t size : about.largest) elements *= static_cast<double>(size);
    // Shapes so unlike that HDF5 cannot count the elements of a block around them all.
    if (elements > 0x1p60) return absl::OkStatus();
    const h5::Lock lock;
    absl::StatusOr<ViewBuilder> view = ViewBuilder::Begin(rows, about.largest, about.type);
    absl::Status status = view.ok() ? fill(*view) : view.status();
    if (status.ok()) status = view->Create(file_, path);
    QP_RETURN_IF_ERROR(disk_.status());
    return At(Printable(about.name), status);
  }

  hid_t file_;
  Journal& journal_;
  const Contents& contents_;
  const DiskFile& disk_;
  const std::vector<std::string> paths_;
  // By key: the segments in which it has values.
  std::vector<std::vector<size_t>> segments_of_;
  // Of the segment in hand.
  uint64_t index_begin_ = 0;
};

}  // namespace

void Enclose(const Shape& shape, Shape& largest) {
  if (shape.size() > largest.size())
    largest.insert(largest.begin(), shape.size() - largest.size(), 1);
  const size_t gained = largest.size() - shape.size();
  for (size_t axis = 0; axis < largest.size(); ++axis) {
    largest[axis] = std::max<int64_t>(largest[axis], axis < gained ? 1 : shape[axis - gained]);
  }
}

absl::Status AddViews(hid_t file, Journal& journal, const Contents& contents,
                      const DiskFile& disk) {
  QP_RETURN_IF_ERROR(ShrinkCache(file));
  QP_RETURN_IF_ERROR(AddRowLabels(file, contents.steps));
  return Views(file, journal, contents, disk).Add();
}

}  // namespace qparity::dump
