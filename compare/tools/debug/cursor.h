#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "compare/tools/debug/timeline.h"
#include "compare/tools/debug/triggers.h"

namespace qparity::debug {

inline constexpr int kForwards = 1;
inline constexpr int kBackwards = -1;
inline constexpr char kEveryLayer[] = "*";

// Where the debugger stands, and the ways to move on. A move that fails leaves it where it was.
class Cursor {
 public:
  enum class Stride {
    kStop,         // into everything
    kResult,       // over the inside of quantizers and fused instructions
    kInstruction,  // to the next line of the op list that reports a tensor
    kPass,         // to the end of the layer's forward pass, backward pass or update
  };

  // Why a move ended where it did.
  struct Halt {
    // Empty if it simply arrived.
    std::string reason;
    bool moved = true;
  };

  explicit Cursor(Timeline& timeline) : timeline_(timeline) {}

  // These need a successful GoTo.
  const std::shared_ptr<Frame>& frame() const { return at_.frame; }
  int index() const { return at_.stop; }
  const Stop& stop() const { return at_.frame->stops()[at_.stop]; }
  // The latest frame that is not a probe, and so has every layer.
  const Frame& model() const { return *model_; }

  // The layer that Move keeps to.
  const std::string& focus() const { return focus_; }

  // Lands on the first divergence of that step in `layer`, else on the layer's first stop, and
  // makes `layer` the focus.
  absl::Status GoTo(int64_t step, const std::string& layer);
  absl::Status GoToProbe();
  // To the step's first stop.
  void Rewind() { at_.stop = 0; }
  void Unfocus() { focus_ = kEveryLayer; }
  // Stands at the same place in a frame that has been run again.
  void Replace(std::shared_ptr<Frame> frame);

  // A trigger on the way ends it early.
  absl::StatusOr<Halt> Move(Stride stride, int direction, const Triggers& triggers);
  // Goes on, through every layer, until a trigger fires. It keeps what way it made before a step
  // that cannot be had.
  Halt Continue(int direction, const Triggers& triggers);

 private:
  struct Position {
    std::shared_ptr<Frame> frame;
    int stop = 0;
  };
  class Search;

  // The near end of the next frame. OutOfRange at the run's ends.
  absl::StatusOr<Position> Cross(const Frame& frame, int direction);
  absl::StatusOr<std::function<bool(const Position&)>> Goal(Stride stride, int direction);
  void Settle(Position position);

  Timeline& timeline_;
  Position at_;
  std::shared_ptr<Frame> model_;
  std::string focus_ = kEveryLayer;
};

// The line of the op list that computes a stop.
std::optional<int> LineOf(const std::vector<Instruction>& lines, const Stop& stop);

}  // namespace qparity::debug
