#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "compare/record/step_record.h"

namespace qparity {

// Texts that describe a run, by name: the side, the graph, the scenario, where it ran.
using DumpProperties = std::map<std::string, std::string, std::less<>>;

// The property that makes a dump a checkpoint.
inline constexpr char kCheckpointProperty[] = "checkpoint_version";

// A tensor to be written, which stays its owner's.
struct KeyedView {
  std::string key;
  ConstView value;
  // Of the type that it had before it became float32: 0 for integers and flags.
  double epsilon = 0x1p-23;
};

// Appends steps to a dump. A step that Append accepted survives a kill at any later moment.
class DumpWriter {
 public:
  // Fails, and changes nothing, where Create would refuse what is at `path`.
  static absl::Status CheckTarget(const std::filesystem::path& path);
  // Replaces a dump at `path`. Refuses any other file, a checkpoint, and a dump that is being
  // written.
  static absl::StatusOr<std::unique_ptr<DumpWriter>> Create(const std::filesystem::path& path,
                                                            const DumpProperties& properties);
  // Without Close, the dump stays readable and counts as cut off.
  virtual ~DumpWriter() = default;

  // Steps must rise. Keys and shapes may change from step to step, and their order is kept.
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
  // False if the writer was killed or is still running.
  virtual bool finished() const = 0;
  virtual const DumpProperties& properties() const = 0;
  // What a user should know about the way plain HDF5 was read, over the steps listed so far.
  virtual std::vector<std::string> notes() const { return {}; }

  // The committed steps, rising.
  virtual const std::vector<StepContext>& steps() const = 0;

  // These take a step's number, not its position in steps().
  struct Stored {
    std::string key;
    Shape shape;
    // Of the type that it had when it was written: 0 for integers and flags.
    double epsilon = 0x1p-23;
    // The bytes of a text in plain HDF5, to which no tolerance applies.
    bool text = false;
  };
  // In the order of writing.
  virtual absl::StatusOr<std::vector<Stored>> List(int64_t step) = 0;
  virtual absl::StatusOr<StepRecord> Read(int64_t step) = 0;
  // NotFound if the step lacks it.
  virtual absl::StatusOr<Tensor> Read(int64_t step, absl::string_view key) = 0;
  // Without the rounding to float32, for plain HDF5 that holds float64 or large integers.
  virtual absl::StatusOr<std::vector<double>> ReadExact(int64_t step, absl::string_view key) = 0;
};

}  // namespace qparity
