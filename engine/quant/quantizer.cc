#include <mutex>

#include "engine/core/text.h"
#include "engine/quant/builtin.h"
#include "qparity/core.h"
#include "qparity/quantizer.h"

namespace qparity {
namespace {

struct Registry {
  std::mutex mutex;
  QuantizerTable table = BuiltinQuantizers();
};

Registry& TheRegistry() {
  static Registry registry;
  return registry;
}

QuantizerFactory FindFactory(absl::string_view kind) {
  Registry& registry = TheRegistry();
  const std::scoped_lock lock(registry.mutex);
  for (const auto& [name, factory] : registry.table) {
    if (SameKeyword(name, kind)) return factory;
  }
  return nullptr;
}

}  // namespace

const char* RoleName(Role role) {
  if (role == Role::kInput) return "input";
  return role == Role::kWeight ? "weight" : "output";
}

void Quantizer::Gradient(Role role, const QuantizerCall& call, const ConstView& dy,
                         const QuantizerGradients& out) const {
  switch (role) {
    case Role::kInput:
      return InputGradient(call, dy, out);
    case Role::kWeight:
      return WeightGradient(call, dy, out);
    case Role::kOutput:
      return OutputGradient(call, dy, out);
  }
}

absl::StatusOr<QuantizerPtr> MakeQuantizer(const QuantizerSpec& spec) {
  if (const QuantizerFactory factory = FindFactory(spec.kind)) return factory(spec.settings);
  return BadSetting("kind", absl::StrCat("unknown quantizer \"", spec.kind, "\"; ",
                                         Suggestion(spec.kind, QuantizerKinds())));
}

absl::StatusOr<QuantizerPtr> FitToRole(QuantizerPtr quantizer, Role role) {
  const QuantizerSpec spec = quantizer->SpecFor(role);
  if (spec == quantizer->spec()) return quantizer;
  return MakeQuantizer(spec);
}

absl::Status RegisterQuantizer(const std::string& kind, QuantizerFactory factory) {
  if (FindFactory(kind)) {
    return BadInput("a quantizer named \"", kind, "\" exists already; pick another name");
  }
  Registry& registry = TheRegistry();
  const std::scoped_lock lock(registry.mutex);
  registry.table.emplace(kind, std::move(factory));
  return absl::OkStatus();
}

std::vector<std::string> QuantizerKinds() {
  Registry& registry = TheRegistry();
  const std::scoped_lock lock(registry.mutex);
  std::vector<std::string> kinds;
  for (const auto& entry : registry.table) kinds.push_back(entry.first);
  return kinds;
}

}  // namespace qparity
