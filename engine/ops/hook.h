#pragma once  // Public API.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/core/settings.h"
#include "engine/core/step_context.h"
#include "engine/core/tensor.h"

namespace qparity {

struct HookCall {
  // Where the hook sits: "conv1.pre.log".
  absl::string_view name;
  ConstView x;
  StepContext context;
};

// The user's code in a forward pass. One object serves both engines, and each calls it once for
// each call of its layer. What it gives must follow from its arguments alone.
struct Hook {
  using Observe = std::function<void(const HookCall&)>;
  // Each overwrites every element of its last argument, which has the shape of x.
  using Replace = std::function<void(const HookCall&, const View& y)>;
  using Gradient = std::function<void(const HookCall&, const ConstView& dy, const View& dx)>;

  // Every hook that only observes is of this kind. It hands on the value and its gradient.
  static constexpr char kWatch[] = "watch";
  // A replacing hook that is not built in. A dump holds its place, but not its code.
  static constexpr char kCustom[] = "custom";

  std::string kind = kWatch;
  Settings settings;
  Observe observe;
  Replace replace;
  Gradient gradient;

  bool replaces() const { return kind != kWatch; }
  // Fails if it replaces and lacks the code for that.
  absl::Status CheckRunnable() const;
  void Forward(const HookCall& call, const View& y) const;
  void Backward(const HookCall& call, const ConstView& dy, const View& dx) const;
};

using HookPtr = std::shared_ptr<const Hook>;

HookPtr ObservingHook(Hook::Observe observe);
// There is no default gradient rule, as no engine can differentiate the user's code.
HookPtr ReplacingHook(Hook::Replace replace, Hook::Gradient gradient);
// The gradient rule dx = dy.
void StraightThrough(const HookCall& call, const ConstView& dy, const View& dx);

// "watch", "scale" (factor), "shift" (offset) and "clamp" (min, max).
std::vector<std::string> HookKinds();
// One of HookKinds, or a stand-in for a custom hook, which no engine will run.
absl::StatusOr<HookPtr> MakeHook(const std::string& kind, const Settings& settings = {});

}  // namespace qparity
