#include "engine/quant/builtin.h"

#include "engine/quant/low_bit.h"
#include "engine/quant/mxnet.h"
#include "engine/quant/nni.h"
#include "engine/quant/onnx.h"
#include "engine/quant/paddle.h"
#include "engine/quant/torch.h"

namespace qparity {

QuantizerTable BuiltinQuantizers() {
  QuantizerTable table;
  table.merge(PaddleQuantizers());
  table.merge(MxnetQuantizers());
  table.merge(NniQuantizers());
  table.merge(OnnxQuantizers());
  table.merge(TorchObservedQuantizers());
  table.merge(TorchLearnableQuantizers());
  table.merge(TorchaoQuantizers());
  table.merge(LowBitQuantizers());
  return table;
}

}  // namespace qparity
