#include "absl/strings/str_cat.h"
#include "qparity/eager.h"

namespace qparity::eager {

Runtime::Runtime(uint64_t seed, std::shared_ptr<Kernels> kernels)
    : seed_(seed), kernels_(kernels != nullptr ? std::move(kernels) : *MakeKernels()) {}

void Runtime::BeginStep(int64_t step) {
  step_ = step;
  calls_by_name_.clear();
}

std::string Runtime::NameCall(const std::string& name) {
  const int64_t count = ++calls_by_name_[name];
  return count == 1 ? name : absl::StrCat(name, "#", count);
}

}  // namespace qparity::eager
