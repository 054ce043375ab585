#include <utility>

#include "engine/core/text.h"
#include "qparity/core.h"
#include "qparity/model.h"
#include "qparity/rewrite.h"

namespace qparity {
namespace {

absl::StatusOr<Layer*> FindLayer(Model& model, const std::string& name) {
  std::vector<std::string> names;
  for (Layer& layer : model.layers) {
    if (layer.name == name) return &layer;
    names.push_back(layer.name);
  }
  return BadSetting("layer",
                    absl::StrCat("no layer is named \"", name, "\"; ", Suggestion(name, names)));
}

}  // namespace

absl::StatusOr<HookHandle> AddHook(Model& model, const std::string& layer, LayerHook hook) {
  QP_ASSIGN_OR_RETURN(Layer * found, FindLayer(model, layer));
  if (hook.name.empty()) return BadSetting("name", "the hook has no name; give it one");
  HookHandle handle{layer, hook.when, hook.name};
  found->hooks.push_back(std::move(hook));
  const absl::Status fits = BuildGraph(model).status();
  if (fits.ok()) return handle;
  found->hooks.pop_back();
  return fits;
}

absl::Status RemoveHook(Model& model, const HookHandle& handle) {
  QP_ASSIGN_OR_RETURN(Layer * layer, FindLayer(model, handle.layer));
  const std::string part = absl::StrCat(handle.layer, ".", WhenName(handle.when), ".", handle.name);
  const auto named = [&](const LayerHook& each) {
    return each.when == handle.when && each.name == handle.name;
  };
  if (std::erase_if(layer->hooks, named) == 0) {
    return BadInput("there is no hook ", part, "; was it removed already?");
  }
  ForgetState(model, part);
  return absl::OkStatus();
}

}  // namespace qparity
