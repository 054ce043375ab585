#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "compare/judge/diff/opened_dump.h"

// What a check from Python has stored of a step's calls; dump/suffixes.h gives the format.
namespace qparity::calls {

inline constexpr int kNone = -1;

struct Call {
  CallSite site;
  std::string layer;
  // "%7 = aten.mul(%6, 0.5)"
  std::string text;
  // An index into Program::files, and a line of that file.
  int file = kNone;
  int line = 0;
  // It is an op of a static or compiled graph.
  bool in_graph = false;
  // The arguments that are no tensors.
  std::map<std::string, std::string> settings;
};

struct SourceFile {
  std::string name;
  // Those around the lines that made a call.
  std::map<int, std::string> lines;
};

// One side's step.
struct Program {
  std::vector<Call> calls;
  std::vector<SourceFile> files;
  // The generated code, by a kernel's name.
  std::map<std::string, std::string> kernels;
};

// The key that a tensor has in each dump. It is empty for a side that lacks the tensor.
using StoredAs = Both<std::string>;

// A call on one side or on both, or a tensor that the check compared.
struct Stop {
  Entry entry;
  // As the debugger names it: "round", "backward".
  std::string stage;
  bool is_call = false;
  // Within a quantizer or a fused kernel.
  bool inside = false;
  // Indices into each side's calls. For a tensor, those that made it.
  Both<int> calls = {kNone, kNone};
  // For a call: its result, and the same in float64 from the same operands.
  StoredAs values;
  StoredAs expected;
  std::map<std::string, StoredAs> operands;
  std::vector<std::string> notes;
  // An index into Listing::findings.
  int finding = kNone;
  // Inside a quantizer: its lowest and highest level, and the share of its input beyond them.
  std::optional<std::pair<double, double>> levels;
  double clipped = 0;
};

// From a finding's worst element back to the call that is to blame.
struct Trail {
  std::string title;
  LabelledLines lines;
};

struct QuantizerFigures {
  // The share of the input that lies beyond the quantizer's range.
  std::optional<double> saturation;
  // The root mean square of output - input, and that of the input.
  std::optional<double> error;
  double signal = 0;
};

// Each figure is empty where the step lacks what it takes.
struct Quantizer {
  std::string layer;
  std::string kind;
  Both<QuantizerFigures> sides;
};

struct Listing {
  // Null for a side that has none there.
  const Call* CallAt(const Stop& stop, int side) const;

  Both<Program> sides;
  // In running order.
  std::vector<Stop> stops;
  // Further names of stored tensors, such as "fc1/input".
  std::map<std::string, StoredAs> names;
  // There is a trail for each.
  std::vector<Finding> findings;
  std::vector<Trail> trails;
  std::vector<Quantizer> quantizers;
};

// Null if the step has none, or if the dumps are not of one run.
absl::StatusOr<std::shared_ptr<const Listing>> ReadListing(const Both<OpenedDump>& dumps,
                                                           int64_t step);

// Each module's path and class, in running order. Empty if the step does not say.
absl::StatusOr<LabelledLines> ReadModules(const OpenedDump& dump, int64_t step);

// The script that the check has reduced its finding to.
struct Repro {
  // Empty if there is none, and `note` then says why.
  std::string script;
  bool holds_data = false;
  std::string size;
  std::string note;
};

// NotFound if the step has no word on it.
absl::StatusOr<Repro> ReadRepro(const OpenedDump& dump, int64_t step);

}  // namespace qparity::calls
