// The static engine, and the program that its passes work on; see docs/cpp.md.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "qparity/kernels.h"
#include "qparity/model.h"

// ---- Elementwise formulas ----

namespace qparity::compiled {

enum class Function {
  kOperand,
  kConstant,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kSqrt,
  kExp,
  kLog,
  kTanh,
  kSigmoid,
  kErf,
  kRelu,
  kLeakyRelu,  // (x, slope)
  kClip,       // (x, min, max)
  kHardSwish,
  kLess,    // 1 if a < b, else 0
  kAtMost,  // 1 if a <= b, else 0
  kSelect,  // (condition, if not 0, if 0)
};

int Arity(Function function);

struct Term {
  Function function = Function::kConstant;
  // Indices of earlier terms. For kOperand, the first is the operand's position.
  std::array<int, 3> arguments = {0, 0, 0};
  float constant = 0;
};

// A formula that gives one element from the matching element of each operand.
struct Expression {
  // The last one is the result.
  std::vector<Term> terms;

  bool empty() const { return terms.empty(); }
  // The index of `term`, which is appended unless it is there already.
  int Intern(const Term& term);
  int InternOperand(int position) { return Intern({Function::kOperand, {position, 0, 0}}); }
  // Appends `other`, whose operand i is this one's term operands[i]. Gives its result's index.
  int Splice(const Expression& other, absl::Span<const int> operands);
};

// "relu(%3 + %4)", given the names of the operands.
std::string ExpressionText(const Expression& expression, absl::Span<const std::string> operands);

}  // namespace qparity::compiled

// ---- Instructions ----

// What an instruction can do. Each comment gives (inputs) -> outputs. The shapes of the outputs
// stand in the program, not in the primitive.
namespace qparity::compiled::prim {

// () -> the batch's tensor.
struct ReadBatch {
  std::string key;
};

// () -> the variable or optimizer slot as the step found it.
struct ReadState {
  std::string key;
};

// (value) -> (). Takes effect when the whole step has succeeded.
struct WriteState {
  std::string key;
};

// (operands, each of which broadcasts to y) -> y.
struct Map {
  Expression expression;
};

// (x) -> the same elements under another shape: a copy, or with `alias` the same memory.
struct Reshape {
  bool alias = false;
};

// One of the three products of a convolution y = x * w, named by what it gives.
//
// An epilogue, here and in MatMul, is then applied in place. Its operand 0 is the product, and its
// further operands are the instruction's inputs after the first two.
struct Conv {
  enum class Gives {
    kOutput,  // (x, w) -> y
    kInput,   // (y, w) -> x
    kWeight,  // (x, y) -> w
  };
  Gives gives = Gives::kOutput;
  ConvGeometry geometry;
  Expression epilogue;
};

// (a, b) -> c.
struct MatMul {
  bool transpose_a = false;
  bool transpose_b = false;
  // Reads each of the three as one matrix, all axes but the last being its rows.
  bool flat = false;
  Expression epilogue;
};

// (x) -> its sums over the axes along which y broadcasts to x.
struct Sum {};

// (x) -> its largest values along an axis, which keeps size 1. It passes no gradient, as it only
// serves to shift exponents.
struct Max {
  int64_t axis = 0;
};

// (x) -> y, whose axis i is x's axis order[i].
struct Permute {
  Shape order;
};

// (pieces) -> y.
struct Concat {
  int64_t axis = 0;
};

// (x) -> as many slices as y holds.
struct Slice {
  int64_t axis = 0;
  int64_t start = 0;
};

struct Pooling {
  enum class Kind { kMax, kAverage, kAverageWithoutPadding };
  Kind kind = Kind::kMax;
  kernels::PoolWindow window;
};

// (x) -> y.
struct Pool : Pooling {};

// (dy) -> dx; for a max pool (dy, x) -> dx, as it finds the winners again.
struct PoolGradient : Pooling {};

// (indices) -> (). Fails the step unless each is a whole number from 0 to below `limit`.
struct CheckIndices {
  int64_t limit = 0;
  // "label" or "id"
  std::string noun;
};

// (table, indices) -> for each index that row of the table; or with `within_rows`, that element
// of the row that has the index's own position.
struct Gather {
  bool within_rows = false;
};

// (dy, indices) -> a table of zeros, with dy added where Gather would have read.
struct Scatter {
  bool within_rows = false;
};

// () -> 1 for each element that this step keeps, and 0 for the others.
struct DropoutMask {
  std::string stream;
  double rate = 0;
};

// One call of a quantizer. Its operands are x, the buffers, then the parameters.
struct QuantizerUse {
  QuantizerPtr quantizer;
  Role role = Role::kOutput;
  Mode mode = Mode::kTrain;
  int buffers = 0;
  int parameters = 0;
};

// (operands) -> the buffers after the call.
struct Observe : QuantizerUse {};

// (operands) -> y.
struct Quantize : QuantizerUse {};

// (operands, dy) -> dx, then the gradient of each parameter.
struct QuantizerGradient : QuantizerUse {};

// One call of a hook. It is there for its effect too, so no pass may drop, repeat or merge it.
struct HookUse {
  HookPtr hook;
  std::string name;
  Mode mode = Mode::kTrain;
};

// (x, calls) -> calls + 1, y.
struct CallHook : HookUse {};

// (x, dy) -> dx.
struct HookGradient : HookUse {};

// (step count t) -> learning_rate / (1 - beta1^t), sqrt(1 - beta2^t); computed in float64.
struct AdamFactors {
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
};

}  // namespace qparity::compiled::prim

namespace qparity::compiled {

using Primitive =
    std::variant<prim::ReadBatch, prim::ReadState, prim::WriteState, prim::Map, prim::Reshape,
                 prim::Conv, prim::MatMul, prim::Sum, prim::Max, prim::Permute, prim::Concat,
                 prim::Slice, prim::Pool, prim::PoolGradient, prim::CheckIndices, prim::Gather,
                 prim::Scatter, prim::DropoutMask, prim::Observe, prim::Quantize,
                 prim::QuantizerGradient, prim::CallHook, prim::HookGradient, prim::AdamFactors>;

// ---- Programs ----

// An index into Program::values.
using ValueId = int;
inline constexpr ValueId kNoValue = -1;

// When a value that has a key must be held in memory.
enum class Need {
  kAlways,
  kIfRead,       // a layer's output: it goes if the layer is dead
  kUnlessFused,  // likewise, and it may also vanish into the activation that alone reads it
};

// A tensor that one instruction makes.
struct Value {
  Shape shape;
  // The entry of the graph's Outline that it is; empty for a temporary. A tap may overwrite a value
  // that has a key, so no pass may take it to equal the formula that made it.
  std::string key;
  Need need = Need::kAlways;
};

struct Instruction {
  Primitive op;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  // The layer whose arithmetic it is. After fusion, that of the last member.
  std::string layer;
  // The other layers that were fused into it.
  std::vector<std::string> fused_layers;

  template <typename Kind>
  bool Is() const {
    return std::holds_alternative<Kind>(op);
  }
  // A reshape that shares its input's memory.
  bool IsAlias() const;
  // What a Map computes, or the epilogue of a Conv or MatMul, which may be empty. Else null.
  const Expression* Formula() const;
  Expression* Formula();
};

// One step of one mode and batch size, in static single assignment form.
struct Program {
  Mode mode = Mode::kTrain;
  // Passes leave the values of removed instructions here, so that ids stay valid.
  std::vector<Value> values;
  // In the order that they run in.
  std::vector<Instruction> instructions;
  Elisions elided;
};

// By value: the index of the instruction that makes it, or -1.
std::vector<int> Producers(const Program& program);
// By value: the indices of the instructions that read it, each once, in order.
std::vector<std::vector<int>> Readers(const Program& program);
// By value: the index of the last instruction that needs it, which is its producer if none reads
// it, and the number of instructions if it is written to state.
std::vector<int> LastUses(const Program& program);

// Removes the instructions whose flag is set.
void Erase(Program& program, const std::vector<bool>& doomed);

// ---- Passes ----

using Pass = std::function<void(Program&)>;

inline constexpr char kDeadOpRemoval[] = "dead-op-removal";
inline constexpr char kCommonSubexpressions[] = "common-subexpressions";
inline constexpr char kFusion[] = "fusion";
inline constexpr char kReshapeAliasing[] = "reshape-aliasing";
// The planner's name among the passes.
inline constexpr char kBufferReuse[] = "buffer-reuse";

// Removes each instruction that has no effect and that nothing needed reads.
void RemoveDeadOps(Program& program);

// Computes equal temporaries once. It never merges ops that have state, or values that have keys.
void MergeCommonSubexpressions(Program& program);

// Joins elementwise chains into one formula, and makes a formula the epilogue of the convolution
// or matrix product before it. No result changes by a bit.
void Fuse(Program& program);

// Lets a reshape share its input's memory, unless a tap that overwrote it would harm a later read.
void AliasReshapes(Program& program);

// A value that needs room in the arena: any but state, which is read in place, and aliases.
struct Lifetime {
  ValueId value = kNoValue;
  // In floats, rounded up to a cache line.
  int64_t size = 0;
  // The first and the last instruction that need it or an alias of it. For a value that is
  // written to state, `last` is the number of instructions.
  int first = 0;
  int last = 0;
};

// In the order that the values are made in.
std::vector<Lifetime> Lifetimes(const Program& program);

// Where values lie in the arena, counted in floats.
struct Plan {
  // By value. Only those that have a Lifetime are read.
  std::vector<int64_t> offsets;
  int64_t size = 0;
};

using Planner = std::function<Plan(const Program&)>;

// Gives each value the smallest gap that values no longer needed have left.
Plan PlanWithReuse(const Program& program);
// Gives each value room of its own.
Plan PlanWithoutReuse(const Program& program);

// Checks that each value lies inside the arena.
absl::Status VerifyBounds(const Program& program, const Plan& plan);
// Checks that no two values that are needed at one time overlap.
absl::Status VerifyDisjoint(const Program& program, const Plan& plan);

// ---- The engine ----

// The static engine: it compiles a whole step, for each mode and batch size that it meets.

struct Options {
  // Null means the default backend.
  std::shared_ptr<Kernels> kernels;
  // From PassNames(), or "all".
  std::vector<std::string> disabled_passes;

  // By name: a function to run in place of a pass, unless that pass is disabled. From there on the
  // compiler checks only that the program can run, not that it still means what the graph does.
  std::map<std::string, Pass> replaced_passes;
  // Likewise in place of PlanWithReuse, unless "buffer-reuse" is disabled. Its values may overlap.
  Planner planner;

  // Keeps NaN in every part of the arena that holds no live value, to show reads of stale memory.
  bool poison_arena = false;
};

absl::StatusOr<std::unique_ptr<Engine>> MakeEngine(const Graph& graph, uint64_t seed,
                                                   Options options = {});

// In the order that they run in.
std::vector<std::string> PassNames();

// The op list of one step.
struct Listing {
  struct Line {
    // "%7 [32, 10] = relu(matmul(%3, %5^T) + %6)"
    std::string text;
    std::string layer;
    // The other layers whose arithmetic was fused into it.
    std::vector<std::string> fused_layers;
    // What a tap is given right after it, in order.
    std::vector<std::string> keys;
  };

  // One for each instruction, in the order that they run in.
  std::vector<Line> lines;
  Elisions elided;
  int64_t arena_bytes = 0;

  // A summary, the numbered lines, then what was elided.
  std::string Text() const;
};

// What an engine with these options runs.
absl::StatusOr<Listing> ListOps(const Graph& graph, Mode mode, int64_t batch_size,
                                const Options& options = {});

}  // namespace qparity::compiled
