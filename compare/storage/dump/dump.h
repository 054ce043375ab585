#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "compare/storage/dump/dtype.h"
#include "qparity/model.h"

namespace qparity {

// Empty if there is no such property.
inline std::string TextOf(const DumpProperties& properties, std::string_view name) {
  const auto found = properties.find(name);
  return found == properties.end() ? "" : found->second;
}

// The property that makes a dump a checkpoint.
inline constexpr char kCheckpointProperty[] = "checkpoint_version";

// A tensor to be written, which stays its owner's.
struct KeyedView {
  std::string key;
  TypedView value;
  // For a float that came of arithmetic in a coarser type than its own: that type's epsilon.
  double coarser_epsilon = 0;
};

// A kill-safe file must have a place for each type from the start, and that takes time and room.
enum class DumpTypes { kFloat32, kAny };

// Appends steps to a dump. A step that Append accepted survives a kill at any later moment.
// Steps are not synced, which would cost more than a small model's step. A kill can leave a hidden
// .qparity-draft-* or .qparity-NUMBER-* behind, which can be removed.
class DumpWriter {
 public:
  // Fails, and changes nothing, where Create would refuse what is at `path`.
  static absl::Status CheckTarget(const std::filesystem::path& path);
  // Replaces a dump at `path`. Refuses any other file, a checkpoint, and a dump that is being
  // written or is in a newer format.
  static absl::StatusOr<std::unique_ptr<DumpWriter>> Create(const std::filesystem::path& path,
                                                            const DumpProperties& properties,
                                                            DumpTypes types = DumpTypes::kFloat32);
  // Without Close, the dump stays readable and counts as cut off.
  virtual ~DumpWriter() = default;

  // Steps must rise. Keys, shapes and types may change from step to step, and their order is kept.
  // After one failure every call fails, and the steps before it are kept.
  virtual absl::Status Append(const StepContext& context,
                              const std::vector<KeyedView>& tensors) = 0;

  // For what is known only at the end, such as the verdict. Close stores them.
  virtual void AddProperties(const DumpProperties& last) = 0;

  // Marks the run as ended and adds the named views.
  virtual absl::Status Close() = 0;
};

// Reads a dump of ours, finished or not, or plain HDF5. Damage is an error that names the step
// and the tensor.
class DumpReader {
 public:
  static absl::StatusOr<std::unique_ptr<DumpReader>> Open(const std::filesystem::path& path);
  virtual ~DumpReader() = default;

  // Written by something other than qparity. It has no properties, and every step trains.
  virtual bool plain() const = 0;
  // In dump format 1, which rounded every tensor to float32.
  virtual bool rounded() const { return false; }
  // False if the writer was killed or is still running.
  virtual bool finished() const = 0;
  virtual const DumpProperties& properties() const = 0;
  // What a user should know about the way plain HDF5 was read, over what was read so far.
  virtual std::vector<std::string> notes() const { return {}; }

  // The committed steps, rising.
  virtual const std::vector<StepContext>& steps() const = 0;
  bool Holds(int64_t step) const {
    return std::ranges::binary_search(steps(), step, {}, &StepContext::step);
  }

  // These take a step's number, not its position in steps().
  struct Stored {
    std::string key;
    Shape shape;
    // Of its type, or of a coarser one that it was computed in; 0 for integers and flags.
    double epsilon = 0x1p-23;
    // Empty in plain HDF5.
    std::optional<DType> type;

    bool wide() const { return type && IsWide(*type); }

    // The rest sets apart what only plain HDF5 holds.
    enum class Kind {
      kNumbers,
      kText,     // its bytes, to which no tolerance applies
      kComplex,  // the last axis holds the two parts
      kShorts,   // integers of 16 bits, which may be the bits of bfloat16
      kOpaque,   // pairs of bytes, which can only be read as bfloat16
      kRefused,  // it has no shape, and reading it says why
    };
    Kind kind = Kind::kNumbers;
    bool attribute = false;
    // It lies beside the steps, and is listed at the end of the last one.
    bool beside = false;
    // The file keeps no order of writing for it, so its name gave it its place.
    bool sorted = false;

    bool operator==(const Stored&) const = default;
  };
  // In the order of writing.
  virtual absl::StatusOr<std::vector<Stored>> List(int64_t step) = 0;
  // These two round to float32.
  virtual absl::StatusOr<StepRecord> Read(int64_t step) = 0;
  // NotFound if the step lacks it.
  virtual absl::StatusOr<Tensor> Read(int64_t step, absl::string_view key) = 0;
  // Without the rounding to float32.
  virtual absl::StatusOr<std::vector<double>> ReadExact(int64_t step, absl::string_view key) = 0;
  // What ReadExact's rounding took from each integer beyond 2^53. Empty if it took nothing.
  virtual absl::StatusOr<std::vector<int64_t>> ReadRemainders(int64_t step,
                                                              absl::string_view key) = 0;
  // The tensors of a dump of ours that Read may have rounded.
  virtual absl::StatusOr<ExactTensors> ReadWide(int64_t /*step*/) { return ExactTensors(); }

  // These change how plain HDF5 is read from then on, and do nothing to a dump of ours.
  // For the tensors of kShorts and kOpaque whose keys match.
  virtual void ReadAsBfloat16(const std::vector<std::string>& /*patterns*/) {}
  // The root's numbered groups are the steps, whatever they hold, and nothing else is.
  virtual absl::Status TakeTopGroupsAsSteps() { return absl::OkStatus(); }
};

}  // namespace qparity
