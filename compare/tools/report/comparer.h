#pragma once

#include <optional>
#include <vector>

#include "compare/judge/diff/run_folder.h"
#include "compare/judge/pair/pair_judge.h"
#include "compare/storage/dump/digest.h"
#include "compare/tools/calls/listing.h"

namespace qparity::report {

// How a tensor stands at one step, from best to worst. The page reads these letters.
enum class Standing : char {
  kShown = '_',       // it differs, and the check did not compare it
  kFused = 'a',       // a compiler pass did away with it
  kEqual = 'b',       // in every element
  kWithin = 'c',      // its tolerance
  kUnjudged = 'd',    // it differs, and no tolerance is known
  kFollows = 'e',     // it differs in the finding's step, after the finding
  kAccepted = 'f',    // it differs, and a rule accepts that
  kOver = 'g',        // its tolerance
  kMismatched = 'h',  // one side lacks it, or has another shape
  kWrong = 'i',       // the sides agree with each other and not with the referee
};

struct ComparedTensor {
  Entry entry;
  // Empty for a side that lacks it.
  Both<std::optional<Shape>> shapes;
  Both<std::vector<double>> values;
  // See DumpReader::ReadRemainders.
  Both<std::vector<int64_t>> remainders;
  // Empty in plain HDF5, and for our engines.
  Both<std::optional<DType>> types;
  // One for each element if the sides differ and a tolerance is known; else none.
  std::vector<double> bounds;
  Standing standing = Standing::kEqual;
  // The largest of RatioAt.
  double ratio = 0;
  bool is_finding = false;
  // In place of its shapes and values.
  Both<std::optional<Digest>> digests;

  void Take(int side, ExactTensor tensor);
  long double Exact(int side, size_t index) const;
  // An element's error over its tolerance; with no tolerance, its error.
  double RatioAt(size_t index) const;
};

struct ComparedStep {
  StepContext context;
  // Empty where the tensors are matched by name.
  Both<StepRecord> records;
  std::vector<ComparedTensor> tensors;
  // Whether it holds every tensor of the graph.
  bool whole = false;
  // Null unless a check from Python has stored the step's calls.
  std::shared_ptr<const calls::Listing> listing;
};

// Measures every tensor of a step by the tolerances of Diff, which stops at the first that fails.
class Comparer {
 public:
  // `run` must outlive it.
  explicit Comparer(const RunFolder& run);

  // The steps that either dump holds, rising.
  std::vector<StepContext> Steps() const;
  // Null if the dumps share no graph.
  const PairJudge* judge() const { return judge_ ? &*judge_ : nullptr; }

  absl::StatusOr<ComparedStep> Stored(const StepContext& context) const;
  // Needs the graph.
  ComparedStep Replayed(Both<StepRecord> records) const;

 private:
  bool Holds(int side, int64_t step) const;
  ComparedStep ByGraph(Both<StepRecord> records, bool has_bounds) const;
  absl::StatusOr<ComparedStep> ByName(const StepContext& context) const;
  ComparedTensor FromRecords(const Entry& entry, const Both<StepRecord>& records, bool has_bounds,
                             const Both<ExactTensors>& wide = {}) const;
  absl::Status AddUncompared(ComparedStep& step) const;
  absl::Status AddWrongCall(ComparedStep& step) const;
  void AddProbe(const Both<StepRecord>& probes, ComparedStep& step) const;
  void MarkFinding(ComparedStep& step) const;

  const RunFolder& run_;
  std::optional<PairJudge> judge_;
};

}  // namespace qparity::report
