#include "compare/oracles/quantizers/quantizer_formula.h"

#include "absl/strings/str_cat.h"
#include "compare/oracles/quantizers/low_bit.h"
#include "compare/oracles/quantizers/mxnet.h"
#include "compare/oracles/quantizers/nni.h"
#include "compare/oracles/quantizers/onnx.h"
#include "compare/oracles/quantizers/paddle.h"
#include "compare/oracles/quantizers/torch.h"

namespace qparity::referee {
namespace {

FormulaTable AllFormulas() {
  FormulaTable table;
  table.merge(PaddleFormulas());
  table.merge(MxnetFormulas());
  table.merge(NniFormulas());
  table.merge(OnnxFormulas());
  table.merge(TorchObservedFormulas());
  table.merge(TorchLearnableFormulas());
  table.merge(TorchaoFormulas());
  table.merge(LowBitFormulas());
  return table;
}

}  // namespace

absl::StatusOr<std::unique_ptr<QuantizerFormula>> FormulaFor(const QuantizerSpec& spec) {
  static const FormulaTable table = AllFormulas();
  if (const auto found = table.find(spec.kind); found != table.end()) {
    return found->second(spec.settings);
  }
  return absl::NotFoundError(absl::StrCat("the referee has no formula for ", spec.kind));
}

}  // namespace qparity::referee
