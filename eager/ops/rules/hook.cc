#include <vector>

#include "eager/ops/rules.h"
#include "qparity/core.h"

namespace qparity::eager {

Outcome Forward(const ops::Hook& op, const Invocation& in) {
  QP_RETURN_IF_ERROR(op.hook->CheckRunnable());
  std::vector<Value> calls = in.buffers();
  calls[0].Mutable()[0] += 1;
  in.CommitBuffers(calls);

  Value y = in.NewOutput();
  op.hook->Forward({in.name(), in[0].view(), in.context()}, y.Mutable());
  auto backward = [op, name = in.name(), x = in[0], context = in.context()](const Value& dy,
                                                                            Gradients& out) {
    op.hook->Backward({name, x.view(), context}, dy.view(), out.New(0, x.shape()));
  };
  return Result{y, backward};
}

}  // namespace qparity::eager
