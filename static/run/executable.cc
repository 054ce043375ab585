#include "static/run/executable.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "engine/kernels/movement.h"
#include "qparity/core.h"
#include "static/run/loops.h"

namespace qparity::compiled {
namespace {

// Safe even where a faulty plan lets the two overlap.
void Copy(const ConstView& from, float* to) {
  std::memmove(to, from.data, from.size() * sizeof(float));
}

void Poison(const View& range) {
  std::fill(range.begin(), range.end(), std::numeric_limits<float>::quiet_NaN());
}

template <typename T>
BasicView<T> AsMatrix(const BasicView<T>& view) {
  return {view.data, {view.size() / view.shape.back(), view.shape.back()}};
}

absl::StatusOr<float*> FindState(TensorMap& state, const std::string& key, const Shape& shape) {
  const auto found = state.find(key);
  if (found != state.end() && found->second.shape() == shape) return found->second.data();
  return absl::InternalError(absl::StrCat("there is no state ", key, " of ", ShapeText(shape)));
}

}  // namespace

// Runs the primitive of one call.
class Executable::Dispatch {
 public:
  Dispatch(Executable& executable, const Call& call, const Step& step, Kernels& kernels)
      : executable_(executable),
        in_(call.inputs),
        out_(call.outputs),
        step_(step),
        kernels_(kernels) {}

  const absl::Status& status() const { return status_; }

  void operator()(const prim::ReadBatch& op) { Copy(step_.batch.at(op.key).view(), out_[0].data); }
  // State is read in place and written by the commits, and a formula is run after the primitive.
  void operator()(const prim::ReadState& /*op*/) {}
  void operator()(const prim::WriteState& /*op*/) {}
  void operator()(const prim::Map& /*op*/) {}

  void operator()(const prim::Reshape& op) {
    if (!op.alias) Copy(in_[0], out_[0].data);
  }

  void operator()(const prim::Conv& op) {
    switch (op.gives) {
      case prim::Conv::Gives::kOutput:
        return kernels_.Conv(op.geometry, in_[0], in_[1], out_[0]);
      case prim::Conv::Gives::kInput:
        return kernels_.ConvInput(op.geometry, in_[0], in_[1], out_[0]);
      case prim::Conv::Gives::kWeight:
        return kernels_.ConvWeight(op.geometry, in_[0], in_[1], out_[0]);
    }
  }

  void operator()(const prim::MatMul& op) {
    if (!op.flat) return kernels_.MatMul(in_[0], op.transpose_a, in_[1], op.transpose_b, out_[0]);
    kernels_.MatMul(AsMatrix(in_[0]), op.transpose_a, AsMatrix(in_[1]), op.transpose_b,
                    AsMatrix(out_[0]));
  }

  void operator()(const prim::Sum& /*op*/) { kernels_.Sum(in_[0], out_[0]); }
  void operator()(const prim::Max& op) { RunMax(op, in_[0], out_[0]); }
  void operator()(const prim::Permute& op) { kernels::Permute(in_[0], op.order, out_[0]); }

  void operator()(const prim::Concat& op) {
    int64_t start = 0;
    for (const ConstView& piece : in_) {
      kernels::CopySlices(op.axis, piece.shape[op.axis], piece, 0, out_[0], start);
      start += piece.shape[op.axis];
    }
  }
  void operator()(const prim::Slice& op) {
    kernels::CopySlices(op.axis, out_[0].shape[op.axis], in_[0], op.start, out_[0], 0);
  }

  void operator()(const prim::Pool& op) {
    if (op.kind == prim::Pooling::Kind::kMax) {
      return kernels::MaxPool(op.window, in_[0], out_[0], /*winners=*/nullptr);
    }
    kernels::AvgPool(op.window, op.kind == prim::Pooling::Kind::kAverage, in_[0], out_[0]);
  }
  void operator()(const prim::PoolGradient& op) {
    if (op.kind != prim::Pooling::Kind::kMax) return RunAvgPoolGradient(op, in_[0], out_[0]);
    RunMaxPoolGradient(op, in_[0], in_[1], out_[0], executable_.scratch_.data(),
                       executable_.winners_.data());
  }

  void operator()(const prim::CheckIndices& op) { status_ = RunCheckIndices(op, in_[0]); }
  void operator()(const prim::Gather& op) { RunGather(op, in_[0], in_[1], out_[0]); }
  void operator()(const prim::Scatter& op) { RunScatter(op, in_[0], in_[1], out_[0]); }
  void operator()(const prim::DropoutMask& op) { RunDropoutMask(op, step_.context, out_[0]); }

  void operator()(const prim::Observe& op) {
    for (int i = 0; i < op.buffers; ++i) Copy(in_[1 + i], out_[i].data);
    op.quantizer->Observe(CallOf(op), out_);
  }
  void operator()(const prim::Quantize& op) { op.quantizer->Apply(CallOf(op), out_[0]); }
  void operator()(const prim::QuantizerGradient& op) {
    op.quantizer->Gradient(op.role, CallOf(op), in_.back(), {out_[0], out_.subspan(1)});
  }

  void operator()(const prim::CallHook& op) {
    out_[0][0] = in_[1][0] + 1;
    op.hook->Forward(CallOf(op), out_[1]);
  }
  void operator()(const prim::HookGradient& op) { op.hook->Backward(CallOf(op), in_[1], out_[0]); }

  void operator()(const prim::AdamFactors& op) {
    const double step = in_[0][0];
    out_[0][0] = static_cast<float>(op.learning_rate / (1 - std::pow(op.beta1, step)));
    out_[1][0] = static_cast<float>(std::sqrt(1 - std::pow(op.beta2, step)));
  }

 private:
  HookCall CallOf(const prim::HookUse& use) const {
    return {use.name, in_[0], {step_.context.step, use.mode, step_.context.seed}};
  }

  QuantizerCall CallOf(const prim::QuantizerUse& use) const {
    StepContext context = step_.context;
    context.mode = use.mode;
    return {in_[0], in_.subspan(1, use.buffers), in_.subspan(1 + use.buffers, use.parameters),
            context};
  }

  Executable& executable_;
  absl::Span<const ConstView> in_;
  absl::Span<const View> out_;
  const Step& step_;
  Kernels& kernels_;
  absl::Status status_;
};

absl::StatusOr<Executable> Executable::Link(const Program& program, const Plan& plan,
                                            TensorMap& state, float* arena, bool poison) {
  Executable executable;
  executable.program_ = &program;
  const std::vector<Lifetime> lifetimes = Lifetimes(program);
  std::vector<View> views(program.values.size());
  for (size_t id = 0; id < views.size(); ++id) views[id].shape = program.values[id].shape;
  for (const Lifetime& each : lifetimes) views[each.value].data = arena + plan.offsets[each.value];

  for (const Instruction& instruction : program.instructions) {
    if (const auto* read = std::get_if<prim::ReadState>(&instruction.op)) {
      View& value = views[instruction.outputs[0]];
      QP_ASSIGN_OR_RETURN(value.data, FindState(state, read->key, value.shape));
    } else if (const auto* write = std::get_if<prim::WriteState>(&instruction.op)) {
      const View& value = views[instruction.inputs[0]];
      QP_ASSIGN_OR_RETURN(float* target, FindState(state, write->key, value.shape));
      executable.commits_.push_back({value, target});
    } else if (instruction.IsAlias()) {
      views[instruction.outputs[0]].data = views[instruction.inputs[0]].data;
    }
    executable.Append(instruction, views);
  }

  if (poison) {
    executable.poisoned_ = {arena, {plan.size}};
    for (const Lifetime& each : lifetimes) {
      if (each.last == std::ssize(executable.calls_)) continue;
      executable.calls_[each.last].expired.push_back(views[each.value]);
    }
  }
  return executable;
}

void Executable::Append(const Instruction& instruction, const std::vector<View>& views) {
  Call& call = calls_.emplace_back(Call{&instruction});
  for (const ValueId input : instruction.inputs) call.inputs.push_back(views[input]);
  for (const ValueId output : instruction.outputs) call.outputs.push_back(views[output]);
  int64_t scratch = 0;
  if (const Expression* formula = instruction.Formula()) {
    std::vector<ConstView> operands = call.inputs;
    if (!instruction.Is<prim::Map>()) {
      operands.erase(operands.begin());
      operands[0] = call.outputs[0];
    }
    call.formula = TileLoop(*formula, operands, call.outputs[0]);
    scratch = call.formula.scratch_size();
  } else if (instruction.Is<prim::PoolGradient>()) {
    scratch = call.inputs[0].size() / call.inputs[0].shape[0];
    winners_.resize(std::max<size_t>(winners_.size(), scratch));
  }
  if (scratch > scratch_.size()) scratch_ = Tensor::Uninitialized({scratch});
}

absl::Status Executable::Run(const Step& step, Kernels& kernels, Tap* tap) {
  Poison(poisoned_);
  for (Call& call : calls_) {
    const Instruction& instruction = *call.instruction;
    Dispatch dispatch(*this, call, step, kernels);
    std::visit(dispatch, instruction.op);
    if (!dispatch.status().ok()) return At("layer " + instruction.layer, dispatch.status());
    call.formula.Run(scratch_.data());
    for (size_t i = 0; tap != nullptr && i < call.outputs.size(); ++i) {
      const std::string& key = program_->values[instruction.outputs[i]].key;
      if (!key.empty()) tap->Record(key, call.outputs[i]);
    }
    for (const View& range : call.expired) Poison(range);
  }
  for (const Commit& commit : commits_) Copy(commit.value, commit.state);
  return absl::OkStatus();
}

}  // namespace qparity::compiled
