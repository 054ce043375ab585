#include "static/compiler.h"

#include <algorithm>
#include <array>
#include <utility>

#include "engine/core/text.h"
#include "qparity/core.h"
#include "static/ir/verify.h"
#include "static/lower/lower.h"

namespace qparity::compiled {
namespace {

constexpr char kAllPasses[] = "all";

struct NamedPass {
  const char* name;
  void (*run)(Program&);
};

// Aliasing comes last, as it rests on the final order of the reads.
constexpr std::array<NamedPass, 4> kPasses = {{
    {kDeadOpRemoval, RemoveDeadOps},
    {kCommonSubexpressions, MergeCommonSubexpressions},
    {kFusion, Fuse},
    {kReshapeAliasing, AliasReshapes},
}};

bool Mentions(const std::vector<std::string>& names, absl::string_view name) {
  return std::any_of(names.begin(), names.end(),
                     [&](const std::string& each) { return SameKeyword(each, name); });
}

bool IsEnabled(const Options& options, absl::string_view pass) {
  return !Mentions(options.disabled_passes, pass) && !Mentions(options.disabled_passes, kAllPasses);
}

const Pass* FindReplacement(const Options& options, absl::string_view pass) {
  for (const auto& [name, replacement] : options.replaced_passes) {
    if (SameKeyword(name, pass)) return &replacement;
  }
  return nullptr;
}

absl::Status CheckName(const std::string& name, const std::vector<std::string>& known) {
  if (Mentions(known, name)) return absl::OkStatus();
  return BadInput("unknown pass \"", Printable(name), "\"; ", Suggestion(name, known));
}

absl::Status After(absl::string_view stage, const absl::Status& status) {
  return At(absl::StrCat("the program is broken after ", stage), status);
}

absl::StatusOr<Plan> PlanArena(const Program& program, const Options& options) {
  const bool reuse = IsEnabled(options, kBufferReuse);
  const bool replaced = reuse && options.planner;
  const Planner built_in = reuse ? PlanWithReuse : PlanWithoutReuse;
  Plan plan = (replaced ? options.planner : built_in)(program);
  QP_RETURN_IF_ERROR(After(kBufferReuse, VerifyBounds(program, plan)));
  if (!replaced) QP_RETURN_IF_ERROR(After(kBufferReuse, VerifyDisjoint(program, plan)));
  return plan;
}

}  // namespace

std::vector<std::string> PassNames() {
  std::vector<std::string> names;
  names.reserve(kPasses.size() + 1);
  for (const NamedPass& pass : kPasses) names.emplace_back(pass.name);
  names.emplace_back(kBufferReuse);
  return names;
}

absl::Status CheckOptions(const Options& options) {
  std::vector<std::string> known = PassNames();
  for (const auto& [name, replacement] : options.replaced_passes) {
    QP_RETURN_IF_ERROR(CheckName(name, known));
    if (SameKeyword(name, kBufferReuse)) {
      return BadInput(name, " is the planner; replace it through Options::planner");
    }
    if (!replacement) return BadInput("the replacement for ", name, " is empty; give a function");
  }
  known.emplace_back(kAllPasses);
  for (const std::string& name : options.disabled_passes)
    QP_RETURN_IF_ERROR(CheckName(name, known));
  return absl::OkStatus();
}

absl::StatusOr<Compiled> Compile(const Graph& graph, Mode mode, int64_t batch_size,
                                 const Options& options) {
  QP_RETURN_IF_ERROR(CheckOptions(options));
  QP_ASSIGN_OR_RETURN(Program program, Lower(graph, mode, batch_size));
  const std::vector<Entry> outline = Outline(graph, mode);
  bool only_our_passes = true;
  const auto verify = [&](absl::string_view stage) {
    QP_RETURN_IF_ERROR(After(stage, VerifyForm(program)));
    return only_our_passes ? After(stage, VerifyKeys(program, graph, outline)) : absl::OkStatus();
  };
  QP_RETURN_IF_ERROR(verify("lowering"));
  for (const NamedPass& pass : kPasses) {
    if (!IsEnabled(options, pass.name)) continue;
    if (const Pass* replacement = FindReplacement(options, pass.name)) {
      (*replacement)(program);
      only_our_passes = false;
    } else {
      pass.run(program);
    }
    QP_RETURN_IF_ERROR(verify(pass.name));
  }
  QP_ASSIGN_OR_RETURN(Plan plan, PlanArena(program, options));
  return Compiled{std::move(program), std::move(plan)};
}

}  // namespace qparity::compiled
