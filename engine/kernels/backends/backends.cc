#include "qparity/kernels.h"

#include <hwy/targets.h>
#include <oneapi/dnnl/dnnl.h>

#include "absl/strings/str_cat.h"
#include "engine/core/text.h"
#include "engine/kernels/backends/backends.h"

namespace qparity {
namespace {

struct Backend {
  const char* name;
  std::shared_ptr<Kernels> (*make)();
};

constexpr Backend kBackends[] = {{"auto", kernels::MakeAutoKernels},
                                 {"onednn", kernels::MakeOneDnnKernels},
                                 {"unfold", kernels::MakeUnfoldKernels},
                                 {"plain", kernels::MakePlainKernels}};

}  // namespace

absl::StatusOr<std::shared_ptr<Kernels>> MakeKernels(absl::string_view backend) {
  for (const Backend& each : kBackends) {
    if (SameKeyword(backend, each.name)) return each.make();
  }
  return BadSetting("kernels", absl::StrCat("unknown kernel backend \"", backend, "\"; ",
                                            Suggestion(backend, KernelBackends())));
}

std::vector<std::string> KernelBackends() {
  std::vector<std::string> names;
  for (const Backend& each : kBackends) names.emplace_back(each.name);
  return names;
}

std::string KernelEnvironment() {
  const dnnl_version_t* version = dnnl_version();
  return absl::StrCat(hwy::TargetName(hwy::SupportedAndGeneratedTargets().front()), ", oneDNN ",
                      version->major, ".", version->minor, ".", version->patch);
}

}  // namespace qparity
