#include <array>
#include <utility>

#include "engine/core/overloaded.h"
#include "engine/core/text.h"
#include "qparity/core.h"
#include "qparity/ops.h"

namespace qparity {
namespace {

template <size_t kIndex>
OpVariant Default() {
  return OpVariant(std::in_place_index<kIndex>);
}

template <size_t... kIndex>
OpVariant DefaultAt(size_t index, std::index_sequence<kIndex...> /*indices*/) {
  static constexpr std::array kMakers = {&Default<kIndex>...};
  return kMakers.at(index)();
}

std::vector<Op> EveryOp() {
  std::vector<Op> every;
  every.reserve(Op::kTypeCount);
  for (size_t index = 0; index < Op::kTypeCount; ++index) every.emplace_back(Op::Index{index});
  return every;
}

absl::Status ReadHook(Settings settings, ops::Hook& op) {
  Settings own;
  own.insert(settings.extract("kind"));
  std::string kind = Hook::kWatch;
  std::vector<std::string> kinds = HookKinds();
  kinds.emplace_back(Hook::kCustom);
  SettingsReader reader(own);
  reader("kind", kind, kinds);
  QP_RETURN_IF_ERROR(reader.Finish());
  QP_ASSIGN_OR_RETURN(op.hook, MakeHook(kind, settings));
  return absl::OkStatus();
}

Settings WriteHook(const ops::Hook& op) {
  Settings settings = op.hook->settings;
  settings["kind"] = op.hook->kind;
  return settings;
}

absl::Status ReadQuantize(Settings settings, ops::Quantize& op) {
  Settings own;
  own.insert(settings.extract("kind"));
  own.insert(settings.extract("role"));
  std::string kind;
  std::string role = RoleName(op.role);
  SettingsReader reader(own);
  reader("kind", kind, QuantizerKinds());
  reader("role", role, {"input", "weight", "output"});
  QP_RETURN_IF_ERROR(reader.Finish());
  for (const Role each : {Role::kInput, Role::kWeight, Role::kOutput}) {
    if (role == RoleName(each)) op.role = each;
  }
  QP_ASSIGN_OR_RETURN(op.quantizer, MakeQuantizer({kind, std::move(settings)}));
  return absl::OkStatus();
}

Settings WriteQuantize(const ops::Quantize& op) {
  QuantizerSpec spec = op.quantizer->spec();
  spec.settings["kind"] = spec.kind;
  spec.settings["role"] = std::string(RoleName(op.role));
  return spec.settings;
}

}  // namespace

Op::Op() = default;
Op::Op(Index index) : OpVariant(DefaultAt(index.value, std::make_index_sequence<kTypeCount>())) {}
Op::Op(const Op& other) = default;
Op::Op(Op&& other) noexcept = default;
Op& Op::operator=(const Op& other) = default;
Op& Op::operator=(Op&& other) noexcept = default;
Op::~Op() = default;

const char* OpType(const Op& op) {
  return std::visit([](const auto& each) -> const char* { return each.kType; }, op);
}

std::vector<std::string> OpTypes() {
  std::vector<std::string> types;
  for (const Op& op : EveryOp()) types.emplace_back(OpType(op));
  return types;
}

Settings OpSettings(const Op& op) {
  return std::visit(Overloaded{[](const ops::Quantize& each) { return WriteQuantize(each); },
                               [](const ops::Hook& each) { return WriteHook(each); },
                               [](const auto& each) { return WriteFields(each); }},
                    op);
}

absl::StatusOr<Op> MakeOp(absl::string_view type, const Settings& settings) {
  if (SameKeyword(type, "relu6")) {
    QP_RETURN_IF_ERROR(SettingsReader(settings).Finish());
    return ops::Clip{.min = 0, .max = 6};
  }
  for (Op& op : EveryOp()) {
    if (!SameKeyword(type, OpType(op))) continue;
    QP_RETURN_IF_ERROR(
        std::visit(Overloaded{[&](ops::Quantize& each) { return ReadQuantize(settings, each); },
                              [&](ops::Hook& each) { return ReadHook(settings, each); },
                              [&](auto& each) { return ReadFields(settings, each); }},
                   op));
    return std::move(op);
  }
  return BadSetting("op", absl::StrCat("unknown op \"", type, "\"; ", Suggestion(type, OpTypes())));
}

}  // namespace qparity
