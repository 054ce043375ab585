#include "compare/tools/report/snapshot.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "compare/tools/inspect/inspection.h"

namespace qparity::report {
namespace {

constexpr int64_t kBins = 32;
constexpr size_t kWorstElements = 5;

Distribution Describe(const Shape& shape, const std::vector<double>& values) {
  TensorSample sample;
  Summarize(values, sample);
  return {shape, sample.min, sample.max, sample.mean, sample.nans + sample.infinities};
}

std::vector<int64_t> Bins(const std::vector<double>& values, double low, double high) {
  std::vector<int64_t> bins(high > low ? kBins : 1);
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    // In halves, as the range of a float64 tensor may overflow.
    const double share = (value / 2 - low / 2) / (high / 2 - low / 2);
    const auto bin = share > 0 ? static_cast<int64_t>(share * kBins) : 0;
    ++bins[std::min(bin, std::ssize(bins) - 1)];
  }
  return bins;
}

std::vector<DifferingElement> WorstElements(const ComparedTensor& tensor) {
  if (!tensor.shapes[0] || tensor.shapes[0] != tensor.shapes[1]) return {};
  // By the excess over the bound, as in a verdict; where there is none, by the share of the bound.
  // Negated, so that the worst sorts first, and of equally bad ones the first.
  std::vector<std::tuple<double, double, size_t>> ranked;
  for (size_t i = 0; i < tensor.values[0].size(); ++i) {
    const double ratio = tensor.RatioAt(i);
    if (ratio == 0) continue;
    const auto gap = static_cast<double>(std::abs(tensor.Exact(0, i) - tensor.Exact(1, i)));
    const double excess = gap - (tensor.bounds.empty() ? 0 : tensor.bounds[i]);
    ranked.emplace_back(-std::fmax(0, std::fmin(excess, INFINITY)), -ratio, i);
  }
  const auto end = ranked.begin() + static_cast<int64_t>(std::min(kWorstElements, ranked.size()));
  std::partial_sort(ranked.begin(), end, ranked.end());
  std::vector<DifferingElement> worst;
  for (auto each = ranked.begin(); each != end; ++each) {
    const size_t i = std::get<size_t>(*each);
    worst.push_back({Coordinates(*tensor.shapes[0], static_cast<int64_t>(i)),
                     {tensor.Exact(0, i), tensor.Exact(1, i)}});
    if (!tensor.bounds.empty()) worst.back().bound = tensor.bounds[i];
  }
  return worst;
}

TensorSnapshot SnapshotOf(const ComparedTensor& tensor) {
  TensorSnapshot snapshot{tensor.entry, tensor.standing, tensor.ratio, NAN, NAN};
  for (const int side : {0, 1}) {
    if (!tensor.shapes[side]) continue;
    snapshot.sides[side] = Describe(*tensor.shapes[side], tensor.values[side]);
    snapshot.sides[side]->type = tensor.types[side];
    snapshot.low = std::fmin(snapshot.low, snapshot.sides[side]->min);
    snapshot.high = std::fmax(snapshot.high, snapshot.sides[side]->max);
  }
  for (const int side : {0, 1}) {
    if (tensor.values[side].size() < 2 || std::isnan(snapshot.low)) continue;
    snapshot.sides[side]->bins = Bins(tensor.values[side], snapshot.low, snapshot.high);
  }
  snapshot.worst = WorstElements(tensor);
  return snapshot;
}

template <typename Values>
calls::QuantizerFigures ErrorBetween(const Values& input, const Values& output) {
  const int64_t size = std::ssize(input);
  if (size == 0 || size != std::ssize(output)) return {};
  double error = 0;
  double signal = 0;
  for (int64_t i = 0; i < size; ++i) {
    const double x = input[i];
    error += (output[i] - x) * (output[i] - x);
    signal += x * x;
  }
  const auto count = static_cast<double>(size);
  return {.error = std::sqrt(error / count), .signal = std::sqrt(signal / count)};
}

calls::QuantizerFigures FiguresOf(const Auditor& auditor, const StepRecord& record, int index) {
  const Node& node = auditor.graph().nodes[index];
  const std::string& key = node.inputs[0];
  const Tensor* input =
      auditor.graph().FindVariable(key) ? record.Find(BeforeKey(key)) : record.Used(key);
  if (input == nullptr) return {};
  const Tensor* output = record.Find(node.output());
  calls::QuantizerFigures figures =
      output ? ErrorBetween(*input, *output) : calls::QuantizerFigures{};
  if (auditor.referee().Inside(record, index).ok()) {
    figures.saturation =
        static_cast<double>(auditor.referee().CountChoices(record, index).clipped) /
        static_cast<double>(input->size());
  }
  return figures;
}

std::vector<calls::Quantizer> QuantizersOfGraph(const ComparedStep& step, const PairJudge& judge) {
  std::vector<calls::Quantizer> quantizers;
  const std::vector<Node>& nodes = judge.auditor(0).graph().nodes;
  for (int index = 0; index < std::ssize(nodes); ++index) {
    const auto* quantize = std::get_if<ops::Quantize>(&nodes[index].op);
    if (quantize == nullptr) continue;
    quantizers.push_back({nodes[index].name,
                          quantize->quantizer->spec().kind,
                          {FiguresOf(judge.auditor(0), step.records[0], index),
                           FiguresOf(judge.auditor(1), step.records[1], index)}});
  }
  return quantizers;
}

// A check from Python keeps a module's input under its parent: "fc1/input_quant.input".
std::string InputKeyInParent(const std::string& layer) {
  const size_t dot = layer.rfind('.');
  return Key(dot == std::string::npos ? "(model)" : layer.substr(0, dot),
             layer.substr(dot + 1) + ".input");
}

// With no graph, a quantizer is a layer that stores a scale, an input and an output.
std::vector<calls::Quantizer> QuantizersByName(const ComparedStep& step) {
  std::map<std::string, const ComparedTensor*> by_key;
  for (const ComparedTensor& tensor : step.tensors) by_key[tensor.entry.key] = &tensor;
  std::vector<calls::Quantizer> quantizers;
  for (const ComparedTensor& output : step.tensors) {
    const std::string& layer = output.entry.layer;
    auto input = by_key.find(Key(layer, "input"));
    if (input == by_key.end()) input = by_key.find(InputKeyInParent(layer));
    if (output.entry.key != OutputKey(layer) || input == by_key.end()) continue;
    if (!by_key.contains(Key(layer, "scale"))) continue;
    quantizers.push_back({layer,
                          "",
                          {ErrorBetween(input->second->values[0], output.values[0]),
                           ErrorBetween(input->second->values[1], output.values[1])}});
  }
  return quantizers;
}

}  // namespace

Snapshot TakeSnapshot(const ComparedStep& step, const PairJudge* judge, std::string source) {
  Snapshot snapshot{.context = step.context, .source = std::move(source), .listing = step.listing};
  for (const ComparedTensor& tensor : step.tensors) {
    if (!tensor.digests[0] && !tensor.digests[1]) snapshot.tensors.push_back(SnapshotOf(tensor));
  }
  if (step.listing != nullptr) {
    snapshot.quantizers = step.listing->quantizers;
  } else if (judge == nullptr) {
    snapshot.quantizers = QuantizersByName(step);
  } else if (step.whole) {
    snapshot.quantizers = QuantizersOfGraph(step, *judge);
  }
  return snapshot;
}

}  // namespace qparity::report
