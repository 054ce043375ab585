#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "qparity/kernels.h"
#include "qparity/model.h"
#include "qparity/static.h"
#include "static/run/tile_loop.h"

namespace qparity::compiled {

// A program whose values have all been given their addresses, so that a step allocates nothing.
class Executable {
 public:
  // The program, the state's tensors and the arena must stay where they are while it lives.
  // With `poison`, whatever part of the arena holds no live value holds NaN.
  static absl::StatusOr<Executable> Link(const Program& program, const Plan& plan, TensorMap& state,
                                         float* arena, bool poison);

  // The batch must have the shapes that the program was compiled for. State changes only if the
  // whole step succeeds.
  absl::Status Run(const Step& step, Kernels& kernels, Tap* tap);

 private:
  class Dispatch;

  struct Call {
    const Instruction* instruction = nullptr;
    std::vector<ConstView> inputs;
    std::vector<View> outputs;
    TileLoop formula;
    // The parts of the arena to poison afterwards.
    std::vector<View> expired;
  };

  struct Commit {
    ConstView value;
    float* state = nullptr;
  };

  Executable() = default;
  void Append(const Instruction& instruction, const std::vector<View>& views);

  const Program* program_ = nullptr;
  std::vector<Call> calls_;
  std::vector<Commit> commits_;
  // The arena if it is to be poisoned, else nothing.
  View poisoned_ = {nullptr, {0}};
  Tensor scratch_;
  std::vector<int32_t> winners_;
};

}  // namespace qparity::compiled
