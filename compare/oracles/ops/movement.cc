// Ops that only move elements. They are exact, except where an adjoint sums.

#include "compare/oracles/ops/indexing.h"
#include "compare/oracles/ops/rules.h"

namespace qparity::referee {
namespace {

Expected Copy(const Array& x, const Shape& shape) {
  return Tabulate(shape, [&](int64_t i) { return x[i]; });
}

Rule SameElements(const Call& call) {
  return {[&] { return Copy(call.x(), call.output); },
          [&](const Array& dy, int /*port*/) { return Copy(dy, call.x().shape); }};
}

Sources RowSources(const ops::Embedding& op, const Array& ids) {
  Sources sources;
  for (const double id : ids.values) {
    for (int64_t i = 0; i < op.size; ++i) sources.push_back(static_cast<int64_t>(id) * op.size + i);
  }
  return sources;
}

// Where the elements of input `port` lie in the output.
Sources PlacesOf(const ops::Concat& op, const Call& call, int port) {
  int64_t start = 0;
  for (int i = 0; i < port; ++i) start += AroundAxis(call.inputs[i].shape, op.axis).size;
  const AroundAxis whole(call.output, op.axis);
  const AroundAxis part(call.inputs[port].shape, op.axis);
  Sources places;
  for (int64_t o = 0; o < part.outer; ++o) {
    const int64_t first = whole.Index(o, start, 0);
    for (int64_t i = 0; i < part.size * part.inner; ++i) places.push_back(first + i);
  }
  return places;
}

}  // namespace

Rule RuleFor(const ops::Parameter& /*op*/, const Call& call) { return SameElements(call); }
Rule RuleFor(const ops::Identity& /*op*/, const Call& call) { return SameElements(call); }
Rule RuleFor(const ops::Flatten& /*op*/, const Call& call) { return SameElements(call); }
Rule RuleFor(const ops::Reshape& /*op*/, const Call& call) { return SameElements(call); }

Rule RuleFor(const ops::Transpose& op, const Call& call) {
  return {[&] { return Gather(call.x(), TransposeSources(call.x().shape, op.order), call.output); },
          [&](const Array& dy, int /*port*/) {
            return SumInto(call.x().shape, TransposeSources(call.x().shape, op.order),
                           [&](int64_t i) { return dy[i]; });
          }};
}

Rule RuleFor(const ops::Embedding& op, const Call& call) {
  const Array& table = call.inputs[1];
  return {[&] { return Gather(table, RowSources(op, call.x()), call.output); },
          [&](const Array& dy, int /*port*/) {
            return SumInto(table.shape, RowSources(op, call.x()), [&](int64_t i) { return dy[i]; });
          }};
}

Rule RuleFor(const ops::Concat& op, const Call& call) {
  return {[&] {
            Expected y(call.output);
            for (int port = 0; port < std::ssize(call.inputs); ++port) {
              const Array& x = call.inputs[port];
              const Sources places = PlacesOf(op, call, port);
              for (int64_t i = 0; i < x.size(); ++i) y.value[places[i]] = x[i];
            }
            return y;
          },
          [&](const Array& dy, int port) {
            return Gather(dy, PlacesOf(op, call, port), call.inputs[port].shape);
          }};
}

}  // namespace qparity::referee
