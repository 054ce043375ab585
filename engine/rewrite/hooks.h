#pragma once  // Public API.

#include <string>

#include "absl/status/statusor.h"
#include "engine/model/model.h"

namespace qparity {

// Names a hook. Every rewrite keeps it valid, as none renames a layer.
struct HookHandle {
  std::string layer;
  When when = When::kPost;
  std::string name;
};

// The hook runs after those that are there already. An error changes nothing.
absl::StatusOr<HookHandle> AddHook(Model& model, const std::string& layer, LayerHook hook);

// Fails if the hook is not there.
absl::Status RemoveHook(Model& model, const HookHandle& handle);

}  // namespace qparity
