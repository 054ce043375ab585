#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compare/tools/report/comparer.h"

// One step in depth: what its tensors hold, and what its quantizers did to them.
namespace qparity::report {

struct Distribution {
  Shape shape;
  // Of the finite elements; NaN if there are none.
  double min = 0;
  double max = 0;
  double mean = 0;
  int64_t not_finite = 0;
  std::vector<int64_t> bins;
  std::optional<DType> type;
};

struct DifferingElement {
  Shape place;
  Both<long double> values;
  std::optional<double> bound;
};

struct TensorSnapshot {
  Entry entry;
  Standing standing = Standing::kEqual;
  double ratio = 0;
  // The bins of both sides divide this range evenly.
  double low = 0;
  double high = 0;
  Both<std::optional<Distribution>> sides;
  // The worst first.
  std::vector<DifferingElement> worst;
};

struct Snapshot {
  StepContext context;
  // How the tensors were had, in words.
  std::string source;
  std::vector<TensorSnapshot> tensors;
  std::vector<calls::Quantizer> quantizers;
  std::shared_ptr<const calls::Listing> listing;
};

// `judge` is null if there is no graph.
Snapshot TakeSnapshot(const ComparedStep& step, const PairJudge* judge, std::string source);

}  // namespace qparity::report
