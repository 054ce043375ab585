#include <algorithm>
#include <utility>

#include "engine/core/text.h"
#include "qparity/core.h"
#include "qparity/ops.h"

namespace qparity {
namespace {

// y = forward(x) and dx = backward(x, dy), element by element.
template <typename Forward, typename Backward>
void SetElementwise(Hook& hook, Forward forward, Backward backward) {
  hook.replace = [forward](const HookCall& call, const View& y) {
    std::transform(call.x.begin(), call.x.end(), y.data, forward);
  };
  hook.gradient = [backward](const HookCall& call, const ConstView& dy, const View& dx) {
    std::transform(call.x.begin(), call.x.end(), dy.data, dx.data, backward);
  };
}

}  // namespace

absl::Status Hook::CheckRunnable() const {
  if (!replaces() || (replace && gradient)) return absl::OkStatus();
  return BadInput("this hook replaces its value, but its code or its gradient rule is missing; ",
                  "run it from the program that made it, and give ReplacingHook both");
}

void Hook::Forward(const HookCall& call, const View& y) const {
  if (observe) observe(call);
  if (replaces()) return replace(call, y);
  std::copy(call.x.begin(), call.x.end(), y.data);
}

void Hook::Backward(const HookCall& call, const ConstView& dy, const View& dx) const {
  if (replaces()) return gradient(call, dy, dx);
  StraightThrough(call, dy, dx);
}

HookPtr ObservingHook(Hook::Observe observe) {
  return std::make_shared<Hook>(Hook{.observe = std::move(observe)});
}

HookPtr ReplacingHook(Hook::Replace replace, Hook::Gradient gradient) {
  return std::make_shared<Hook>(
      Hook{.kind = Hook::kCustom, .replace = std::move(replace), .gradient = std::move(gradient)});
}

void StraightThrough(const HookCall& /*call*/, const ConstView& dy, const View& dx) {
  std::copy(dy.begin(), dy.end(), dx.data);
}

std::vector<std::string> HookKinds() { return {Hook::kWatch, "scale", "shift", "clamp"}; }

absl::StatusOr<HookPtr> MakeHook(const std::string& kind, const Settings& settings) {
  Hook hook{.kind = kind};
  SettingsReader reader(settings);
  const auto number = [&](const char* name, double value) {
    reader(name, value);
    hook.settings[name] = value;
    return static_cast<float>(value);
  };
  if (kind == "scale") {
    const float factor = number("factor", 1);
    SetElementwise(
        hook, [=](float x) { return x * factor; },
        [=](float /*x*/, float dy) { return dy * factor; });
  } else if (kind == "shift") {
    const float offset = number("offset", 0);
    SetElementwise(
        hook, [=](float x) { return x + offset; }, [](float /*x*/, float dy) { return dy; });
  } else if (kind == "clamp") {
    const float min = number("min", -1);
    const float max = number("max", 1);
    if (!(min <= max)) return BadSetting("min", "min must be at most max");
    SetElementwise(
        hook, [=](float x) { return std::clamp(x, min, max); },
        [=](float x, float dy) { return x > min && x < max ? dy : 0; });
  } else if (kind != Hook::kWatch && kind != Hook::kCustom) {
    return BadSetting("kind",
                      absl::StrCat("unknown hook \"", kind, "\"; ", Suggestion(kind, HookKinds())));
  }
  QP_RETURN_IF_ERROR(reader.Finish());
  return HookPtr(std::make_shared<Hook>(std::move(hook)));
}

}  // namespace qparity
